//! The worker's loop. It takes the gateway's commands, and runs steps while there is work.

mod draft_model;
mod drafting;
mod exports;
mod images;
mod inheritance;
mod kv_pool;
mod load;
mod placement;
mod report;
mod spread_chunk;
mod step;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use jitllm_planner::{DeviceSettings, PlacementReport};
pub use report::{Reporter, encode_event};
use tokio::sync::mpsc::Receiver;
use tokio::sync::mpsc::error::TryRecvError;

use crate::cache::{Catalog, Parcel};
use crate::devices::DeviceManager;
use crate::pager::{Frames, PagerSession};
use crate::runner::ModelRunner;
use crate::scheduler::{Failure, Request, Scheduler};
use crate::step_cost::StepCosts;
use crate::{Error, progress};

/// How often a worker that is never idle tries to get layers back onto devices.
const RECLAIM_PAUSE: Duration = Duration::from_secs(60);

pub enum Command {
    Submit(Box<Request>),
    /// A sequence whose grammar did not compile, and why.
    Refuse(u64, String),
    /// For the hand-over with this id.
    Parcel(u64, Parcel),
    Cancel(u64),
    Pause(u64),
    Resume(u64),
    /// With `evict_idle`, idle models give way even if this one is idle too.
    Move {
        settings: DeviceSettings,
        evict_idle: bool,
    },
    /// The pager has more GPU memory for this worker, or wants some back.
    Reconsider,
    /// Wakes an idle engine, which then gives up KV if memory is short.
    Wake,
}

pub struct Engine {
    runner: ModelRunner<Frames>,
    scheduler: Scheduler,
    costs: StepCosts,
    drafting: drafting::Drafting,
    /// `None` for a model that cannot see.
    images: Option<images::Images>,
    spread: Option<spread_chunk::SpreadChunk>,
    exports: exports::Exports,
    pub pager: PagerSession,
    devices: DeviceManager,
    growth: kv_pool::PoolGrowth,
    /// `None` for a draft model, whose state does not outlive the worker.
    catalog: Option<Catalog>,
    /// Where the layers are, and why.
    placement: PlacementReport,
    /// Since when `-require-gpu` has kept work waiting.
    short_since: Option<Instant>,
    settings: Settings,
    reporter: Reporter,
}

struct Settings {
    /// How long a sequence waits for other models to make room.
    patience: Duration,
    itl_target_seconds: Option<f64>,
    /// The folder of `-kv-cache`, and its cap.
    disk_cache: Option<(PathBuf, u64)>,
    /// Changes with anything about the model that changes the bits of its keys and values.
    model_id: String,
}

impl Engine {
    /// Serves until the gateway goes.
    pub fn run(mut self, mut commands: Receiver<Command>) -> Result<(), Error> {
        let mut reclaim_at = Instant::now();
        loop {
            let command = match commands.try_recv() {
                Ok(command) => Some(command),
                Err(TryRecvError::Empty) if self.scheduler.has_work() => {
                    self.set_demand(self.scheduler.demand());
                    if reclaim_at <= Instant::now() {
                        self.on_both(Self::reclaim_devices)?;
                        reclaim_at = Instant::now() + RECLAIM_PAUSE;
                    }
                    self.step_and_encode()?;
                    continue;
                }
                Err(TryRecvError::Empty) => {
                    self.forget_ended();
                    self.on_both(Self::trim_pool)?;
                    self.trim_images()?;
                    self.drop_spread_chunk()?;
                    self.set_demand(0);
                    self.report();
                    reclaim_at = Instant::now();
                    progress::while_waiting(Duration::MAX, || commands.blocking_recv())
                }
                Err(TryRecvError::Disconnected) => None,
            };
            let Some(command) = command else {
                self.pager.say_goodbye();
                return Ok(());
            };
            self.execute(command)?;
        }
    }

    /// Tells the pager how many sequences want work. A draft model is as busy as its model.
    fn set_demand(&mut self, sequences: usize) {
        self.runner.pages().set_demand(sequences);
        if let Some(draft) = self.draft_engine() {
            draft.set_demand(sequences);
        }
    }

    /// On this engine, and then on its draft model.
    fn on_both(&mut self, work: fn(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        work(self)?;
        self.on_draft(work);
        Ok(())
    }

    fn execute(&mut self, command: Command) -> Result<(), Error> {
        match command {
            Command::Submit(request) => {
                self.growth.refusal = None;
                self.scheduler.submit(*request);
            }
            Command::Refuse(id, why) => {
                self.scheduler
                    .fail(id, Failure::Grammar(why), &mut self.runner)
            }
            Command::Parcel(id, parcel) => self.scheduler.add_parcel(id, parcel),
            Command::Cancel(id) => {
                self.scheduler.cancel(id, &mut self.runner);
                self.drop_export(id)?;
            }
            Command::Pause(id) => self.scheduler.set_paused(id, true),
            Command::Resume(id) => self.scheduler.set_paused(id, false),
            Command::Move {
                settings,
                evict_idle,
            } => {
                // Idle models give way only to one that is busy.
                self.set_demand(self.scheduler.demand().max(evict_idle.into()));
                let for_draft = settings.for_draft();
                self.change_devices(settings)?;
                self.on_draft(|draft| draft.change_devices(for_draft));
                self.report_moved();
            }
            Command::Reconsider => {
                self.set_demand(self.scheduler.demand());
                self.on_both(Self::reconsider)?;
            }
            Command::Wake => {}
        }
        Ok(())
    }
}
