//! One step of the engine: schedule, run, commit.

use std::time::{Duration, Instant};

use jitllm_model::BackendError;

use super::Engine;
use crate::logits::LogitsTracker;
use crate::scheduler::{Failure, StepPlan};
use crate::{Error, progress};

/// The pause between steps, while the only work is waiting for memory.
pub(super) const STARVED_PAUSE: Duration = Duration::from_millis(5);
/// A step may read the disk cache for as long as a decode step takes, and at least this long.
const MIN_READ_SECONDS: f64 = 0.002;
/// Receiving may lengthen a step by this much of its decoding, and by one block.
const RECEIVING_SHARE: f64 = 0.15;
/// Without streams, it only has to let new requests in.
const IDLE_RECEIVING_TIME: Duration = Duration::from_millis(20);
/// The pause between steps, while the only work is waiting for parcels.
const PARCEL_PAUSE: Duration = Duration::from_millis(1);

impl Engine {
    /// Tiles get the time that the step has left of what running streams allow.
    pub(super) fn step_and_encode(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        self.step()?;
        if self.short_since.is_some() {
            return Ok(());
        }
        let spare = self.scheduler.decode_work().map(|work| {
            let longest = self.costs.longest_step(self.costs.decode_seconds(work));
            Duration::from_secs_f64(longest).saturating_sub(began.elapsed())
        });
        if self.spread_chunk(spare)? || self.encode_tiles(spare)? {
            self.report();
        }
        Ok(())
    }

    pub(super) fn step(&mut self) -> Result<(), Error> {
        self.forget_ended();
        self.grow_pool()?;
        if !self.may_compute()? {
            return Ok(());
        }
        let plan = self.schedule();
        // Starts are reported before the step, since they end the time in the queue.
        self.report();
        if plan.sequences.is_empty() {
            self.pause_if_starved();
            return Ok(());
        }
        let stopwatch = self.runner.pages().stopwatch();
        let most_tokens = self.most_draft_tokens(&plan);
        if !self.update_logits(|logits, generated, _| {
            logits.seek(generated)?;
            logits.look_ahead(most_tokens)
        }) {
            return Ok(());
        }
        let mut drafting = None;
        if most_tokens > 0 {
            let began = Instant::now();
            match self.draft(&plan) {
                Ok(has_asked_model) => drafting = has_asked_model.then(|| began.elapsed()),
                Err(error) => return self.recover(&plan, error),
            }
            if !self.update_logits(|logits, _, draft| logits.follow(draft)) {
                return Ok(());
            }
        }
        let draft_work = self.scheduler.draft_work();
        if let Err(error) = self.run_and_commit(&plan) {
            return self.recover(&plan, error);
        }
        let mut time = self.runner.pages().lap(stopwatch);
        // A draft model's own waits must not pass for a want of cores.
        time.on_core += drafting.unwrap_or_default();
        self.record_time(&plan, time);
        if draft_work == 0.0 && drafting.is_none() {
            self.costs.record(plan.decode_work, plan.prefill_work, time);
        }
        self.report();
        Ok(())
    }

    pub(super) fn run_and_commit(&mut self, plan: &StepPlan) -> Result<(), Error> {
        let stopwatch = self.runner.pages().stopwatch();
        let outputs = self.runner.forward(&self.scheduler.batch(plan))?;
        if let Some(speculator) = &mut self.drafting.speculator
            && plan.decode_rows == plan.sequences.len()
        {
            let time = self.runner.pages().lap(stopwatch);
            let work = plan.decode_work + self.scheduler.draft_work();
            speculator.record_step(work, time.whole.saturating_sub(time.turns).as_secs_f64());
        }
        if let Some(head) = &mut self.drafting.head {
            head.follow(
                &self.scheduler.accepted_rows(plan, &outputs),
                &mut self.runner,
            )?;
        }
        let failed_exports = self.export(plan)?;
        self.scheduler.commit(plan, outputs, &mut self.runner);
        for id in failed_exports {
            self.scheduler.cancel(id, &mut self.runner);
        }
        Ok(())
    }

    pub(super) fn recover(&mut self, plan: &StepPlan, error: Error) -> Result<(), Error> {
        match error {
            Error::Weights(BackendError::WeightsUnreadable(_)) => self.run_one_by_one(plan),
            error => self.fall_back(error),
        }
    }

    fn schedule(&mut self) -> StepPlan {
        if let Some(disk) = &mut self.runner.disk {
            let seconds = self.costs.decode_step_seconds().max(MIN_READ_SECONDS);
            disk.read_time_left = Duration::from_secs_f64(seconds);
        }
        if let Some(exchange) = &mut self.runner.exchange {
            exchange.read_time_left = match self.scheduler.decode_work() {
                Some(work) => {
                    if !exchange.spare_cpus.is_empty() {
                        let blocks = self.scheduler.cache.total_blocks();
                        let cpu = &mut self.runner.cpu;
                        cpu.prepare_blocks_ahead(blocks, &exchange.spare_cpus);
                    }
                    Duration::from_secs_f64(self.costs.decode_seconds(work) * RECEIVING_SHARE)
                }
                None => IDLE_RECEIVING_TIME,
            };
        }
        self.scheduler.limits.efficient_rows = self.costs.efficient_rows();
        self.scheduler.schedule(&mut self.runner, |decode_work| {
            self.costs.allowance(decode_work)
        })
    }

    fn pause_if_starved(&self) {
        let has_read_all = self
            .runner
            .exchange
            .as_ref()
            .is_none_or(|exchange| !exchange.read_time_left.is_zero());
        if self.growth.starved_since.is_some() {
            std::thread::sleep(STARVED_PAUSE);
            progress::mark();
        } else if self.scheduler.is_receiving() && has_read_all {
            std::thread::sleep(PARCEL_PAUSE);
            progress::mark();
        }
    }

    /// Brings penalties and grammars up to date with each sequence's generated tokens and draft, on
    /// all threads. False if a sequence had to be ended, which spoils the step's plan.
    fn update_logits(
        &mut self,
        update: impl Fn(&mut LogitsTracker, &[u32], &mut Vec<u32>) -> Result<(), String> + Sync,
    ) -> bool {
        let requests = self
            .scheduler
            .running_requests()
            .filter(|(request, _)| request.logits.is_some());
        let mut work: Vec<_> = requests
            .map(|(request, draft)| (request, draft, Ok(())))
            .collect();
        let pool = self.runner.cpu.thread_pool();
        pool.for_each(work.iter_mut(), |(request, draft, result), _| {
            if let Some(logits) = &mut request.logits {
                *result = update(logits, &request.tokens[request.prompt_len..], draft);
            }
        });
        let failures = work
            .into_iter()
            .filter_map(|(request, _, result)| Some((request.id, result.err()?)));
        let failures: Vec<_> = failures.collect();
        let is_intact = failures.is_empty();
        for (id, why) in failures {
            self.scheduler
                .fail(id, Failure::Grammar(why), &mut self.runner);
        }
        is_intact
    }

    /// After weights could not be read, this finds the sequences that need them. It also gives the
    /// disk a second try.
    fn run_one_by_one(&mut self, plan: &StepPlan) -> Result<(), Error> {
        // A wrong guess may have needed experts that its sequence does not.
        self.scheduler
            .set_drafts(plan, vec![Vec::new(); plan.sequences.len()]);
        // Backwards, so that a removal moves no sequence that is still to come.
        for &sequence in plan.sequences.iter().rev() {
            match self.run_and_commit(&StepPlan::of_one(sequence)) {
                Ok(()) => {}
                Err(Error::Weights(BackendError::WeightsUnreadable(why))) => {
                    self.scheduler
                        .fail(sequence.id, Failure::Unreadable(why), &mut self.runner);
                }
                Err(error) => return self.fall_back(error),
            }
        }
        Ok(())
    }
}
