//! Calls the pager, and starts one unless it is run separately.

use std::io;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_clock::{awake_since, timeout};
use jitllm_proto::pager::pager_client::PagerClient;
use jitllm_proto::pager::{
    ForgetRequest, PlaceRequest, PredictReply, PredictRequest, QueryDevicesReply,
    QueryDevicesRequest, StatsReply, StatsRequest,
};
use jitllm_proto::{PAGER_PROTOCOL, channel, connect};
use jitllm_sys::process::tied_child;
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::error::ApiError;
use crate::settings::PagerSource;

const DEADLINE: Duration = Duration::from_secs(10);
/// Some calls wait for workers to give up frames, or measure the disk.
const LONG_DEADLINE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct PagerLink {
    address: String,
    private: Option<PrivatePager>,
    current_run: Mutex<PagerRun>,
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
        let link = match config {
            PagerSource::Shared { address } => Self {
                address,
                private: None,
                current_run: Mutex::default(),
            },
            PagerSource::Private { budget_bytes } => Self {
                address: format!("@jitllm-pager-{:016x}", fastrand::u64(..)),
                private: Some(PrivatePager {
                    budget_bytes,
                    child: Mutex::default(),
                }),
                current_run: Mutex::default(),
            },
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

    /// Asks which run of the pager answers. A private one that hangs is replaced.
    async fn run(&self) -> Result<u64, ApiError> {
        let asked_at = Instant::now();
        let mut stats = self.stats().await;
        if stats.is_err() && awake_since(asked_at) >= DEADLINE && self.private.is_some() {
            tracing::warn!("the pager does not answer; starting another");
            self.close().await;
            stats = self.stats().await;
        }
        Ok(stats?.run)
    }

    pub(crate) async fn stats(&self) -> Result<StatsReply, ApiError> {
        self.call(DEADLINE, |mut client| async move {
            client
                .stats(StatsRequest {
                    protocol: PAGER_PROTOCOL,
                })
                .await
        })
        .await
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

    /// Starts a private pager first, if none is running.
    async fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        deadline: Duration,
        call: impl FnOnce(PagerClient<Channel>) -> F,
    ) -> Result<T, ApiError> {
        let unreachable = |error: &dyn std::fmt::Display| {
            let address = &self.address;
            ApiError::engine(match self.private {
                Some(_) => format!("cannot reach the pager process: {error}; see the server's log"),
                None => format!(
                    "cannot reach the pager at {address}: {error}; start `jitllmd pager -socket \
                     {address}`"
                ),
            })
        };
        let ask = async {
            let socket = self.connect().await.map_err(|error| unreachable(&error))?;
            let client =
                PagerClient::new(channel(socket).await.map_err(|error| unreachable(&error))?);
            Ok(call(client).await?.into_inner())
        };
        timeout(deadline, ask)
            .await
            .map_err(|error| unreachable(&error))?
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let Some(PrivatePager {
            budget_bytes,
            child,
        }) = &self.private
        else {
            return connect(&self.address);
        };
        let mut child = child.lock().await;
        if let Some(running) = &mut *child {
            // The socket is the test, since a dying pager closes it before it can be waited for.
            match connect(&self.address) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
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
            &budget_bytes.to_string(),
        ]);
        let started = child.insert(command.stdin(Stdio::null()).kill_on_drop(true).spawn()?);
        let began = Instant::now();
        while connect(&self.address).is_err()
            && started.try_wait()?.is_none()
            && awake_since(began) < DEADLINE
        {
            sleep(Duration::from_millis(2)).await;
        }
        connect(&self.address)
    }

    /// Ends a private pager, and waits until it is gone.
    pub async fn close(&self) {
        if let Some(private) = &self.private
            && let Some(mut child) = private.child.lock().await.take()
        {
            let _ = timeout(DEADLINE, child.kill()).await;
        }
    }
}
