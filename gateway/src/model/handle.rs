//! A handle starts a model's actor, and sends it commands.

use std::sync::Arc;
use std::time::Duration;

use jitllm_api::InFlightRequest;
use tokio::sync::{mpsc, oneshot, watch};

use super::actor::Actor;
use super::commands::{CheckedWorker, Command, RequestHandle};
use super::config::ModelConfig;
use super::events::Demand;
use super::files::OpenedFiles;
use super::ready::ReadyModel;
use super::snapshot::{Snapshot, Status};
use crate::error::ApiError;
use crate::request::Arrival;

/// A move of layers goes on after this, and only its caller stops waiting.
const MOVE_DEADLINE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct ModelHandle {
    pub config: Arc<ModelConfig>,
    commands: mpsc::Sender<Command>,
    status: watch::Receiver<Status>,
}

pub enum MoveError {
    /// The new workers cannot start.
    Refused(ApiError),
    /// The new settings still hold.
    Unfinished(ApiError),
}

impl From<MoveError> for ApiError {
    fn from((MoveError::Refused(error) | MoveError::Unfinished(error)): MoveError) -> Self {
        error
    }
}

impl ModelHandle {
    /// Starts the actor. The worker starts with the first request, or with [`Self::load`].
    pub fn new(config: ModelConfig) -> Self {
        let config = Arc::new(config);
        let (commands, inbox) = mpsc::channel(1024);
        let (set_status, status) = watch::channel(Status::default());
        let actor = Actor::new(config.clone(), commands.clone());
        tokio::spawn(actor.run(inbox, set_status));
        Self {
            config,
            commands,
            status,
        }
    }

    pub fn has_worker(&self) -> bool {
        self.status.borrow().has_worker
    }

    /// As they were at the last load.
    pub fn opened_files(&self) -> OpenedFiles {
        self.status.borrow().opened_files
    }

    pub async fn retire(&self, worker: Arc<ReadyModel>) {
        let _ = self.commands.send(Command::Retire(worker)).await;
    }

    pub fn has_ended(&self) -> bool {
        self.commands.is_closed()
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, ApiError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply)).await;
        answer.await.map_err(|_| ApiError::draining())
    }

    pub async fn load(&self) -> Result<(), ApiError> {
        self.ask(Command::Load).await?
    }

    /// Returns when the worker has finished its requests and gone. Later ones wait, and load it
    /// again.
    pub async fn unload(&self) {
        let _ = self.ask(Command::Unload).await;
    }

    /// Puts this handle's config in force. A worker other than `checked` is replaced if its
    /// settings differ.
    pub async fn reconfigure(&self, checked: Option<CheckedWorker>) {
        let config = self.config.clone();
        let command = Command::Reconfigure { config, checked };
        let _ = self.commands.send(command).await;
    }

    /// Returns when a loaded model's workers and layers are where its settings say, as far as there is room.
    /// With `evict_idle`, idle models give way to it even while it is idle itself.
    pub async fn move_layers(&self, evict_idle: bool) -> Result<(), MoveError> {
        let moving = self.ask(|done| Command::MoveLayers { evict_idle, done });
        let why = match jitllm_clock::timeout(MOVE_DEADLINE, moving).await {
            Ok(Ok(result)) => return result.map_err(MoveError::Refused),
            Ok(Err(_)) => {
                "its worker ended during the move; the setting holds for the next, and the \
                 server's log says more"
            }
            Err(_) => "its blocks are still moving; watch `jitllm-cli models`",
        };
        let error = ApiError::engine(why).for_model(&self.config.id);
        Err(MoveError::Unfinished(error))
    }

    /// Counts as a use of the model, after which it may be idle for `limit`.
    pub async fn keep_alive(&self, limit: Option<Duration>) {
        let _ = self.commands.send(Command::KeepAlive(limit)).await;
    }

    /// Lets the actor end with its last request.
    pub async fn close(&self, keeps_frames: bool) {
        let _ = self.commands.send(Command::Close { keeps_frames }).await;
    }

    /// Queues a request or refuses it at once, whatever the worker is doing. Returns `None` if the
    /// actor has ended.
    pub async fn admit(
        &self,
        arrival: Arrival,
        demand: Demand,
    ) -> Option<Result<RequestHandle, ApiError>> {
        let command = |reply| Command::Admit {
            arrival,
            demand,
            reply,
        };
        self.ask(command).await.ok()
    }

    /// Cancels the requests with this id, and returns them.
    pub async fn cancel(&self, id: &str) -> Vec<InFlightRequest> {
        let id = id.to_owned();
        let command = |reply| Command::Cancel { id, reply };
        self.ask(command).await.unwrap_or_default()
    }

    pub async fn snapshot(&self) -> Snapshot {
        self.ask(Command::Snapshot).await.unwrap_or_default()
    }

    pub async fn stop(&self) {
        let _ = self.ask(Command::Stop).await;
    }
}
