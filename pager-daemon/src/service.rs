//! The pager's calls and sessions.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jitllm_container::ModelFile;
use jitllm_paging::Geometry;
use jitllm_paging::turns::Turns;
use jitllm_proto::check_protocol;
use jitllm_proto::pager::{
    CommitDevicesRequest, DeviceReservation, Done, ForgetRequest, OpenReply, OpenRequest,
    PlaceRequest, PredictReply, PredictRequest, QueryDevicesReply, QueryDevicesRequest,
    ReleaseRequest, ReserveReply, ReserveRequest, StatsReply, StatsRequest, WeightLimits,
    pager_server,
};
use jitllm_sys::bandwidth::read_bandwidth;
use jitllm_sys::pool::Pool;
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};

use crate::ledger::{Ledger, Wish};
use crate::source::Source;

/// A lease lasts for one matrix product, so only a stuck worker keeps a frame this long.
const RECALL_DEADLINE: Duration = Duration::from_secs(20);
/// Giving way means freeing buffers, which is quick unless the worker is itself waiting for room.
const GIVE_WAY_DEADLINE: Duration = Duration::from_secs(10);
/// The bandwidth probe takes half of what is free, within this. Like the disk's, its least is outside the budget.
const PROBE_BYTES: std::ops::RangeInclusive<u64> = 8 << 20..=512 << 20;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    ledger: Mutex<Ledger>,
    turns: OwnedFd,
    run: u64,
    /// Asks for the ledger to be settled, and tells that it has been.
    progress: Arc<Notify>,
    settled: watch::Sender<()>,
    /// Locked during any probe, so that they neither disturb each other nor add up in memory.
    memory_rate: tokio::sync::Mutex<Option<f64>>,
}

impl Service {
    pub fn new(budget_bytes: u64) -> io::Result<Self> {
        let (table, turns) = Turns::create()?;
        let progress = Arc::new(Notify::new());
        let ledger = Mutex::new(Ledger::new(budget_bytes, table, progress.clone()));
        let run = RandomState::new().hash_one(std::process::id());
        Ok(Self {
            ledger,
            turns,
            run,
            progress,
            settled: watch::Sender::new(()),
            memory_rate: Default::default(),
        })
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let result = change(&mut self.ledger());
        self.progress.notify_one();
        result
    }

    pub async fn keep_settling(&self) -> ! {
        loop {
            let again = self.ledger().settle();
            self.settled.send_replace(());
            tokio::select! {
                () = self.progress.notified() => {}
                () = sleep(again.unwrap_or_default()), if again.is_some() => {}
            }
        }
    }

    /// Tries after each settling, until the attempt has a result. `None` at the deadline.
    async fn until<T>(
        &self,
        deadline: Duration,
        mut attempt: impl FnMut(&mut Ledger) -> Result<Option<T>, Status>,
    ) -> Result<Option<T>, Status> {
        let mut settled = self.settled.subscribe();
        self.progress.notify_one();
        let wait = async {
            while settled.changed().await.is_ok() {
                if let Some(result) = attempt(&mut self.ledger())? {
                    return Ok(Some(result));
                }
            }
            Ok(None)
        };
        timeout(deadline, wait).await.unwrap_or(Ok(None))
    }

    /// Keeps a session for as long as its socket is open, which no way of dying can outlast.
    pub async fn hold_session(self: Arc<Self>, socket: UnixStream) {
        let socket = Arc::new(socket);
        let (session, budget) =
            self.change(|ledger| (ledger.begin_session(socket.clone()), ledger.budget()));
        let serve = async {
            socket.writable().await?;
            socket.try_write([session, budget].map(u64::to_le_bytes).as_flattened())?;
            loop {
                socket.readable().await?;
                match socket.try_read(&mut [0; 64]) {
                    Ok(0) => return Ok(()),
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                    _ => self.progress.notify_one(),
                }
            }
        };
        let _ = serve.await;
        self.change(|ledger| ledger.end_session(session));
    }

    async fn measure_memory(&self) -> Result<f64, Status> {
        let probe = Probe(self);
        let bytes = probe.0.change(|ledger| {
            ledger.probe_bytes = (ledger.free_bytes() / 2).min(*PROBE_BYTES.end());
            ledger.probe_bytes.max(*PROBE_BYTES.start())
        });
        blocking(move || {
            let mut pool = Pool::new(jitllm_sys::host::threads())?;
            Ok(read_bandwidth(&mut pool, bytes as usize)?)
        })
        .await
    }
}

/// Takes the probe's memory out of the ledger again, even if its caller leaves.
struct Probe<'a>(&'a Service);

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.0.change(|ledger| ledger.probe_bytes = 0);
    }
}

/// Ends the rebalancing of GPUs, even if its caller leaves.
struct Rebalancing<'a>(&'a Service);

impl<'a> Rebalancing<'a> {
    fn begin(service: &'a Service) -> Self {
        service.ledger().rebalancing = true;
        Self(service)
    }
}

impl Drop for Rebalancing<'_> {
    fn drop(&mut self) {
        self.0.change(|ledger| ledger.rebalancing = false);
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?
}

async fn read_wish(
    path: &[u8],
    terms: Option<WeightLimits>,
    fixed_bytes: u64,
) -> Result<(Wish, Arc<Source>), Status> {
    let path = PathBuf::from(OsStr::from_bytes(path));
    blocking(move || {
        let model = ModelFile::open(&path).map_err(|error| Status::data_loss(error.to_string()))?;
        let name = path.display().to_string();
        let geometry = Arc::new(Geometry::of(&model));
        let wish = Wish {
            name,
            digest: model.digest(),
            geometry,
            terms: terms.unwrap_or_default(),
            fixed_bytes,
        };
        Ok((wish, Arc::new(Source::new(model))))
    })
    .await
}

fn frames_are_stuck() -> Status {
    Status::resource_exhausted(format!(
        "a worker has not given up its frames in {RECALL_DEADLINE:?}; check whether it is stopped or the disk hangs"
    ))
}

#[tonic::async_trait]
impl pager_server::Pager for Service {
    async fn open(&self, request: Request<OpenRequest>) -> Reply<OpenReply> {
        let OpenRequest {
            protocol,
            session,
            path,
            digest,
            reserve_bytes,
            terms,
            patience_seconds,
        } = request.into_inner();
        check_protocol(protocol)?;
        let (wish, source) = read_wish(&path, terms, reserve_bytes).await?;
        let name = &wish.name;
        let patience = Duration::try_from_secs_f64(patience_seconds).unwrap_or_default();
        if wish.digest.to_string() != digest {
            return Err(Status::aborted(format!(
                "{name} changed while it was being loaded; try again"
            )));
        }
        let admit = |ledger: &mut Ledger| ledger.try_admit(session, &wish, &source);
        let lease_table = match self.change(admit)? {
            Some(lease_table) => lease_table,
            None => self.until(patience, admit).await?.ok_or_else(|| {
                Status::resource_exhausted(format!(
                    "other models were still busy in the memory that {name} needs after {patience:?}; retry later, \
                     or raise -host-mem or -queue-timeout"
                ))
            })?,
        };
        self.until(RECALL_DEADLINE, |ledger| ledger.try_keep_promise(session))
            .await?
            .ok_or_else(frames_are_stuck)?;
        // The caller's deadline allows for the size of the model.
        let reply = self
            .until(Duration::MAX, |ledger| {
                ledger.try_complete(session, &lease_table, &self.turns)
            })
            .await?;
        reply.map(Response::new).ok_or_else(frames_are_stuck)
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Reply<ReserveReply> {
        let request = request.into_inner();
        let mut reply = self.ledger().promise(&request)?;
        if self
            .until(RECALL_DEADLINE, |ledger| {
                ledger.try_keep_promise(request.session)
            })
            .await?
            .is_none()
        {
            self.change(|ledger| ledger.release(request.session, 0));
            reply.units = 0;
        }
        Ok(Response::new(reply))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<Done> {
        let ReleaseRequest { session, bytes } = request.into_inner();
        self.change(|ledger| ledger.release(session, bytes));
        Ok(Response::new(Done {}))
    }

    async fn query_devices(
        &self,
        request: Request<QueryDevicesRequest>,
    ) -> Reply<QueryDevicesReply> {
        Ok(Response::new(self.change(|ledger| {
            ledger.query_devices(request.into_inner())
        })?))
    }

    async fn reserve_devices(
        &self,
        request: Request<DeviceReservation>,
    ) -> Reply<DeviceReservation> {
        let session = request.get_ref().session;
        self.ledger().promise_devices(request.into_inner())?;
        self.until(GIVE_WAY_DEADLINE, |ledger| {
            Ok(ledger.can_occupy(session).then_some(()))
        })
        .await?;
        Ok(Response::new(
            self.change(|ledger| ledger.reserve_devices(session))?,
        ))
    }

    async fn commit_devices(&self, request: Request<CommitDevicesRequest>) -> Reply<Done> {
        self.change(|ledger| ledger.end_move(request.into_inner()))?;
        // The worker goes on to compute, and must find frames for the blocks that it has taken back.
        self.until(RECALL_DEADLINE, |_| Ok(Some(()))).await?;
        Ok(Response::new(Done {}))
    }

    async fn place(&self, request: Request<PlaceRequest>) -> Reply<StatsReply> {
        let PlaceRequest {
            dry_run, rebalance, ..
        } = *request.get_ref();
        let foreseen = self.ledger().place(request.into_inner())?;
        if dry_run {
            return Ok(Response::new(foreseen));
        }
        if rebalance {
            let _rebalancing = Rebalancing::begin(self);
            self.until(RECALL_DEADLINE, |ledger| {
                Ok(ledger.devices_are_settled().then_some(()))
            })
            .await?;
        }
        // The change stands even if a stuck worker delays it, which the reply then shows.
        self.until(RECALL_DEADLINE, |ledger| {
            Ok(ledger.has_shrunk().then_some(()))
        })
        .await?;
        Ok(Response::new(self.ledger().stats()))
    }

    async fn predict(&self, request: Request<PredictRequest>) -> Reply<PredictReply> {
        let PredictRequest {
            path,
            terms,
            session,
            reserve_bytes,
            measure,
        } = request.into_inner();
        let (wish, source) = read_wish(&path, terms, reserve_bytes).await?;
        let weight_bytes = wish.geometry.weight_bytes;
        let mut reply = PredictReply {
            budget_bytes: self.ledger().predict(wish, session)?,
            ..Default::default()
        };
        let mut memory_rate = self.memory_rate.lock().await;
        if measure && reply.budget_bytes < weight_bytes {
            let known = session.and_then(|session| self.ledger().store_of(session)?.disk_rate());
            reply.disk_bytes_per_second =
                blocking(move || known.map_or_else(|| Ok(source.measure_disk()?), Ok)).await?;
        }
        if measure && memory_rate.is_none() {
            *memory_rate = Some(self.measure_memory().await?);
        }
        reply.memory_bytes_per_second = memory_rate.unwrap_or_default();
        Ok(Response::new(reply))
    }

    async fn forget(&self, request: Request<ForgetRequest>) -> Reply<Done> {
        self.ledger().forget(&request.get_ref().digest);
        self.until(RECALL_DEADLINE, |ledger| {
            Ok(ledger.has_shrunk().then_some(()))
        })
        .await?;
        Ok(Response::new(Done {}))
    }

    async fn stats(&self, request: Request<StatsRequest>) -> Reply<StatsReply> {
        check_protocol(request.into_inner().protocol)?;
        Ok(Response::new(StatsReply {
            run: self.run,
            ..self.ledger().stats()
        }))
    }
}
