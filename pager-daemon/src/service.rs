//! The pager's calls and sessions.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jitllm_container::{Digest, ModelFile};
use jitllm_proto::check_protocol;
use jitllm_proto::pager::{
    ModelStats, OpenReply, OpenRequest, ReserveReply, ReserveRequest, StatsReply, StatsRequest, pager_server,
};
use jitllm_sys::socket::send_descriptors;
use jitllm_sys::units::size;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::OnceCell;
use tonic::{Request, Response, Status};

use crate::frames::Frames;
use crate::ledger::{Ledger, Refusal};

struct State {
    /// Sessions that open one model together wait for one read.
    ledger: Ledger<Arc<OnceCell<Frames>>>,
    sockets: HashMap<u64, Arc<UnixStream>>,
    /// How often each model has been read, which outlasts its eviction.
    loads: HashMap<Digest, u64>,
}

pub struct Service(Mutex<State>);

impl Service {
    pub fn new(budget_bytes: u64) -> Self {
        Self(Mutex::new(State {
            ledger: Ledger::new(budget_bytes),
            sockets: HashMap::new(),
            loads: HashMap::new(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps a session for as long as its socket is open, which no way of dying can outlast.
    pub async fn hold_session(self: Arc<Self>, mut socket: UnixStream) {
        let session = self.state().ledger.begin_session();
        if socket.write_u64_le(session).await.is_ok() {
            let socket = Arc::new(socket);
            self.state().sockets.insert(session, socket.clone());
            while socket.readable().await.is_ok()
                && socket
                    .try_read(&mut [0])
                    .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
            {}
        }
        let mut state = self.state();
        state.sockets.remove(&session);
        state.ledger.end_session(session);
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, jitllm_container::Error> + Send + 'static,
) -> Result<T, Status> {
    let result =
        tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))?;
    result.map_err(|error| Status::data_loss(error.to_string()))
}

fn session_ended() -> Status {
    Status::failed_precondition("the pager session has ended")
}

#[tonic::async_trait]
impl pager_server::Pager for Service {
    async fn open(&self, request: Request<OpenRequest>) -> Result<Response<OpenReply>, Status> {
        let OpenRequest { protocol, session, path, digest: expected, reserve_bytes } = request.into_inner();
        check_protocol(protocol)?;
        let path = PathBuf::from(OsStr::from_bytes(&path));
        let model = blocking(move || ModelFile::open(&path)).await?;
        let (digest, bytes, name) =
            (model.digest(), model.weight_bytes(), model.path().display().to_string());
        if digest.to_string() != expected {
            return Err(Status::aborted(format!("{name} changed while it was being loaded; try again")));
        }

        let budget_bytes = self.state().ledger.budget();
        let cell = self.state().ledger.lease(session, digest, bytes, reserve_bytes).map_err(|refusal| match refusal {
            Refusal::NoSession => session_ended(),
            Refusal::NoRoom { spendable } => Status::resource_exhausted(format!(
                "no memory to load {name}: it needs {} for weights and {} to compute, and {} of the {} budget \
                 is free; raise -host-mem, or use a smaller model or quantisation",
                size(bytes),
                size(reserve_bytes),
                size(spendable),
                size(budget_bytes),
            )),
        })?;
        let read = async || {
            let frames = blocking(move || Frames::read(&model)).await?;
            *self.state().loads.entry(digest).or_default() += 1;
            Ok::<_, Status>(frames)
        };
        let frames = cell.get_or_try_init(read).await?;

        let socket = self.state().sockets.get(&session).cloned().ok_or_else(session_ended)?;
        let table = frames.table().map_err(|error| {
            Status::internal(format!(
                "cannot create a shared segment: {error}; check that /dev/shm is writable"
            ))
        })?;
        send_descriptors(&*socket, &[&frames.memory, &table])?;
        Ok(Response::new(OpenReply { budget_bytes }))
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Result<Response<ReserveReply>, Status> {
        let ReserveRequest { session, unit_bytes, units } = request.into_inner();
        let units = self.state().ledger.reserve(session, unit_bytes, units).map_err(|_| session_ended())?;
        Ok(Response::new(ReserveReply { units }))
    }

    async fn stats(&self, request: Request<StatsRequest>) -> Result<Response<StatsReply>, Status> {
        check_protocol(request.into_inner().protocol)?;
        let state = self.state();
        let spendable_bytes = state.ledger.spendable();
        let describe = |(digest, cell): (Digest, &Arc<OnceCell<Frames>>)| {
            let (frames, loads) = (cell.get()?, *state.loads.get(&digest)?);
            // A load reads each page with one request, and an eviction drops them all.
            let pages = frames.count() as u64;
            Some(ModelStats {
                digest: digest.to_string(),
                resident_bytes: frames.bytes,
                budget_bytes: spendable_bytes + if state.ledger.is_leased(digest) { frames.bytes } else { 0 },
                resident_blocks: frames.blocks,
                frames: pages as u32,
                page_ins: loads * pages,
                evictions: (loads - 1) * pages,
                read_bytes: loads * frames.bytes,
                read_requests: loads * pages,
            })
        };
        let models: Vec<_> = state.ledger.models().filter_map(describe).collect();
        Ok(Response::new(StatsReply {
            pid: std::process::id(),
            budget_bytes: state.ledger.budget(),
            resident_bytes: models.iter().map(|model| model.resident_bytes).sum(),
            reserved_bytes: state.ledger.reserved(),
            spendable_bytes,
            models,
        }))
    }
}
