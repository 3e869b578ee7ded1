//! Calls the pager, and starts one unless it is run separately.

mod health;

use std::io;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use health::PagerHealth;
use jitllm_clock::{awake_since, timeout};
use jitllm_proto::pager::pager_client::PagerClient;
use jitllm_proto::pager::{
    ForgetRequest, PlaceRequest, PredictReply, PredictRequest, QueryDevicesReply,
    QueryDevicesRequest, StatsReply, StatsRequest,
};
use jitllm_proto::{PAGER_PROTOCOL, channel};
use jitllm_sys::process::{kill, tied_child};
use jitllm_sys::socket::{self, peer_pid};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::error::ApiError;
use crate::settings::PagerSource;

const DEADLINE: Duration = Duration::from_secs(10);
/// Some calls wait for workers to give up frames, or measure the disk.
const LONG_DEADLINE: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_millis(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct PagerLink {
    address: String,
    owner: Owner,
    current_run: Mutex<PagerRun>,
    pub(crate) health: PagerHealth,
}

/// Who starts the pager.
enum Owner {
    ThisProcess(Box<PrivatePager>),
    /// The server's first process, which an upgrade has left with only such duties.
    FirstProcess,
    Operator,
}

struct PrivatePager {
    budget_bytes: u64,
    child: Mutex<Option<Child>>,
}

/// The pager process that workers were last started for.
#[derive(Default)]
struct PagerRun {
    id: u64,
    /// Each worker's attachment holds a receiver.
    workers: watch::Sender<()>,
}

/// A worker has this for as long as its process may have one pager's frames mapped.
pub struct PagerAttachment {
    link: Arc<PagerLink>,
    run: u64,
    replaced: watch::Receiver<()>,
}

impl PagerAttachment {
    pub fn run(&self) -> u64 {
        self.run
    }

    /// Returns when another pager has taken over.
    pub async fn wait_for_new_pager(&mut self) {
        let _ = self.replaced.changed().await;
    }

    /// Returns whether that pager still answers.
    pub async fn detach(self) -> bool {
        drop(self.replaced);
        self.link.run().await.is_ok_and(|run| run == self.run)
    }
}

impl PagerLink {
    /// Returns once the pager answers.
    pub async fn open(config: PagerSource) -> Result<Self, ApiError> {
        let (address, owner) = match config {
            PagerSource::Shared { address } => (address, Owner::Operator),
            PagerSource::Inherited { address } => (address, Owner::FirstProcess),
            PagerSource::Private { budget_bytes } => (
                format!("@jitllm-pager-{:016x}", fastrand::u64(..)),
                Owner::ThisProcess(Box::new(PrivatePager {
                    budget_bytes,
                    child: Mutex::default(),
                })),
            ),
        };
        let link = Self {
            address,
            owner,
            current_run: Mutex::default(),
            health: PagerHealth::default(),
        };
        link.stats().await?;
        Ok(link)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Waits for a pager, and then until the workers of an earlier one are gone: their frames are
    /// outside its budget.
    pub(crate) async fn attach(
        self: &Arc<Self>,
        max_wait: Duration,
    ) -> Result<PagerAttachment, ApiError> {
        let began = Instant::now();
        let mut current = self.current_run.lock().await;
        let run = loop {
            match self.run().await {
                Ok(run) => break run,
                Err(error) if awake_since(began) > max_wait => return Err(error),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
        if run != current.id {
            current.workers.send_replace(());
            current.workers.closed().await;
            *current = PagerRun {
                id: run,
                workers: watch::Sender::default(),
            };
        }
        Ok(PagerAttachment {
            link: self.clone(),
            run,
            replaced: current.workers.subscribe(),
        })
    }

    async fn run(&self) -> Result<u64, ApiError> {
        self.run_within(DEADLINE).await
    }

    /// Asks which run of the pager answers. A private one that takes longer than `patience` is
    /// killed, and a later call finds its successor.
    async fn run_within(&self, patience: Duration) -> Result<u64, ApiError> {
        let socket = self.connect().await?;
        let pid = peer_pid(&socket);
        if let Ok(stats) = timeout(patience, self.call_on(socket, ask_for_stats)).await {
            return Ok(stats?.run);
        }
        self.health.hangs.fetch_add(1, Relaxed);
        if let Owner::Operator = self.owner {
            return Err(ApiError::engine(format!(
                "the pager at {} hangs: it has not answered for {patience:?}; restart it",
                self.address
            )));
        }
        tracing::error!("the pager has not answered for {patience:?}; replacing it");
        // The call has not failed, so that process still lives, and the id is still its own.
        kill(pid.map_err(|error| self.unreachable(&error))?);
        Err(self.unreachable(&"it hung"))
    }

    pub(crate) async fn stats(&self) -> Result<StatsReply, ApiError> {
        self.call(DEADLINE, ask_for_stats).await
    }

    pub(crate) async fn place(&self, request: PlaceRequest) -> Result<StatsReply, ApiError> {
        self.call(LONG_DEADLINE, |mut client| async move {
            client.place(request).await
        })
        .await
    }

    pub(crate) async fn query_devices(
        &self,
        request: QueryDevicesRequest,
    ) -> Result<QueryDevicesReply, ApiError> {
        self.call(DEADLINE, |mut client| async move {
            client.query_devices(request).await
        })
        .await
    }

    pub(crate) async fn predict(&self, request: PredictRequest) -> Result<PredictReply, ApiError> {
        self.call(LONG_DEADLINE, |mut client| async move {
            client.predict(request).await
        })
        .await
    }

    /// A pager that cannot be reached has no frames to forget.
    pub(crate) async fn forget(&self, digest: String) {
        let _ = self
            .call(DEADLINE, |mut client| async move {
                client.forget(ForgetRequest { digest }).await
            })
            .await;
    }

    async fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        deadline: Duration,
        call: impl FnOnce(PagerClient<Channel>) -> F,
    ) -> Result<T, ApiError> {
        let socket = self.connect().await?;
        timeout(deadline, self.call_on(socket, call))
            .await
            .map_err(|error| self.unreachable(&error))?
    }

    async fn call_on<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        socket: UnixStream,
        call: impl FnOnce(PagerClient<Channel>) -> F,
    ) -> Result<T, ApiError> {
        let channel = channel(socket).await;
        let client = PagerClient::new(channel.map_err(|error| self.unreachable(&error))?);
        Ok(call(client).await?.into_inner())
    }

    fn unreachable(&self, error: &dyn std::fmt::Display) -> ApiError {
        let address = &self.address;
        ApiError::engine(match self.owner {
            Owner::Operator => format!(
                "cannot reach the pager at {address}: {error}; start `jitllmd pager -socket \
                 {address}`"
            ),
            _ => format!("cannot reach the pager process: {error}; see the server's log"),
        })
    }

    /// A private pager is started first, or waited for, if none is running.
    async fn connect(&self) -> Result<UnixStream, ApiError> {
        let connect = async {
            match &self.owner {
                Owner::ThisProcess(private) => self.dial_or_start(private).await,
                Owner::Operator => self.dial().await,
                Owner::FirstProcess => loop {
                    match self.dial().await {
                        Err(error) if is_refusal(&error) => sleep(START_POLL).await,
                        result => break result,
                    }
                },
            }
        };
        let connected = timeout(DEADLINE, connect).await;
        connected
            .map_err(|error| self.unreachable(&error))?
            .map_err(|error| self.unreachable(&error))
    }

    /// A blocking call would hold its thread for good, once a hung pager's backlog is full.
    async fn dial(&self) -> io::Result<UnixStream> {
        let address = socket::address(&self.address)?.into();
        tokio::net::UnixStream::connect_addr(&address)
            .await?
            .into_std()
    }

    async fn dial_or_start(&self, private: &PrivatePager) -> io::Result<UnixStream> {
        let mut child = private.child.lock().await;
        if let Some(running) = &mut *child {
            // The socket is the test, since a dying pager closes it before it can be waited for.
            match self.dial().await {
                Err(error) if is_refusal(&error) => {}
                result => return result,
            }
            let _ = running.start_kill();
            let status = running.wait().await?;
            tracing::warn!("the pager ended ({status}); starting another");
        }
        let mut command = Command::from(tied_child());
        command.args([
            "pager",
            "--socket",
            &self.address,
            "--host-mem",
            &private.budget_bytes.to_string(),
        ]);
        let started = child.insert(command.stdin(Stdio::null()).kill_on_drop(true).spawn()?);
        loop {
            match self.dial().await {
                Err(_) if started.try_wait()?.is_none() => sleep(START_POLL).await,
                result => return result,
            }
        }
    }

    /// Starts a private pager again whenever it ends, for the servers that have inherited it.
    pub async fn keep_running(self: Arc<Self>) {
        let (Owner::ThisProcess(_), Ok(mut exits)) = (&self.owner, signal(SignalKind::child()))
        else {
            return;
        };
        loop {
            let has_failed = self.connect().await.is_err();
            tokio::select! {
                _ = exits.recv(), if !has_failed => {}
                () = sleep(Duration::from_secs(1)), if has_failed => {}
            }
        }
    }

    /// Ends a private pager, and waits until it is gone.
    pub async fn close(&self) {
        if let Owner::ThisProcess(private) = &self.owner
            && let Some(mut child) = private.child.lock().await.take()
        {
            let _ = timeout(DEADLINE, child.kill()).await;
        }
    }
}

async fn ask_for_stats(mut client: PagerClient<Channel>) -> Result<Response<StatsReply>, Status> {
    let protocol = PAGER_PROTOCOL;
    client.stats(StatsRequest { protocol }).await
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}
