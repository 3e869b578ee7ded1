//! A model's held requests: their admission, deadlines and release.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use jitllm_proto::worker::{Counters, LayerPlacement, command};

use super::held::{Held, Stage};
use super::{Event, Job, Loaded, Outcome, Source};
use crate::ApiError;
use crate::api::HeldRequest;
use crate::observe::ModelMeters;

/// How long a client may read nothing before it loses its place.
const STALL_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Default)]
pub struct Outcomes {
    pub completed: u64,
    pub cancelled: u64,
    pub refused: u64,
    pub failed: u64,
}

impl Outcomes {
    fn count(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Completed => &mut self.completed,
            Outcome::Cancelled => &mut self.cancelled,
            Outcome::Refused => &mut self.refused,
            Outcome::Failed => &mut self.failed,
        } += 1;
    }
}

pub struct Queue {
    pub source: Arc<Source>,
    /// In order of arrival.
    pub(super) held: BTreeMap<u64, Held>,
    /// The request and the choice of each running sequence.
    pub(super) sequences: HashMap<u64, (u64, u32)>,
    /// The last key of a request or id of a sequence.
    serial: u64,
    /// The usual length of a reply, once one has ended.
    usual_tokens: Option<f64>,
    pub outcomes: Outcomes,
    pub counters: Counters,
    /// The totals of all workers before this one.
    pub(super) earlier: Counters,
    /// The request that runs alone, to show whether it is what kills workers.
    pub(super) on_trial: Option<u64>,
    /// Nothing has happened that [`Self::dispatch`] has not seen.
    pub(super) is_dispatched: bool,
    /// The present worker has met a page that it could not read.
    pub has_met_damage: bool,
    pub blocks: LayerPlacement,
    pub meters: Arc<ModelMeters>,
    /// For the worker.
    pub commands: Vec<command::Kind>,
}

impl Queue {
    pub fn new(source: Arc<Source>) -> Self {
        let (held, sequences, outcomes, counters, blocks, commands) = Default::default();
        let meters = source.observer.meters.of(&source.id);
        Self {
            source,
            meters,
            held,
            sequences,
            serial: 0,
            usual_tokens: None,
            outcomes,
            counters,
            earlier: Counters::default(),
            on_trial: None,
            has_met_damage: false,
            is_dispatched: true,
            blocks,
            commands,
        }
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }

    pub fn waiting(&self) -> usize {
        self.held
            .values()
            .filter(|held| !held.has_started())
            .count()
    }

    pub fn describe(&self) -> Vec<HeldRequest> {
        self.held
            .values()
            .map(|held| held.describe(&self.source.id))
            .collect()
    }

    pub fn admit(&mut self, held: Held) -> Result<u64, ApiError> {
        let id = &self.source.id;
        let most = self.source.settings.max_queue;
        if self.len() >= most {
            self.outcomes.count(Outcome::Refused);
            let seconds = self.seconds_of_work_ahead();
            let message = format!(
                "{id} already holds {most} requests; retry in {seconds} s, or raise -max-queue"
            );
            return Err(ApiError::busy("queue_full", message, seconds));
        }
        self.serial += 1;
        self.held.insert(self.serial, held);
        Ok(self.serial)
    }

    /// How long until a newcomer could start: the prompts still to be read, and the replies that must
    /// end first, which are one for each request that waits and one more.
    fn seconds_of_work_ahead(&self) -> u64 {
        let prompts: usize = self
            .held
            .values()
            .map(|held| held.prompt_tokens - held.prefilled_tokens)
            .sum();
        let to_go = |held: &Held| {
            let done = held.generated_tokens as f64;
            let most = held.max_tokens as f64;
            let usual = self.usual_tokens.unwrap_or(256.0).max(1.5 * done);
            (usual.min(most) - done).max(0.0) / held.sequences.len().max(1) as f64
        };
        let (running, waiting): (Vec<_>, Vec<_>) =
            self.held.values().partition(|held| held.has_started());
        let soonest = running
            .iter()
            .map(|held| to_go(held))
            .reduce(f64::min)
            .unwrap_or(0.0);
        let steps = soonest
            + waiting.iter().map(|held| to_go(held)).sum::<f64>() / running.len().max(1) as f64;
        let seconds = prompts as f64 * self.counters.prefill_token_seconds
            + steps * self.counters.decode_step_seconds;
        (seconds.ceil() as u64).clamp(1, 3600)
    }

    pub fn uses_worker(&self) -> bool {
        self.held.values().any(Held::uses_worker)
    }

    /// Those who wait for a worker are the latest arrivals.
    pub fn awaits_worker(&self) -> bool {
        self.held
            .values()
            .next_back()
            .is_some_and(|held| held.stage == Stage::Load)
    }

    pub fn announce(&mut self, loaded: &Arc<Loaded>) {
        let awaiting = self
            .held
            .values_mut()
            .rev()
            .take_while(|held| held.stage == Stage::Load);
        for held in awaiting.collect::<Vec<_>>().into_iter().rev() {
            held.stage = Stage::Tokenize;
            held.tell(Event::Loaded(loaded.clone()));
        }
    }

    pub fn submit(&mut self, key: u64, job: Job) {
        let totals = self.totals();
        let Some(held) = self.held.get_mut(&key) else {
            return;
        };
        held.stage = Stage::Queued;
        held.queued_at = Instant::now();
        held.counters = totals;
        for (prompt, max_tokens) in &job.prompts {
            held.prompt_tokens += prompt.len();
            for _ in 0..job.choices {
                self.serial += 1;
                self.sequences
                    .insert(self.serial, (key, held.sequences.len() as u32));
                held.sequences.push(Some(self.serial));
                held.max_tokens += *max_tokens as usize;
            }
        }
        held.prompts_started = vec![false; job.prompts.len()];
        held.generated = vec![Vec::new(); held.sequences.len()];
        held.job = Some(job);
        self.is_dispatched = false;
    }

    pub fn end_choice(&mut self, key: u64, choice: u32) {
        if let Some(sequence) = self
            .held
            .get_mut(&key)
            .and_then(|held| held.sequences.get_mut(choice as usize)?.take())
        {
            self.sequences.remove(&sequence);
            self.commands.push(command::Kind::Cancel(sequence));
        }
    }

    pub fn resume(&mut self, key: u64) {
        if let Some(held) = self.held.get_mut(&key) {
            held.paused = false;
            self.is_dispatched = false;
        }
    }

    /// The only way out of the queue, so each request is counted once.
    pub fn release(&mut self, key: u64, outcome: Outcome) -> Option<Held> {
        let held = self.held.remove(&key)?;
        self.outcomes.count(outcome);
        for sequence in held.running() {
            self.sequences.remove(&sequence);
            self.commands.push(command::Kind::Cancel(sequence));
        }
        if matches!(outcome, Outcome::Completed) {
            let tokens = held.generated_tokens as f64;
            self.usual_tokens = Some(
                self.usual_tokens
                    .map_or(tokens, |usual| 0.9 * usual + 0.1 * tokens),
            );
        }
        Some(held)
    }

    pub(super) fn fail(&mut self, key: u64, outcome: Outcome, error: ApiError) {
        if let Some(held) = self.release(key, outcome) {
            held.tell(Event::Failed(error));
        }
    }

    fn keys(&self, wanted: impl Fn(&Held) -> bool) -> Vec<u64> {
        self.held
            .iter()
            .filter(|(_, held)| wanted(held))
            .map(|(key, _)| *key)
            .collect()
    }

    pub fn fail_where(&mut self, affected: impl Fn(&Held) -> bool, error: &ApiError) {
        for key in self.keys(affected) {
            self.fail(key, Outcome::Failed, error.clone());
        }
    }

    pub fn cancel(&mut self, id: &str) -> Vec<HeldRequest> {
        let keys = self.keys(|held| held.arrival.id == id);
        let cancelled = keys
            .iter()
            .map(|key| self.held[key].describe(&self.source.id))
            .collect();
        let message = "an operator cancelled this request with `jitllm-cli requests -cancel`";
        // Not a status that clients retry, or the request would come straight back.
        let error = ApiError::new(StatusCode::BAD_REQUEST, "cancelled", message);
        keys.into_iter()
            .for_each(|key| self.fail(key, Outcome::Cancelled, error.clone()));
        cancelled
    }

    /// A load has deadlines of its own, but waiting for the old worker to finish is time in the queue.
    pub fn enforce_deadlines(&mut self, has_worker: bool) {
        let limit = self.source.settings.queue_timeout;
        let waits =
            |held: &Held| held.stage == Stage::Queued || held.stage == Stage::Load && has_worker;
        let late = self.keys(|held| waits(held) && held.queued_at.elapsed() > limit);
        if !late.is_empty() {
            let id = &self.source.id;
            let message = format!(
                "{id} was too busy to start this request within {limit:?}; retry later, raise -queue-timeout, \
                 or lower -max-queue to be refused sooner"
            );
            let error = ApiError::busy("queue_timeout", message, self.seconds_of_work_ahead());
            late.into_iter()
                .for_each(|key| self.fail(key, Outcome::Refused, error.clone()));
        }
        for key in
            self.keys(|held| held.waits_for_reader() && held.delivered_at.elapsed() > STALL_LIMIT)
        {
            self.drop_reader(key);
        }
    }

    pub(super) fn drop_reader(&mut self, key: u64) {
        let message =
            "the reply was not being read, so it was cancelled; read streams as they arrive";
        self.fail(
            key,
            Outcome::Cancelled,
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "client_stalled", message),
        );
    }
}
