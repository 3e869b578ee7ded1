//! Starts an engine: it sizes it, reserves its memory, and places its layers.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use jitllm_container::ModelFile;
use jitllm_cpu::{Cpu, CpuSettings};
use jitllm_planner::{HostPlan, PlacementReport, WorkerLimits, share_with_draft};
use jitllm_proto::worker::{Load, Ready};
use jitllm_sys::units::size;
use tokio::runtime::Handle;

use super::images::{Images, tile_rules};
use super::kv_pool::PoolGrowth;
use super::{Engine, Reporter, Settings};
use crate::Error;
use crate::cache::CacheManager;
use crate::devices::{self, DeviceManager};
use crate::pager::{OpenOptions, Opened, PagerSession};
use crate::runner::{Exchange, ModelRunner};
use crate::scheduler::{Limits, Scheduler};
use crate::step_cost::{StepCosts, position_work};

impl Engine {
    pub fn load(
        runtime: Handle,
        load: Load,
        reporter: Reporter,
        exchange: File,
    ) -> Result<(Self, Ready), Error> {
        let spare_cpus = load.spare_cpus.iter().map(|cpu| *cpu as usize).collect();
        let exchange = Exchange::new(exchange, load.exchange_offset, spare_cpus);
        let (mut engine, ready) = Self::load_beside(runtime, load, reporter, 0)?;
        engine.runner.exchange = Some(exchange);
        Ok((engine, ready))
    }

    /// `others_bytes` is the part of the budget that belongs to the model that this one drafts for.
    pub(super) fn load_beside(
        runtime: Handle,
        load: Load,
        reporter: Reporter,
        others_bytes: u64,
    ) -> Result<(Self, Ready), Error> {
        let file = open_model(&load)?;
        let spec = file.spec();
        let limits = WorkerLimits::from(&load);
        limits.check(spec).map_err(Error::Setting)?;
        let settings = read_settings(&load, &file);

        let mut pager = PagerSession::connect(runtime.clone(), &load.pager)?;
        let plan = HostPlan::new(spec, limits, pager.budget);
        let [others_bytes, drafts_others] = match &load.draft {
            Some(draft) => {
                let both = [(&file, limits), (&open_model(draft)?, (&**draft).into())];
                share_with_draft(both, pager.budget).map_err(Error::Setting)?
            }
            None => [others_bytes, 0],
        };
        let options = OpenOptions {
            maxmem_bytes: limits.maxmem_bytes,
            pin: limits.pin,
            reserve_bytes: plan.fixed_bytes,
            threads: (!reporter.is_none()).then_some(limits.threads),
            patience: settings.patience,
            keeps_state: !reporter.is_none(),
            predecessor: load.predecessor,
            node: load.node,
        };
        let Opened {
            frames,
            floor_bytes,
            state,
        } = pager.open(&file, options)?;
        let device_settings = load
            .place
            .clone()
            .unwrap_or_default()
            .try_into()
            .map_err(Error::Setting)?;
        let selection = devices::select(device_settings);

        let layout = &plan.program.kv;
        let other_copies = u64::from(load.copies.saturating_sub(1)) * file.weight_bytes();
        let taken_bytes = floor_bytes + other_copies + others_bytes;
        let workers = load.workers.max(1) as usize;
        let most_blocks = plan.most_blocks_among(workers, &file, taken_bytes, &selection);
        let kv_bytes = (most_blocks * layout.whole_block().block_bytes()) as u64;
        if plan
            .stated_blocks()
            .is_some_and(|stated| stated > most_blocks)
        {
            let limit = size(kv_bytes);
            tracing::warn!(
                "-host-mem leaves {limit} for KV, so that is the limit in spite of -kv-mem"
            );
        }
        if plan.batch.tokens < plan.wanted_tokens {
            let tokens = plan.batch.tokens;
            tracing::info!(
                "-host-mem has room for steps of only {tokens} tokens, which slows long prompts"
            );
        }
        let cpu = CpuSettings {
            cpu: Cpu::select().map_err(Error::Setting)?,
            threads: limits.threads,
            tokens: plan.batch.tokens,
            kv_blocks: most_blocks,
        };
        let scheduler_limits = Limits {
            max_batch: plan.batch.tokens.min(limits.max_batch),
            efficient_rows: 1,
            step_tokens: plan.batch.tokens,
            chunk_tokens: plan.batch.chunk_tokens,
            whole_prompts: !spec.is_causal(),
            position_work: position_work(&plan.program),
            end_tokens: load.end_tokens.clone(),
            fork_tokens: load.fork_tokens.clone(),
            tiles: tile_rules(spec, &plan.program),
        };
        let mut ready = Ready {
            kv_tokens: layout.tokens_in(most_blocks, plan.batch.chunk_tokens) as u64,
            kv_bytes,
            cpu_tier: cpu.cpu.name().into(),
            width: scheduler_limits.max_batch as u32,
            pager_session: pager.id,
            draft_session: None,
        };
        let cache = CacheManager::new(layout.clone(), plan.batch.chunk_tokens, load.prefix_cache);
        let mut engine = Self {
            runner: ModelRunner::new(
                plan.program.clone(),
                file.tensors(),
                frames,
                plan.batch,
                cpu,
            )?,
            scheduler: Scheduler::new(scheduler_limits, cache),
            costs: StepCosts::default(),
            drafting: Default::default(),
            images: Images::of(&file),
            spread: None,
            exports: Default::default(),
            devices: DeviceManager::new(plan.placer(&file, selection, most_blocks)),
            growth: PoolGrowth::new(most_blocks, layout.least_blocks()),
            placement: PlacementReport::default(),
            catalog: None,
            short_since: None,
            pager,
            settings,
            reporter,
        };
        engine.place_first()?;
        if !engine.is_drafter() {
            engine.inherit(state)?;
        }
        engine.start_drafting(runtime, &load, &file, drafts_others)?;
        ready.draft_session = engine.draft_engine().map(|draft| draft.pager.id);
        engine.runner.pages().end_loading();
        Ok((engine, ready))
    }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(super) fn open_model(load: &Load) -> Result<ModelFile, Error> {
    let file = ModelFile::open(path(&load.path))?;
    if file.digest().to_string() != load.digest {
        return Err(Error::Setting(format!(
            "{} has been replaced or changed since it was opened; send the request again",
            file.path().display()
        )));
    }
    Ok(file)
}

fn read_settings(load: &Load, file: &ModelFile) -> Settings {
    let ropes = &file.spec().ropes;
    let has_long_rope: Vec<_> = ropes
        .iter()
        .map(|rope| rope.long_for(load.context as usize).is_some())
        .collect();
    let disk_cache = load.disk_cache.as_deref();
    Settings {
        patience: Duration::try_from_secs_f64(load.patience_seconds).unwrap_or(Duration::MAX),
        itl_target_seconds: load.itl_target_seconds,
        disk_cache: disk_cache.map(|folder| (path(folder).to_owned(), load.disk_cache_bytes)),
        model_id: format!("{} {has_long_rope:?}{}", load.digest, load.foreign_state),
    }
}
