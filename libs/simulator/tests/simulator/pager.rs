//! The real ledger and frame tables, with frames that take no memory and a disk that takes its time.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jitllm_container::ModelFile;
use jitllm_pager::parts::{Ledger, ModelNeeds, SessionId, WeightFile};
use jitllm_paging::WeightLayout;
use jitllm_paging::turns::Turns;
use jitllm_proto::pager::{PlaceRequest, WeightLimits};
use jitllm_testkit::TinyModel;

/// What a KV block and a worker's scratch memory are taken to cost.
pub const BLOCK_BYTES: u64 = 8 << 10;
pub const FIXED_BYTES: u64 = 8 * BLOCK_BYTES;

pub struct ModelFiles([Arc<WeightFile>; 2]);

impl ModelFiles {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self([1, 2].map(|seed| {
            let source = folder.path().join(format!("{seed}.gguf"));
            let path = source.with_extension("jlm");
            let model = TinyModel {
                layers: 8,
                seed,
                ..TinyModel::stories260k()
            };
            model.write_gguf(&source);
            jitllm_convert::convert(source.to_str().unwrap(), &path, None, &()).unwrap();
            Arc::new(WeightFile::new(ModelFile::open(&path).unwrap()))
        }))
    }
}

pub struct Pager {
    pub ledger: Ledger,
    pub turns: OwnedFd,
    pub files: [Arc<WeightFile>; 2],
    layout: Arc<WeightLayout>,
}

impl Pager {
    /// The budget is anything from room for one model's `workers` to room for everything.
    pub fn new(files: &ModelFiles, workers: usize, rng: &mut Rng) -> Self {
        let layout = Arc::new(WeightLayout::of(&files.0[0].model));
        let least = layout.least_bytes() + workers as u64 * (FIXED_BYTES + 150 * BLOCK_BYTES);
        let budget = least + (rng.f64().powi(3) * 3.0 * least as f64) as u64;
        let (turns, turns_fd) = Turns::create().unwrap();
        Self {
            ledger: Ledger::new(budget, 0, turns, Arc::default()),
            turns: turns_fd,
            files: files.0.clone(),
            layout,
        }
    }

    pub fn needs(&self, file: usize) -> ModelNeeds {
        ModelNeeds {
            name: file.to_string(),
            digest: self.files[file].model.digest(),
            weight_layout: self.layout.clone(),
            limits: WeightLimits::default(),
            fixed_bytes: FIXED_BYTES,
            node: None,
            keeps_state: true,
            predecessor: None,
            _in_use: None,
        }
    }

    /// Sets or lifts a worker's `-maxmem`. False if that is refused.
    pub fn change_budget(&mut self, session: SessionId, rng: &mut Rng) -> bool {
        let least = self.layout.least_bytes();
        let limits = WeightLimits {
            maxmem_bytes: rng.bool().then(|| least + rng.u64(..20 * BLOCK_BYTES)),
            pin: false,
        };
        let request = PlaceRequest {
            changes: [(session, limits)].into(),
            rebalance: rng.bool(),
            dry_run: false,
        };
        self.ledger.place(request).is_ok()
    }

    /// `allocated_bytes` is what the living workers use beside their weights.
    pub fn tick(&mut self, uptime: Duration, allocated_bytes: u64, rng: &mut Rng) {
        self.check_budget(allocated_bytes);
        self.ledger.set_time(uptime);
        self.ledger.reconcile();
        for store in self.ledger.stores() {
            while rng.bool() && store.pretend_next_job() {}
        }
        self.check_budget(allocated_bytes);
    }

    fn check_budget(&self, allocated_bytes: u64) {
        let frames: u64 = self
            .ledger
            .stores()
            .map(|store| store.committed_bytes())
            .sum();
        let reserved = self.ledger.reserved_bytes();
        assert!(
            allocated_bytes <= reserved,
            "memory is used without a reservation"
        );
        assert!(
            frames + reserved <= self.ledger.budget(),
            "the budget is passed"
        );
    }

    /// Call it when all workers have gone.
    pub fn check_for_leaks(mut self, uptime: Duration) {
        self.ledger.set_time(uptime + Duration::from_secs(60));
        for file in &self.files {
            self.ledger.forget(&file.model.digest().to_string());
        }
        self.ledger.reconcile();
        for store in self.ledger.stores() {
            while store.pretend_next_job() {}
        }
        assert_eq!(
            self.ledger.free_bytes(),
            self.ledger.budget(),
            "memory has leaked"
        );
    }
}
