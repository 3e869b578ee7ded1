//! Sends requests to their workers. All of them run, unless one is suspected of crashing workers,
//! and then that one runs alone.

use std::time::Instant;

use jitllm_devices::Role;
use jitllm_journal::Outcome;
use jitllm_proto::worker::{Sampling, Submit, command::Kind, submit};

use super::in_flight::{DispatchState, InFlight, Stage};
use super::workers::WorkerId;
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

    /// What all choices of a prompt have in common.
    pub(super) fn prompt_submit(&self, index: usize) -> Option<Submit> {
        let job = self.job.as_ref()?;
        let prompt = &job.prompts[index];
        Some(Submit {
            prompt: prompt.tokens.clone(),
            fork_points: prompt.fork_points.clone(),
            max_tokens: prompt.max_tokens,
            owner: self.arrival.owner(),
            weight: Some(self.arrival.weight()),
            ..job.submit.clone()
        })
    }

    /// False if workers with smaller pools have come since it was accepted.
    fn fits(&self, room_after: impl Fn(usize) -> Result<usize, ApiError>) -> bool {
        let mut prompts = self.job.iter().flat_map(|job| &job.prompts);
        prompts.all(|prompt| {
            room_after(prompt.tokens.len()).is_ok_and(|room| room >= prompt.max_tokens as usize)
        })
    }

    /// Fails if the worker has less room than the one that the request was prepared for.
    fn submit_commands(
        &self,
        room_after: impl Fn(usize) -> Result<usize, ApiError>,
    ) -> Result<Vec<Kind>, ApiError> {
        let choices = self.job.as_ref().map_or(1, |job| job.choices);
        let hand_over = self.hand_over.as_ref();
        let mut commands = Vec::new();
        for (index, sequence) in self.sequences.iter().enumerate() {
            let Some((sequence, submit)) =
                sequence.and_then(|id| Some((id, self.prompt_submit(index / choices as usize)?)))
            else {
                continue;
            };
            let generated = &self.generated[index];
            let room = generated.len() + room_after(submit.prompt.len() + generated.len())?;
            let choice = index as u32 % choices;
            commands.push(Kind::Submit(Submit {
                sequence,
                generated: generated.clone(),
                max_tokens: submit.max_tokens.min(room as u32),
                sampling: submit
                    .sampling
                    .map(|sampling| Sampling { choice, ..sampling }),
                hand_over: hand_over.map(|own| submit::HandOver::Receives(own.sequence)),
                ..submit
            }));
        }
        Ok(commands)
    }
}

impl Queue {
    /// Queues the commands after which each worker runs just what it should. `room_after` says how
    /// many tokens a worker can add to a sequence of some length.
    pub fn dispatch(
        &mut self,
        room_after: impl Fn(usize) -> Result<usize, ApiError>,
        now: Instant,
    ) {
        if self.isolation_has_ended(now) {
            self.needs_dispatch = true;
        }
        if !std::mem::take(&mut self.needs_dispatch) {
            return;
        }
        self.isolated = self.choose_suspect();
        for key in self.keys(|request| request.job.is_some() && !request.is_complete()) {
            let request = &self.requests[&key];
            let should_run = !request.paused && self.isolated.is_none_or(|alone| alone == key);
            match request.dispatch_state {
                DispatchState::Unsent if should_run => self.send_request(key, &room_after, now),
                DispatchState::Paused if should_run => {
                    self.tell_workers(key, Kind::Resume, DispatchState::Running { since: now });
                }
                DispatchState::Running { .. } if !should_run => {
                    self.tell_workers(key, Kind::Pause, DispatchState::Paused);
                }
                _ => {}
            }
        }
        while self.workers.len() > 1
            && self.isolated.is_none()
            && let Some((key, idle)) = self.find_stealable(|request| request.fits(&room_after))
        {
            self.take_back(key, Some(idle));
            self.send_request(key, &room_after, now);
        }
    }

    fn send_request(
        &mut self,
        key: RequestKey,
        room_after: impl Fn(usize) -> Result<usize, ApiError>,
        now: Instant,
    ) {
        if self.workers.len() > 1
            && let Some(request) = self.requests.get_mut(&key)
        {
            request.prefixes = request.prefixes_with(&[]);
        }
        let Some(route) = self.route(&self.requests[&key]) else {
            return;
        };
        let first = route.prefill.map_or(route.worker, |(worker, _)| worker);
        self.note_route(key, first);
        if let Some(request) = self.requests.get_mut(&key) {
            request.worker = Some(route.worker);
            request.dispatch_state = DispatchState::Running { since: now };
            request.follow(first, &self.workers[&first].counters);
            request.send(Event::Routed(self.workers[&route.worker].name.clone()));
        }
        if let Some((worker, from)) = route.prefill {
            self.begin_hand_over(key, worker, from);
        }
        match self.requests[&key].submit_commands(room_after) {
            Ok(submits) => self.send(Some(route.worker), submits),
            Err(error) => self.fail(key, Outcome::Refused, error),
        }
    }

    /// Sends a command for each of the request's sequences.
    fn tell_workers(&mut self, key: RequestKey, command: fn(u64) -> Kind, state: DispatchState) {
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        request.dispatch_state = state;
        let export = request
            .hand_over
            .as_ref()
            .map(|own| (own.worker, own.sequence));
        let worker = request.worker;
        let commands = Vec::from_iter(request.live_sequences().map(command));
        self.send(worker, commands);
        if let Some((worker, sequence)) = export {
            self.send(Some(worker), [command(sequence)]);
        }
    }

    /// Takes a request that has no token yet from its worker, for `next` or to be routed anew. Its
    /// sequences get new ids, so that nothing counts which that worker still reports.
    fn take_back(&mut self, key: RequestKey, next: Option<WorkerId>) {
        self.tell_workers(key, Kind::Cancel, DispatchState::Unsent);
        // Only now, or the decode worker would begin to compute the prompt itself.
        self.end_hand_over(key);
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        request.worker = next;
        for sequence in request.sequences.iter_mut().flatten() {
            self.last_id += 1;
            let place = self.sequences.remove(sequence);
            self.sequences
                .extend(place.map(|place| (self.last_id, place)));
            *sequence = self.last_id;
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

    /// The worker has crashed. Its requests wait until the cause is known.
    pub fn interrupt(&mut self, id: WorkerId, now: Instant) {
        if let Some(view) = self.workers.get_mut(&id) {
            view.is_ready = false;
            view.commands.clear();
        }
        for request in self
            .requests
            .values_mut()
            .filter(|request| request.is_on(id))
        {
            request.forget_crashes_if_stable(now);
            if request.has_started() && request.worker == Some(id) {
                request.stage = Stage::Resuming;
            }
            request.send(Event::Interrupted);
        }
    }

    /// Counts a crash against the requests that were running, and frees them for other workers.
    /// With `keeps_state`, the successor is to take over the KV of the dead one.
    pub fn count_crash(
        &mut self,
        id: WorkerId,
        reason: CrashReason,
        cause: &str,
        keeps_state: bool,
    ) {
        let is_alone = self.workers.len() == 1;
        let Some(view) = self.workers.get_mut(&id) else {
            return;
        };
        view.awaits_successor =
            keeps_state && view.placement.devices.is_empty() && !view.is_draining;
        view.faults = Default::default();
        let token_seconds = std::mem::take(&mut view.counters).prefill_token_seconds;
        let mut others = self.workers.values();
        let has_prefill = others.any(|view| view.role == Role::Prefill && view.takes_requests());
        for key in self.keys(|request| request.is_on(id)) {
            let Some(request) = self.requests.get_mut(&key) else {
                continue;
            };
            let was_running = matches!(request.dispatch_state, DispatchState::Running { .. });
            if was_running && reason != CrashReason::Pager {
                request.crashes.since_last_token += 1;
                request.crashes.since_stable_run += 1;
            }
            if request.worker == Some(id) {
                request.dispatch_state = DispatchState::Unsent;
                if !is_alone && !Self::is_worth_waiting(request, &self.workers[&id], token_seconds)
                {
                    request.worker = None;
                }
                self.end_hand_over(key);
            } else if has_prefill {
                self.take_back(key, None);
            } else {
                self.cut_hand_over(key);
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
