//! The queue admits a model's requests, enforces their deadlines and releases them.
//!
//! It reads no clock and does no I/O. The actor passes in the time, and sends on the commands that
//! the queue leaves for each of its [`Queue::workers`].

mod dispatch;
mod hand_over;
pub mod in_flight;
mod places;
mod prefix_index;
mod reports;
mod routing;
#[cfg(test)]
mod tests;
pub mod workers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use in_flight::{InFlight, Stage};
use jitllm_api::InFlightRequest;
use jitllm_journal::Outcome;
use jitllm_proto::worker::command;
use workers::{WorkerId, WorkerView};

use super::events::{Event, Job};
use super::ready::ReadyModel;
use super::snapshot::OutcomeCounts;
use crate::error::{ApiError, ErrorCode};

/// A client that reads nothing for this long loses its place.
const CLIENT_STALL_LIMIT: Duration = Duration::from_secs(600);
/// A reply is taken to be this long until one has been completed.
const GUESSED_REPLY_TOKENS: f64 = 256.0;

/// Keys rise in order of arrival. Unlike the ids that clients choose, they are unique.
pub type RequestKey = u64;

#[derive(Clone, Copy)]
pub struct QueueLimits {
    /// A request takes one for each of its sequences.
    pub places: usize,
    pub timeout: Duration,
}

pub struct Queue {
    model_id: String,
    pub limits: QueueLimits,
    requests: BTreeMap<RequestKey, InFlight>,
    /// This gives the request and the choice of each live sequence.
    sequences: HashMap<u64, (RequestKey, u32)>,
    /// Request keys and sequence ids are both drawn from this counter.
    last_id: u64,
    mean_reply_tokens: Option<f64>,
    pub outcomes: OutcomeCounts,
    pub workers: BTreeMap<WorkerId, WorkerView>,
    /// This request runs alone, to show whether it is what crashes workers.
    isolated: Option<RequestKey>,
    needs_dispatch: bool,
}

impl Queue {
    pub fn new(model_id: String, limits: QueueLimits) -> Self {
        Self {
            model_id,
            limits,
            requests: BTreeMap::new(),
            sequences: HashMap::new(),
            last_id: 0,
            mean_reply_tokens: None,
            outcomes: OutcomeCounts::default(),
            workers: BTreeMap::new(),
            isolated: None,
            needs_dispatch: false,
        }
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn count(&self, wanted: impl Fn(&InFlight) -> bool) -> usize {
        self.requests.values().filter(|one| wanted(one)).count()
    }

    fn keys(&self, wanted: impl Fn(&InFlight) -> bool) -> Vec<RequestKey> {
        let found = self.requests.iter().filter(|(_, one)| wanted(one));
        found.map(|(key, _)| *key).collect()
    }

    pub fn describe(&self, now: Instant) -> Vec<InFlightRequest> {
        let describe = |request: &InFlight| request.describe(&self.model_id, now);
        self.requests.values().map(describe).collect()
    }

    pub fn admit(&mut self, request: InFlight) -> Result<RequestKey, ApiError> {
        if let Err(refusal) = self.make_room_for(&request) {
            self.outcomes.count(Outcome::Refused);
            return Err(refusal);
        }
        self.last_id += 1;
        self.requests.insert(self.last_id, request);
        Ok(self.last_id)
    }

    /// Estimates when a new request could start. The prompts must be prefilled first, and one reply
    /// must end for it and for each request that waits.
    fn seconds_of_work_ahead(&self) -> u64 {
        let mut prompt_tokens = 0;
        let mut started = 0_usize;
        let mut soonest_end: Option<f64> = None;
        let mut waiting_steps = 0.0;
        for request in self.requests.values() {
            prompt_tokens += request.prompt_tokens - request.prefilled_tokens;
            let steps = self.expected_steps_left(request);
            if request.has_started() {
                started += 1;
                soonest_end = Some(soonest_end.map_or(steps, |soonest| soonest.min(steps)));
            } else {
                waiting_steps += steps;
            }
        }
        let steps = soonest_end.unwrap_or(0.0) + waiting_steps / started.max(1) as f64;
        let counters = self.counters();
        let prompt_tokens = prompt_tokens as f64 / self.workers.len().max(1) as f64;
        let seconds =
            prompt_tokens * counters.prefill_token_seconds + steps * counters.decode_step_seconds;
        (seconds.ceil() as u64).clamp(1, 3600)
    }

    fn expected_steps_left(&self, request: &InFlight) -> f64 {
        let done = request.generated_tokens as f64;
        let sequences = request.sequences.len().max(1);
        let usual = self.mean_reply_tokens.unwrap_or(GUESSED_REPLY_TOKENS) * sequences as f64;
        // A reply that has outrun the usual length is likely to go on for a while.
        let expected = usual.max(1.5 * done).min(request.max_tokens as f64);
        // A batch may have no room for all of them at once.
        let view = request.worker.and_then(|id| self.workers.get(&id));
        let at_once = sequences.min(view.map_or(0, |view| view.counters.live).max(1) as usize);
        (expected - done).max(0.0) / at_once as f64
    }

    pub fn uses_worker(&self) -> bool {
        self.requests.values().any(InFlight::uses_worker)
    }

    /// Only the latest arrivals can be waiting for a worker, so the last one tells.
    pub fn awaits_worker(&self) -> bool {
        let last = self.requests.values().next_back();
        last.is_some_and(|request| request.stage == Stage::Load)
    }

    /// Lets the requests that wait for a worker go on to tokenizing, in order of arrival.
    pub fn announce_loaded(&mut self, loaded: &Arc<ReadyModel>) {
        let newest_first = self.requests.values_mut().rev();
        let waiting: Vec<_> = newest_first
            .take_while(|request| request.stage == Stage::Load)
            .collect();
        for request in waiting.into_iter().rev() {
            request.stage = Stage::Tokenize;
            request.send(Event::Loaded(loaded.clone()));
        }
    }

    pub fn submit(&mut self, key: RequestKey, job: Job, now: Instant) {
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        request.stage = Stage::Queued;
        request.queued_at = now;
        for prompt in &job.prompts {
            request.prompt_tokens += prompt.tokens.len();
            for _ in 0..job.choices {
                self.last_id += 1;
                let choice = request.sequences.len() as u32;
                self.sequences.insert(self.last_id, (key, choice));
                request.sequences.push(Some(self.last_id));
                request.max_tokens += prompt.max_tokens as usize;
            }
        }
        request.prompts_started = vec![false; job.prompts.len()];
        request.prefilled = vec![0; job.prompts.len()];
        request.generated = vec![Vec::new(); request.sequences.len()];
        request.job = Some(job);
        self.needs_dispatch = true;
    }

    pub fn end_choice(&mut self, key: RequestKey, choice: u32) {
        if let Some(request) = self.requests.get_mut(&key)
            && let Some(slot) = request.sequences.get_mut(choice as usize)
            && let Some(sequence) = slot.take()
        {
            request.open_sequences = request.open_sequences.saturating_sub(1);
            let worker = request.worker;
            self.cancel_sequence(worker, sequence);
        }
    }

    fn cancel_sequence(&mut self, worker: Option<WorkerId>, sequence: u64) {
        self.sequences.remove(&sequence);
        self.send(worker, [command::Kind::Cancel(sequence)]);
    }

    /// Commands for a worker that is gone are dropped.
    fn send(
        &mut self,
        worker: Option<WorkerId>,
        commands: impl IntoIterator<Item = command::Kind>,
    ) {
        if let Some(view) = worker.and_then(|id| self.workers.get_mut(&id)) {
            view.send(commands);
        }
    }

    pub fn resume(&mut self, key: RequestKey) {
        if let Some(request) = self.requests.get_mut(&key) {
            request.paused = false;
            self.needs_dispatch = true;
        }
    }

    /// The only way out of the queue, so each request is counted once.
    pub fn release(&mut self, key: RequestKey, outcome: Outcome) -> Option<InFlight> {
        let request = self.requests.get(&key)?;
        let worker = request.worker;
        for sequence in Vec::from_iter(request.live_sequences()) {
            self.cancel_sequence(worker, sequence);
        }
        // Only now, or the decode worker would begin to compute the prompt itself.
        self.end_hand_over(key);
        let request = self.requests.remove(&key)?;
        self.outcomes.count(outcome);
        self.needs_dispatch |= self.workers.len() > 1;
        self.remember(&request, outcome);
        if outcome == Outcome::Completed {
            let tokens = request.generated_tokens as f64 / request.sequences.len().max(1) as f64;
            self.mean_reply_tokens = Some(match self.mean_reply_tokens {
                Some(mean) => 0.9 * mean + 0.1 * tokens,
                None => tokens,
            });
        }
        Some(request)
    }

    /// The next turn of a chat is likely to hold the reply too.
    fn remember(&mut self, request: &InFlight, outcome: Outcome) {
        let Some(view) = request.worker.and_then(|id| self.workers.get_mut(&id)) else {
            return;
        };
        view.completed += u64::from(outcome == Outcome::Completed);
        if !request.prefixes.is_empty() && request.generated_tokens > 0 {
            view.prefixes
                .add(&request.prefixes_with(&request.generated[0]));
        }
    }

    fn fail(&mut self, key: RequestKey, outcome: Outcome, error: ApiError) {
        if let Some(request) = self.release(key, outcome) {
            request.send(Event::Failed(error));
        }
    }

    pub fn fail_where(&mut self, affected: impl Fn(&InFlight) -> bool, error: &ApiError) {
        for key in self.keys(affected) {
            self.fail(key, Outcome::Failed, error.clone());
        }
    }

    pub fn cancel(&mut self, id: &str, now: Instant) -> Vec<InFlightRequest> {
        let message = "an operator cancelled this request with `jitllm-cli requests -cancel`";
        let mut cancelled = Vec::new();
        for key in self.keys(|request| request.arrival.id == id) {
            cancelled.push(self.requests[&key].describe(&self.model_id, now));
            let error = ApiError::new(ErrorCode::Cancelled, message);
            self.fail(key, Outcome::Cancelled, error);
        }
        cancelled
    }

    /// A load has deadlines of its own, but waiting for the old worker to finish is time in the
    /// queue. `since` says how much time counts from an instant until now.
    pub fn enforce_deadlines(&mut self, has_worker: bool, since: impl Fn(Instant) -> Duration) {
        let limit = self.limits.timeout;
        let late = self.keys(|request| {
            let is_queued =
                request.stage == Stage::Queued || request.stage == Stage::Load && has_worker;
            is_queued && since(request.queued_at) > limit
        });
        if !late.is_empty() {
            let id = &self.model_id;
            let message = format!(
                "{id} was too busy to start this request within {limit:?}; retry later, raise \
                 -queue-timeout, or lower -max-queue to be refused sooner"
            );
            let seconds = self.seconds_of_work_ahead();
            let error = ApiError::new(ErrorCode::QueueTimeout, message).retry_after(seconds);
            for key in late {
                self.fail(key, Outcome::Refused, error.clone());
            }
        }
        let stalled = self.keys(|request| {
            request.waits_for_reader() && since(request.delivered_at) > CLIENT_STALL_LIMIT
        });
        for key in stalled {
            self.drop_stalled_client(key);
        }
    }

    fn drop_stalled_client(&mut self, key: RequestKey) {
        let message =
            "the reply was not being read, so it was cancelled; read streams as they arrive";
        let error = ApiError::new(ErrorCode::ClientStalled, message);
        self.fail(key, Outcome::Cancelled, error);
    }
}
