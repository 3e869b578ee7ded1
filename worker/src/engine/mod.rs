//! The worker's loop: schedule, run, commit.

mod load;

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use jitllm_proto::worker::{Counters, Report, Token, command::Kind};
use tokio::sync::mpsc::{Receiver, Sender, error::TryRecvError};
use tonic::Status;

use crate::Error;
use crate::kv_store::KvStore;
use crate::model::{Batch, Model};
use crate::pace::Pace;
use crate::pager::PagerSession;
use crate::sampler::Sampler;
use crate::scheduler::{Plan, Scheduler};

/// KV is reserved in steps of at least this, so that calls to the pager are rare.
const KV_GROWTH_BYTES: usize = 16 << 20;
/// How long a refusal by the pager is taken to hold while sequences are running.
const REFUSAL_HOLDS: Duration = Duration::from_millis(250);

pub struct Engine {
    model: Model,
    scheduler: Scheduler,
    store: KvStore,
    pace: Pace,
    /// One for each thread.
    samplers: Vec<Mutex<Sampler>>,
    pub pager: PagerSession,
    vocab_size: usize,
    most_pages: usize,
    refused_at: Option<Instant>,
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
                let _ = reports.blocking_send(Ok(Report { ready: None, events, counters: Some(counters) }));
            }
        };
        loop {
            loop {
                match commands.try_recv() {
                    Ok(command) => self.obey(command),
                    Err(TryRecvError::Empty) if self.scheduler.has_work() => break,
                    Err(TryRecvError::Empty) => {
                        report(&mut self);
                        commands.blocking_recv().into_iter().for_each(|command| self.obey(command));
                    }
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
            self.grow_pool()?;
            self.store.read_time_left = Duration::from_secs_f64(self.pace.decode_step_seconds().max(0.002));
            let plan =
                self.scheduler.schedule(&mut self.store, |decode_work| self.pace.allowance(decode_work));
            // Starts are reported before the step, since they end the time in the queue.
            report(&mut self);
            if !plan.shares.is_empty() {
                let began = Instant::now();
                let sampled = self.compute(&plan);
                self.scheduler.commit(&plan, sampled, &mut self.store);
                self.pace.record(plan.decode_work, plan.prefill_work, began.elapsed());
                report(&mut self);
            }
        }
    }

    fn obey(&mut self, command: Kind) {
        match command {
            Kind::Submit(submit) => {
                self.refused_at = None;
                self.scheduler.submit(submit);
            }
            Kind::Cancel(id) => self.scheduler.cancel(id, &mut self.store),
            Kind::Pause(id) => self.scheduler.set_paused(id, true),
            Kind::Resume(id) => self.scheduler.set_paused(id, false),
            Kind::Load(_) => {}
        }
    }

    fn grow_pool(&mut self) -> Result<(), Error> {
        let room = self.most_pages - self.scheduler.total_pages();
        if room == 0 || self.refused_at.is_some_and(|at| at.elapsed() < REFUSAL_HOLDS) {
            return Ok(());
        }
        let wanted = self.scheduler.pages_wanted();
        if wanted > 0 {
            let asked = wanted.max(KV_GROWTH_BYTES / self.store.page_bytes).min(room);
            let granted = self.pager.reserve(self.store.page_bytes, asked)?;
            self.scheduler.add_pages(granted);
            self.refused_at = (granted < asked).then(Instant::now);
        }
        Ok(())
    }

    fn compute(&mut self, plan: &Plan) -> Vec<Option<Token>> {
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
        });
        sampled
    }

    fn counters(&self) -> Counters {
        Counters {
            decode_step_seconds: self.pace.decode_step_seconds(),
            prefill_token_seconds: self.pace.prefill_token_seconds(),
            ..self.scheduler.counters(self.store.page_bytes)
        }
    }
}
