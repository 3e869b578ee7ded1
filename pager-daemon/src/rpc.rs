//! Answers the gRPC calls of `pager.proto`.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jitllm_container::ModelFile;
use jitllm_paging::WeightLayout;
use jitllm_proto::pager::{
    CommitDevicesRequest, DeviceReservation, Done, ForgetRequest, OpenReply, OpenRequest,
    PlaceRequest, PredictReply, PredictRequest, QueryDevicesReply, QueryDevicesRequest,
    ReleaseRequest, ReserveReply, ReserveRequest, StatsReply, StatsRequest, WeightLimits,
    pager_server,
};
use jitllm_proto::{PAGER_PROTOCOL, check_protocol};
use jitllm_sys::bandwidth::read_bandwidth;
use jitllm_sys::pool::Pool;
use tonic::{Request, Response, Status};

use crate::ledger::{Ledger, ModelNeeds};
use crate::service::Service;
use crate::weight_file::WeightFile;

/// A lease lasts for one matrix product, so only a stuck worker keeps a frame for this long.
const FREE_FRAMES_TIMEOUT: Duration = Duration::from_secs(20);
/// Giving way on a GPU means freeing buffers, which is quick unless that worker waits for room too.
const GIVE_WAY_TIMEOUT: Duration = Duration::from_secs(10);
/// Memory bandwidth is measured on half of the free memory, within these bounds. The minimum is
/// used even if the budget has no room for it.
const MIN_PROBE_BYTES: u64 = 8 << 20;
const MAX_PROBE_BYTES: u64 = 512 << 20;

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl pager_server::Pager for Service {
    async fn open(&self, request: Request<OpenRequest>) -> Reply<OpenReply> {
        let request = request.into_inner();
        check_protocol(request.protocol, PAGER_PROTOCOL)?;
        let id = request.session;
        let (needs, file) =
            open_model(&request.path, request.limits, request.reserve_bytes).await?;
        let needs = ModelNeeds {
            node: request.node,
            keeps_state: request.keeps_state,
            predecessor: request.predecessor,
            ..needs
        };
        let name = &needs.name;
        if needs.digest.to_string() != request.digest {
            return Err(Status::aborted(format!(
                "{name} changed while it was being loaded; try again"
            )));
        }

        let patience = Duration::try_from_secs_f64(request.patience_seconds).unwrap_or_default();
        let admit = |ledger: &mut Ledger| ledger.try_admit(id, &needs, &file);
        let mut admitted = self.update(admit)?;
        if admitted.is_none() {
            admitted = self.retry(patience, admit).await?;
        }
        let Some(lease_table) = admitted else {
            return Err(Status::resource_exhausted(format!(
                "other models were still busy in the memory that {name} needs after {patience:?}; \
                 retry later, or raise -host-mem or -queue-timeout"
            )));
        };

        let confirm = |ledger: &mut Ledger| ledger.try_confirm_promise(id);
        self.retry(FREE_FRAMES_TIMEOUT, confirm)
            .await?
            .ok_or_else(frames_are_stuck)?;
        // Reading the weights has no time limit here. The caller sets one that suits the model's
        // size.
        let finish = |ledger: &mut Ledger| ledger.try_finish_open(id, &lease_table, &self.turns_fd);
        let reply = self.retry(Duration::MAX, finish).await?;
        reply.map(Response::new).ok_or_else(frames_are_stuck)
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Reply<ReserveReply> {
        let request = request.into_inner();
        let mut reply = self.ledger().promise_kv(&request)?;
        let confirm = |ledger: &mut Ledger| ledger.try_confirm_promise(request.session);
        if self.retry(FREE_FRAMES_TIMEOUT, confirm).await?.is_none() {
            self.update(|ledger| ledger.release_kv(request.session, 0));
            reply.units = 0;
        }
        Ok(Response::new(reply))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<Done> {
        let request = request.into_inner();
        self.update(|ledger| ledger.release_kv(request.session, request.bytes));
        Ok(Response::new(Done {}))
    }

    async fn query_devices(
        &self,
        request: Request<QueryDevicesRequest>,
    ) -> Reply<QueryDevicesReply> {
        let reply = self.update(|ledger| ledger.query_devices(request.into_inner()))?;
        Ok(Response::new(reply))
    }

    async fn reserve_devices(
        &self,
        request: Request<DeviceReservation>,
    ) -> Reply<DeviceReservation> {
        let id = request.get_ref().session;
        self.ledger().promise_devices(request.into_inner())?;
        self.wait_until(GIVE_WAY_TIMEOUT, |ledger| ledger.can_reserve_devices(id))
            .await;
        let reply = self.update(|ledger| ledger.reserve_devices(id))?;
        Ok(Response::new(reply))
    }

    async fn commit_devices(&self, request: Request<CommitDevicesRequest>) -> Reply<Done> {
        self.update(|ledger| ledger.commit_devices(request.into_inner()))?;
        // The worker computes next, and needs frames for the layers that are back on the host. One
        // reconciliation plans those.
        self.wait_until(FREE_FRAMES_TIMEOUT, |_| true).await;
        Ok(Response::new(Done {}))
    }

    async fn place(&self, request: Request<PlaceRequest>) -> Reply<StatsReply> {
        let PlaceRequest {
            dry_run, rebalance, ..
        } = *request.get_ref();
        let predicted = self.ledger().place(request.into_inner())?;
        if dry_run {
            return Ok(Response::new(predicted));
        }
        if rebalance {
            self.ledger().rebalancing = true;
            let _undo = UndoOnDrop {
                service: self,
                undo: |ledger| ledger.rebalancing = false,
            };
            self.wait_until(FREE_FRAMES_TIMEOUT, Ledger::no_worker_is_moving)
                .await;
        }
        // The change stands even if a stuck worker delays it, and the reply then shows that.
        self.wait_until(FREE_FRAMES_TIMEOUT, Ledger::has_shrunk)
            .await;
        Ok(Response::new(self.ledger().stats()))
    }

    async fn predict(&self, request: Request<PredictRequest>) -> Reply<PredictReply> {
        let request = request.into_inner();
        let (needs, file) =
            open_model(&request.path, request.limits, request.reserve_bytes).await?;
        let weight_bytes = needs.weight_layout.weight_bytes;
        let mut reply = PredictReply {
            budget_bytes: self.ledger().predict_budget(needs, request.session)?,
            ..Default::default()
        };
        let mut memory_bandwidth = self.memory_bandwidth.lock().await;
        if request.measure && reply.budget_bytes < weight_bytes {
            let observed = request
                .session
                .and_then(|id| self.ledger().store_of(id)?.disk_rate());
            reply.disk_bytes_per_second = match observed {
                Some(rate) => rate,
                None => run_blocking(move || Ok(file.measure_disk()?)).await?,
            };
        }
        if request.measure && memory_bandwidth.is_none() {
            *memory_bandwidth = Some(measure_memory(self).await?);
        }
        reply.memory_bytes_per_second = memory_bandwidth.unwrap_or_default();
        Ok(Response::new(reply))
    }

    async fn forget(&self, request: Request<ForgetRequest>) -> Reply<Done> {
        self.ledger().forget(&request.get_ref().digest);
        self.wait_until(FREE_FRAMES_TIMEOUT, Ledger::has_shrunk)
            .await;
        Ok(Response::new(Done {}))
    }

    async fn stats(&self, request: Request<StatsRequest>) -> Reply<StatsReply> {
        check_protocol(request.into_inner().protocol, PAGER_PROTOCOL)?;
        Ok(Response::new(StatsReply {
            run: self.run_id,
            ..self.ledger().stats()
        }))
    }
}

/// Undoes a temporary change to the ledger, even if the caller leaves and its call is dropped.
struct UndoOnDrop<'a> {
    service: &'a Service,
    undo: fn(&mut Ledger),
}

impl Drop for UndoOnDrop<'_> {
    fn drop(&mut self) {
        self.service.update(self.undo);
    }
}

async fn measure_memory(service: &Service) -> Result<f64, Status> {
    let _undo = UndoOnDrop {
        service,
        undo: |ledger| ledger.probe_bytes = 0,
    };
    let bytes = service.update(|ledger| {
        ledger.probe_bytes = (ledger.free_bytes() / 2).min(MAX_PROBE_BYTES);
        ledger.probe_bytes.max(MIN_PROBE_BYTES)
    });
    run_blocking(move || {
        let mut pool = Pool::new(jitllm_sys::cores::Cores::of_process().compute_threads())?;
        Ok(read_bandwidth(&mut pool, bytes as usize)?)
    })
    .await
}

async fn open_model(
    path: &[u8],
    limits: Option<WeightLimits>,
    fixed_bytes: u64,
) -> Result<(ModelNeeds, Arc<WeightFile>), Status> {
    let path = PathBuf::from(OsStr::from_bytes(path));
    run_blocking(move || {
        let model = ModelFile::open(&path).map_err(|error| Status::data_loss(error.to_string()))?;
        // Where the file system has no locks, serve without one.
        let in_use = File::open(&path).and_then(|file| file.lock_shared().map(|()| file));
        let needs = ModelNeeds {
            name: path.display().to_string(),
            digest: model.digest(),
            weight_layout: Arc::new(WeightLayout::of(&model)),
            limits: limits.unwrap_or_default(),
            fixed_bytes,
            node: None,
            keeps_state: false,
            predecessor: None,
            _in_use: in_use.ok().map(Arc::new),
        };
        Ok((needs, Arc::new(WeightFile::new(model))))
    })
    .await
}

async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?
}

fn frames_are_stuck() -> Status {
    Status::resource_exhausted(format!(
        "a worker has not given up its frames in {FREE_FRAMES_TIMEOUT:?}; check whether it is \
         stopped or the disk hangs"
    ))
}
