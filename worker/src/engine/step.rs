//! One step of the engine: schedule, run, commit.

use std::time::Duration;

use jitllm_model::BackendError;

use super::Engine;
use crate::scheduler::{Failure, Request, StepPlan};
use crate::{Error, progress};

/// The pause between steps, while the only work is waiting for memory.
const STARVED_PAUSE: Duration = Duration::from_millis(5);
/// A step may read the disk cache for as long as a decode step takes, and at least this long.
const MIN_READ_SECONDS: f64 = 0.002;

impl Engine {
    pub(super) fn step(&mut self) -> Result<(), Error> {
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
        if !self.prepare_logits() {
            return Ok(());
        }
        match self.run_and_commit(&plan) {
            Ok(()) => {}
            Err(Error::Weights(BackendError::WeightsUnreadable(_))) => {
                return self.run_one_by_one(&plan);
            }
            Err(error) => return self.fall_back(error),
        }
        self.record_time(&plan, self.runner.pages().lap(stopwatch));
        self.report();
        Ok(())
    }

    fn run_and_commit(&mut self, plan: &StepPlan) -> Result<(), Error> {
        let outputs = self.runner.forward(&self.scheduler.batch(plan))?;
        self.scheduler.commit(plan, outputs, &mut self.runner);
        Ok(())
    }

    fn schedule(&mut self) -> StepPlan {
        if let Some(disk) = &mut self.runner.disk {
            let seconds = self.costs.decode_step_seconds().max(MIN_READ_SECONDS);
            disk.read_time_left = Duration::from_secs_f64(seconds);
        }
        self.scheduler.schedule(&mut self.runner, |decode_work| {
            self.costs.allowance(decode_work)
        })
    }

    fn pause_if_starved(&self) {
        if self.growth.starved_since.is_some() {
            std::thread::sleep(STARVED_PAUSE);
            progress::mark();
        }
    }

    /// Brings penalties and grammars up to date, on all threads. False if a sequence had to be
    /// ended, which spoils the step's plan.
    fn prepare_logits(&mut self) -> bool {
        let requests = self
            .scheduler
            .running_requests()
            .filter(|request| request.logits.is_some());
        let mut work: Vec<_> = requests.map(|request| (request, Ok(()))).collect();
        self.runner
            .cpu
            .thread_pool()
            .for_each(work.iter_mut(), |(request, result), _| {
                let Request {
                    logits,
                    tokens,
                    prompt_len,
                    ..
                } = request;
                if let Some(logits) = logits {
                    *result = logits.seek(&tokens[*prompt_len..]);
                }
            });
        let failures = work
            .into_iter()
            .filter_map(|(request, result)| Some((request.id, result.err()?)));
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
