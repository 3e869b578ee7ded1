//! The worker's loop: schedule, run, commit.

mod footprint;
mod kv_pool;
mod load;

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

pub use footprint::Footprint;
use jitllm_proto::worker::{Counters, Report, Token, command::Kind};
pub use load::check_settings;
use tokio::sync::mpsc::{Receiver, Sender, error::TryRecvError};
use tonic::Status;

use crate::Error;
use crate::kv_store::KvStore;
use crate::model::{Batch, Model};
use crate::pace::Pace;
use crate::pager::PagerSession;
use crate::sampler::Sampler;
use crate::scheduler::{Plan, Scheduler};

/// The pause between looks, while the only work is waiting for memory.
const STARVED_PAUSE: Duration = Duration::from_millis(5);

pub struct Engine {
    model: Model,
    scheduler: Scheduler,
    store: KvStore,
    pace: Pace,
    /// One for each thread.
    samplers: Vec<Mutex<Sampler>>,
    pub pager: PagerSession,
    vocab_size: usize,
    growth: kv_pool::Growth,
}

impl Engine {
    /// Serves until the gateway goes.
    pub fn run(
        mut self,
        mut commands: Receiver<Kind>,
        reports: &Sender<Result<Report, Status>>,
    ) -> Result<(), Error> {
        let mut reported = Counters::default();
        let mut report = |engine: &mut Self| {
            let (events, counters) = (engine.scheduler.take_events(), engine.counters());
            if !events.is_empty() || counters != reported {
                reported = counters;
                let _ = reports.blocking_send(Ok(Report {
                    events,
                    counters: Some(counters),
                    ..Report::default()
                }));
            }
        };
        loop {
            loop {
                match commands.try_recv() {
                    Ok(command) => self.obey(command),
                    Err(TryRecvError::Empty) if self.scheduler.has_work() => break,
                    Err(TryRecvError::Empty) => {
                        self.trim_pool()?;
                        self.model.frames().set_demand(0);
                        report(&mut self);
                        commands.blocking_recv().into_iter().for_each(|command| self.obey(command));
                    }
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
            self.model.frames().set_demand(self.scheduler.demand());
            self.grow_pool()?;
            self.store.read_time_left = Duration::from_secs_f64(self.pace.decode_step_seconds().max(0.002));
            let plan =
                self.scheduler.schedule(&mut self.store, |decode_work| self.pace.allowance(decode_work));
            // Starts are reported before the step, since they end the time in the queue.
            report(&mut self);
            if !plan.shares.is_empty() {
                let stopwatch = self.model.frames().stopwatch();
                let sampled = self.compute(&plan)?;
                self.scheduler.commit(&plan, sampled, &mut self.store);
                self.pace.record(plan.decode_work, plan.prefill_work, self.model.frames().lap(stopwatch));
                report(&mut self);
            } else if self.growth.starved_since.is_some() {
                std::thread::sleep(STARVED_PAUSE);
            }
        }
    }

    fn obey(&mut self, command: Kind) {
        match command {
            Kind::Submit(submit) => {
                self.growth.refusal = None;
                self.scheduler.submit(submit);
            }
            Kind::Cancel(id) => self.scheduler.cancel(id, &mut self.store),
            Kind::Pause(id) => self.scheduler.set_paused(id, true),
            Kind::Resume(id) => self.scheduler.set_paused(id, false),
            Kind::Load(_) | Kind::Trim(_) => {}
        }
    }

    fn compute(&mut self, plan: &Plan) -> Result<Vec<Option<Token>>, Error> {
        let (mut batch, mut sampling) = (Batch::default(), Vec::new());
        for &share in &plan.shares {
            let sequence = self.scheduler.sequence(share);
            let samples = share.len == sequence.remaining();
            batch.push(
                &sequence.tokens[sequence.computed..][..share.len],
                sequence.computed,
                &sequence.pages,
                samples,
            );
            sampling.extend(samples.then_some(sequence));
        }
        let (cpu, mut sampled) = (self.model.cpu(), vec![None; sampling.len()]);
        self.model.forward(&batch, &mut self.store.memory, |pool, rows, logits| {
            let outputs = sampling[rows.clone()].iter().zip(&mut sampled[rows]).enumerate();
            pool.for_each(outputs, |(row, (sequence, token)), thread| {
                let mut sampler = self.samplers[thread].lock().unwrap_or_else(PoisonError::into_inner);
                *token = sampler.sample(
                    cpu,
                    &logits.row(row)[..self.vocab_size],
                    &sequence.sampling,
                    sequence.tokens.len(),
                );
            });
        })?;
        Ok(sampled)
    }

    fn counters(&self) -> Counters {
        Counters {
            decode_step_seconds: self.pace.decode_step_seconds(),
            prefill_token_seconds: self.pace.prefill_token_seconds(),
            token_compute_seconds: self.pace.token_compute_seconds(),
            paging_seconds: self.model.frames().paging_time().as_secs_f64(),
            ..self.scheduler.counters(self.store.page_bytes)
        }
    }
}
