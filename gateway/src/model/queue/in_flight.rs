//! An [`InFlight`] is one request in a model's queue, from its admission until it ends.

use std::collections::HashMap;
use std::time::Instant;

use jitllm_api::InFlightRequest;
use jitllm_proto::worker::{Counters, Token};
use tokio::sync::mpsc;

use super::workers::WorkerId;
use crate::model::events::{Demand, Event, Job, Totals};
use crate::request::Arrival;

/// A request is paused when its reader is this many steps behind.
pub const PAUSE_BACKLOG: usize = 256;
/// This leaves room for the steps that a worker takes before it hears of the pause.
pub const EVENT_BACKLOG: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Load,
    Tokenize,
    Queued,
    Prefill,
    Decode,
    Preempted,
    /// Its worker has crashed, and the next has not caught up.
    Resuming,
}

/// What its worker has been told of a request.
#[derive(Clone, Copy)]
pub enum DispatchState {
    Unsent,
    Running { since: Instant },
    Paused,
}

/// This counts the worker crashes during which a request was running.
#[derive(Default)]
pub struct CrashCounts {
    pub since_last_token: u32,
    /// This catches a request that gets a little further before each crash.
    pub since_stable_run: u32,
}

impl CrashCounts {
    pub fn should_run_alone(&self) -> bool {
        self.since_last_token >= 2 || self.since_stable_run >= 6
    }

    pub fn should_fail(&self) -> bool {
        self.since_last_token >= 4 || self.since_stable_run >= 8
    }
}

/// A request's prompt on its way from a prefill worker.
pub struct HandOver {
    pub worker: WorkerId,
    /// The id of the sequence that exports it.
    pub sequence: u64,
    /// When the prefill worker had computed the last chunk, once it has.
    pub computed_at: Option<Instant>,
    /// How far its parcels have come.
    pub sent_tokens: usize,
}

pub struct InFlight {
    pub arrival: Arrival,
    pub priority: i32,
    /// Those of its sequences that have not ended.
    pub open_sequences: usize,
    events: mpsc::Sender<Event>,
    pub stage: Stage,
    pub queued_at: Instant,
    pub paused: bool,
    /// The last tokens were handed to the reader at this time.
    pub delivered_at: Instant,
    /// Each choice has the id of its sequence here until it ends.
    pub sequences: Vec<Option<u64>>,
    /// The job and each choice's tokens so far are all that another worker needs to go on.
    pub job: Option<Job>,
    pub generated: Vec<Vec<u32>>,
    pub dispatch_state: DispatchState,
    pub crashes: CrashCounts,
    /// The worker that has its sequences, or that it waits for.
    pub worker: Option<WorkerId>,
    pub hand_over: Option<HandOver>,
    /// Those of its first prompt, if there are workers to choose from.
    pub prefixes: Vec<u64>,
    /// How many tokens of that its worker was thought to have.
    pub cached_tokens: usize,
    /// How far its workers' totals have risen while they had it.
    pub totals: Totals,
    /// The worker that it last heard from, and that one's totals then.
    last_seen: Option<(WorkerId, Totals)>,
    pub prompts_started: Vec<bool>,
    /// Each choice's prompt scores wait here for its first token.
    pub scores: HashMap<u32, Vec<Token>>,
    /// The seconds that each choice has waited for its tiles.
    pub encoding: HashMap<u32, f64>,
    pub prompt_tokens: usize,
    /// This is the sum of `prefilled`, which has each prompt's own.
    pub prefilled_tokens: usize,
    pub prefilled: Vec<usize>,
    pub generated_tokens: usize,
    pub max_tokens: usize,
    /// One report's tokens are gathered here, so that they go out as one event.
    pub undelivered: Vec<(u32, Token)>,
}

impl InFlight {
    /// Also returns the reader's end of its events.
    pub fn new(arrival: Arrival, demand: Demand) -> (Self, mpsc::Receiver<Event>) {
        let (events, reader) = mpsc::channel(EVENT_BACKLOG);
        let request = Self {
            queued_at: arrival.at,
            delivered_at: arrival.at,
            // Its log record must not wait for this copy to be dropped.
            arrival: Arrival {
                trace: Default::default(),
                ..arrival
            },
            priority: demand.priority,
            open_sequences: demand.sequences,
            events,
            stage: Stage::Load,
            paused: false,
            sequences: Vec::new(),
            worker: None,
            hand_over: None,
            prefixes: Vec::new(),
            cached_tokens: 0,
            totals: Totals::default(),
            last_seen: None,
            prompts_started: Vec::new(),
            scores: HashMap::new(),
            encoding: HashMap::new(),
            job: None,
            generated: Vec::new(),
            dispatch_state: DispatchState::Unsent,
            crashes: CrashCounts::default(),
            prompt_tokens: 0,
            prefilled_tokens: 0,
            prefilled: Vec::new(),
            generated_tokens: 0,
            max_tokens: 0,
            undelivered: Vec::new(),
        };
        (request, reader)
    }

    pub fn has_started(&self) -> bool {
        !matches!(self.stage, Stage::Load | Stage::Tokenize | Stage::Queued)
    }

    /// Every choice has ended, though the reader may not have it all yet.
    pub fn is_complete(&self) -> bool {
        self.has_started() && self.live_sequences().next().is_none()
    }

    pub fn is_running(&self) -> bool {
        match self.stage {
            Stage::Load | Stage::Tokenize | Stage::Queued => false,
            Stage::Prefill | Stage::Decode => true,
            Stage::Preempted | Stage::Resuming => self.waits_for_reader(),
        }
    }

    pub fn uses_worker(&self) -> bool {
        self.stage != Stage::Load && !self.is_complete()
    }

    /// Whether this worker has work to do for it.
    pub fn is_on(&self, id: WorkerId) -> bool {
        let exports = self.hand_over.as_ref().is_some_and(|own| own.worker == id);
        exports || self.worker == Some(id) && !self.is_complete()
    }

    pub fn prefill_worker(&self) -> Option<WorkerId> {
        self.hand_over
            .as_ref()
            .map(|own| own.worker)
            .or(self.worker)
    }

    pub fn uncomputed_tokens(&self) -> usize {
        self.prompt_tokens - self.prefilled_tokens.max(self.cached_tokens)
    }

    /// Its totals rise with this worker's from now on.
    pub fn follow(&mut self, id: WorkerId, counters: &Counters) {
        self.last_seen = Some((id, Totals::of(counters)));
    }

    pub fn add_totals(&mut self, id: WorkerId, counters: &Counters) {
        if let Some((_, before)) = self.last_seen.filter(|(followed, _)| *followed == id) {
            self.totals = self.totals.plus(Totals::of(counters).since(before));
        }
        self.follow(id, counters);
    }

    pub fn live_sequences(&self) -> impl Iterator<Item = u64> {
        self.sequences.iter().flatten().copied()
    }

    /// A reader that has gone is no error, since its release is on the way.
    pub fn send(&self, event: Event) {
        let _ = self.events.try_send(event);
    }

    pub fn backlog(&self) -> usize {
        EVENT_BACKLOG - self.events.capacity()
    }

    /// Only its client's reading can move this request on.
    pub fn waits_for_reader(&self) -> bool {
        self.paused || self.is_complete()
    }

    pub fn describe(&self, model: &str, now: Instant) -> InFlightRequest {
        let stage = match self.stage {
            Stage::Load => "load",
            Stage::Tokenize => "tokenize",
            Stage::Queued => "queued",
            _ if self.is_complete() => "sending",
            _ if self.paused => "paused",
            Stage::Prefill => "prefill",
            Stage::Decode => "decode",
            Stage::Preempted => "preempted",
            Stage::Resuming => "resuming",
        };
        InFlightRequest {
            id: self.arrival.id.clone(),
            model: model.to_owned(),
            key: self.arrival.key.as_ref().map(|key| key.label.clone()),
            stage: stage.to_owned(),
            priority: self.priority,
            age_ms: (now - self.arrival.at).as_secs_f64() * 1e3,
            prompt_tokens: self.prompt_tokens,
            prefilled_tokens: self.prefilled_tokens,
            generated_tokens: self.generated_tokens,
            max_tokens: self.max_tokens,
        }
    }
}
