//! The worker's loop: schedule, run, commit.

mod clocks;
mod compute;
mod footprint;
mod kv_pool;
mod load;
mod moving;

use std::time::{Duration, Instant};

pub use footprint::Footprint;
use jitllm_proto::worker::{Busy, Counters, LayerPlacement, Load, Report, command::Kind, event};
pub use load::check_settings;
use tokio::sync::mpsc::{Receiver, Sender, error::TryRecvError};
use tonic::Status;

use crate::grammar::Grammar;
use crate::kv_store::KvStore;
use crate::model::Model;
use crate::pace::Pace;
use crate::pager::PagerSession;
use crate::placement::Placer;
use crate::scheduler::Scheduler;
use crate::{Error, progress};

/// The pause between looks, while the only work is waiting for memory.
const STARVED_PAUSE: Duration = Duration::from_millis(5);

/// How often a worker that is never idle tries to get blocks back onto devices.
const RECLAIM_PAUSE: Duration = Duration::from_secs(60);

pub struct Order {
    pub command: Kind,
    /// For a submit that has one.
    pub grammar: Option<Result<Grammar, String>>,
}

impl From<Kind> for Order {
    fn from(command: Kind) -> Self {
        Self {
            command,
            grammar: None,
        }
    }
}

pub struct Engine {
    model: Model,
    scheduler: Scheduler,
    store: KvStore,
    pace: Pace,
    pub pager: PagerSession,
    growth: kv_pool::Growth,
    placer: Placer,
    pub blocks: LayerPlacement,
    /// Since when `-require-gpu` has kept work waiting.
    short_since: Option<Instant>,
    load: Load,
    /// Only the totals of time and of decode steps.
    clocks: Counters,
    /// Not yet reported.
    busy: Vec<Busy>,
}

/// Tells the gateway what it does not know yet.
struct Reporter<'a> {
    reports: &'a Sender<Result<Report, Status>>,
    counters: Counters,
    blocks: LayerPlacement,
}

impl Reporter<'_> {
    fn send(&mut self, engine: &mut Engine, placed: bool) {
        let events = engine.scheduler.take_events();
        let counters = engine.counters();
        let blocks = (engine.blocks != self.blocks).then(|| engine.blocks.clone());
        if !events.is_empty() || counters != self.counters || blocks.is_some() || placed {
            self.counters = counters;
            blocks
                .iter()
                .for_each(|blocks| self.blocks.clone_from(blocks));
            let report = Report {
                events,
                counters: Some(counters),
                blocks,
                placed,
                busy: std::mem::take(&mut engine.busy),
                ..Report::default()
            };
            let _ = self.reports.blocking_send(Ok(report));
        }
    }
}

impl Engine {
    /// Serves until the gateway goes.
    pub fn run(
        mut self,
        mut commands: Receiver<Order>,
        reports: &Sender<Result<Report, Status>>,
    ) -> Result<(), Error> {
        let mut reporter = Reporter {
            reports,
            counters: Counters::default(),
            blocks: self.blocks.clone(),
        };
        let mut reclaim_at = Instant::now();
        loop {
            let command = match commands.try_recv() {
                Ok(command) => Some(command),
                Err(TryRecvError::Empty) if self.scheduler.has_work() => {
                    self.model.frames().set_demand(self.scheduler.demand());
                    if reclaim_at <= Instant::now() {
                        self.reclaim_devices()?;
                        reclaim_at = Instant::now() + RECLAIM_PAUSE;
                    }
                    self.step(&mut reporter)?;
                    continue;
                }
                Err(TryRecvError::Empty) => {
                    self.trim_pool()?;
                    self.model.frames().set_demand(0);
                    reporter.send(&mut self, false);
                    reclaim_at = Instant::now();
                    progress::excused(Duration::MAX, || commands.blocking_recv())
                }
                Err(TryRecvError::Disconnected) => None,
            };
            let Some(command) = command else {
                return Ok(());
            };
            self.obey(command, &mut reporter)?;
        }
    }

    fn step(&mut self, reporter: &mut Reporter) -> Result<(), Error> {
        self.grow_pool()?;
        if !self.may_compute()? {
            return Ok(());
        }
        self.store.read_time_left =
            Duration::from_secs_f64(self.pace.decode_step_seconds().max(0.002));
        let plan = self.scheduler.schedule(&mut self.store, |decode_work| {
            self.pace.allowance(decode_work)
        });
        // Starts are reported before the step, since they end the time in the queue.
        reporter.send(self, false);
        if !plan.shares.is_empty() {
            let stopwatch = self.model.frames().stopwatch();
            if !self.prepare_steering() {
                return Ok(());
            }
            match self.compute(&plan) {
                Ok(sampled) => self.scheduler.commit(&plan, sampled, &mut self.store),
                Err(Error::Unreadable(_)) => return self.compute_one_by_one(&plan),
                Err(error) => return self.fall_back(error),
            }
            self.account(&plan, self.model.frames().lap(stopwatch));
            reporter.send(self, false);
        } else if self.growth.starved_since.is_some() {
            std::thread::sleep(STARVED_PAUSE);
            progress::mark();
        }
        Ok(())
    }

    fn obey(
        &mut self,
        Order { command, grammar }: Order,
        reporter: &mut Reporter,
    ) -> Result<(), Error> {
        match command {
            Kind::Submit(submit) => {
                self.growth.refusal = None;
                match grammar.transpose() {
                    Ok(grammar) => self.scheduler.submit(submit, grammar),
                    Err(why) => self
                        .scheduler
                        .tell(submit.sequence, event::Kind::Refused(why)),
                }
            }
            Kind::Cancel(id) => self.scheduler.cancel(id, &mut self.store),
            Kind::Pause(id) => self.scheduler.set_paused(id, true),
            Kind::Resume(id) => self.scheduler.set_paused(id, false),
            Kind::Move(order) => {
                self.place(order)?;
                reporter.send(self, true);
            }
            Kind::Reconsider(_) => {
                self.model.frames().set_demand(self.scheduler.demand());
                self.reconsider()?;
            }
            Kind::Load(_) | Kind::Trim(_) | Kind::Vocabulary(_) => {}
        }
        Ok(())
    }

    pub fn counters(&self) -> Counters {
        let counts = self.store.site.counts();
        Counters {
            decode_step_seconds: self.pace.decode_step_seconds(),
            prefill_token_seconds: self.pace.prefill_token_seconds(),
            token_compute_seconds: self.pace.token_compute_seconds(),
            paging_seconds: self.model.frames().paging_time().as_secs_f64(),
            device_submissions: counts.submissions,
            device_read_backs: counts.read_backs,
            device_allocations: counts.allocations,
            device_fallbacks: self.placer.fallbacks,
            ..self
                .scheduler
                .counters(self.store.site.page_bytes(), self.clocks)
        }
    }
}
