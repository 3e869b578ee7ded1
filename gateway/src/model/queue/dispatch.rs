//! Decides which requests the worker runs. It runs them all, unless one is suspected of crashing
//! workers, and then that one runs alone.

use std::time::Instant;

use jitllm_journal::Outcome;
use jitllm_proto::worker::{Sampling, Submit, command::Kind};

use super::in_flight::{DispatchState, InFlight, Stage};
use super::{Queue, RequestKey};
use crate::error::ApiError;
use crate::model::crash_policy::STABLE_AFTER;
use crate::model::events::Event;
use crate::observe::model_metrics::CrashReason;

impl InFlight {
    /// A request that waits for its client would hold up all others if it ran alone.
    fn is_suspect(&self) -> bool {
        self.crashes.should_run_alone() && !self.waits_for_reader()
    }

    fn forget_crashes_if_stable(&mut self, now: Instant) {
        if let DispatchState::Running { since } = self.dispatch_state
            && now - since > STABLE_AFTER
        {
            self.crashes.since_stable_run = 0;
        }
    }

    /// Fails if the worker has less room than the one that the request was prepared for.
    fn submit_commands(
        &self,
        room_after: impl Fn(usize) -> Result<usize, ApiError>,
    ) -> Result<Vec<Kind>, ApiError> {
        let mut commands = Vec::new();
        let Some(job) = &self.job else {
            return Ok(commands);
        };
        for (index, sequence) in self.sequences.iter().enumerate() {
            let Some(sequence) = *sequence else {
                continue;
            };
            let prompt = &job.prompts[index / job.choices as usize];
            let generated = &self.generated[index];
            let room = generated.len() + room_after(prompt.tokens.len() + generated.len())?;
            let choice = index as u32 % job.choices;
            let sampling = job.submit.sampling;
            commands.push(Kind::Submit(Submit {
                sequence,
                prompt: prompt.tokens.clone(),
                fork_points: prompt.fork_points.clone(),
                generated: generated.clone(),
                owner: self.arrival.owner(),
                weight: Some(self.arrival.weight()),
                max_tokens: prompt.max_tokens.min(room as u32),
                sampling: sampling.map(|sampling| Sampling { choice, ..sampling }),
                ..job.submit.clone()
            }));
        }
        Ok(commands)
    }
}

impl Queue {
    /// Queues the commands after which the worker runs just what it should. `room_after` says how
    /// many tokens the worker can add to a sequence of some length.
    pub fn dispatch(
        &mut self,
        room_after: impl Fn(usize) -> Result<usize, ApiError>,
        now: Instant,
    ) {
        if self.isolation_has_ended(now) {
            self.needs_dispatch = true;
        }
        if !self.needs_dispatch {
            return;
        }
        self.needs_dispatch = false;
        self.isolated = self.choose_suspect();
        let mut too_long = Vec::new();
        for (&key, request) in &mut self.requests {
            if request.job.is_none() {
                continue;
            }
            let should_run = !request.paused && self.isolated.is_none_or(|alone| alone == key);
            match request.dispatch_state {
                DispatchState::Unsent if should_run => {
                    request.dispatch_state = DispatchState::Running { since: now };
                    match request.submit_commands(&room_after) {
                        Ok(submits) => self.commands.extend(submits),
                        Err(error) => too_long.push((key, error)),
                    }
                }
                DispatchState::Paused if should_run => {
                    request.dispatch_state = DispatchState::Running { since: now };
                    self.commands
                        .extend(request.live_sequences().map(Kind::Resume));
                }
                DispatchState::Running { .. } if !should_run => {
                    request.dispatch_state = DispatchState::Paused;
                    self.commands
                        .extend(request.live_sequences().map(Kind::Pause));
                }
                _ => {}
            }
        }
        for (key, error) in too_long {
            self.fail(key, Outcome::Refused, error);
        }
    }

    fn isolation_has_ended(&mut self, now: Instant) -> bool {
        let Some(key) = self.isolated else {
            return false;
        };
        let Some(request) = self.requests.get_mut(&key) else {
            return true;
        };
        request.forget_crashes_if_stable(now);
        !request.is_suspect()
    }

    /// The isolated request keeps its turn. After it come those that had started, since they are
    /// likelier to be the cause.
    fn choose_suspect(&self) -> Option<RequestKey> {
        self.requests
            .iter()
            .filter(|(_, request)| request.is_suspect())
            .min_by_key(|(key, request)| (Some(**key) != self.isolated, !request.has_started()))
            .map(|(key, _)| *key)
    }

    /// The worker has crashed, and its requests wait for the next.
    pub fn interrupt(&mut self, now: Instant) {
        self.end_worker();
        for request in self.requests.values_mut() {
            if request.job.is_none() || request.is_complete() {
                continue;
            }
            request.forget_crashes_if_stable(now);
            if request.has_started() {
                request.stage = Stage::Resuming;
            }
            request.send(Event::Interrupted);
        }
    }

    /// Counts a crash against the requests that were running, once its cause is known.
    pub fn count_crash(&mut self, reason: CrashReason, cause: &str) {
        for request in self.requests.values_mut() {
            let was_running = matches!(request.dispatch_state, DispatchState::Running { .. });
            request.dispatch_state = DispatchState::Unsent;
            if was_running && reason != CrashReason::Pager {
                request.crashes.since_last_token += 1;
                request.crashes.since_stable_run += 1;
            }
        }
        self.needs_dispatch = true;
        if let Some(key) = self.isolated
            && let Some(request) = self.requests.get(&key)
            && request.crashes.should_fail()
        {
            let id = &self.model_id;
            tracing::error!(
                "request {:?} keeps ending the workers of {id}, so it fails",
                request.arrival.id
            );
            let message = format!(
                "this request keeps ending the workers of {id}, even when it runs alone: the last \
                 {cause}; change it, and see the server's log"
            );
            self.fail(key, Outcome::Failed, ApiError::engine(message));
        }
    }
}
