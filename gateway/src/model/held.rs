//! One request in a model's queue.

use std::collections::HashMap;
use std::time::Instant;

use jitllm_proto::worker::{Counters, Token};
use tokio::sync::mpsc;

use super::dispatch::{Standing, Suspicion};
use super::{Event, Job};
use crate::Arrival;
use crate::api::HeldRequest;

/// A request is paused when its reader is this many steps behind.
const PAUSE_BACKLOG: usize = 256;
/// Also has room for the steps that a worker takes before it hears of the pause.
pub const EVENT_BACKLOG: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Load,
    Tokenize,
    Queued,
    Prefill,
    Decode,
    Preempted,
    /// Its worker has gone, and the next has not caught up.
    Resuming,
}

pub struct Held {
    pub arrival: Arrival,
    pub priority: i32,
    pub events: mpsc::Sender<Event>,
    pub stage: Stage,
    pub queued_at: Instant,
    pub paused: bool,
    /// When the last tokens were handed to the reader.
    pub delivered_at: Instant,
    /// The sequence of each choice, until it ends.
    pub sequences: Vec<Option<u64>>,
    /// With each choice's tokens so far, this is all that another worker needs to go on.
    pub job: Option<Job>,
    pub generated: Vec<Vec<u32>>,
    pub standing: Standing,
    pub suspicion: Suspicion,
    /// The totals when it was submitted.
    pub counters: Counters,
    pub prompts_started: Vec<bool>,
    /// By choice, until its first token.
    pub scores: HashMap<u32, Vec<Token>>,
    pub prompt_tokens: usize,
    pub prefilled_tokens: usize,
    pub generated_tokens: usize,
    pub max_tokens: usize,
    /// Tokens of the report being handled.
    pub fresh: Vec<(u32, Token)>,
}

impl Held {
    pub fn new(arrival: Arrival, priority: i32, events: mpsc::Sender<Event>, stage: Stage) -> Self {
        Self {
            queued_at: arrival.at,
            delivered_at: arrival.at,
            // Its record must not wait for this copy to go.
            arrival: Arrival {
                trace: Default::default(),
                ..arrival
            },
            priority,
            events,
            stage,
            paused: false,
            sequences: Vec::new(),
            counters: Counters::default(),
            prompts_started: Vec::new(),
            scores: HashMap::new(),
            job: None,
            generated: Vec::new(),
            standing: Standing::Unsent,
            suspicion: Suspicion::default(),
            prompt_tokens: 0,
            prefilled_tokens: 0,
            generated_tokens: 0,
            max_tokens: 0,
            fresh: Vec::new(),
        }
    }

    pub fn has_started(&self) -> bool {
        !matches!(self.stage, Stage::Load | Stage::Tokenize | Stage::Queued)
    }

    /// Every choice has ended, though the reader may not have it all yet.
    pub fn is_complete(&self) -> bool {
        self.has_started() && self.running().next().is_none()
    }

    pub fn uses_worker(&self) -> bool {
        self.stage != Stage::Load && !self.is_complete()
    }

    pub fn running(&self) -> impl Iterator<Item = u64> {
        self.sequences.iter().flatten().copied()
    }

    /// A reader that has gone is no error: its release is on the way.
    pub fn tell(&self, event: Event) {
        let _ = self.events.try_send(event);
    }

    pub fn backlog(&self) -> usize {
        EVENT_BACKLOG - self.events.capacity()
    }

    pub fn should_pause(&self) -> bool {
        !self.paused && self.backlog() >= PAUSE_BACKLOG
    }

    /// Only its client's reading can move this request on.
    pub fn waits_for_reader(&self) -> bool {
        self.paused || self.is_complete()
    }

    pub fn describe(&self, model: &str) -> HeldRequest {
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
        HeldRequest {
            id: self.arrival.id.clone(),
            model: model.to_owned(),
            key: self.arrival.key.as_ref().map(|key| key.label.clone()),
            stage: stage.to_owned(),
            priority: self.priority,
            age_ms: self.arrival.at.elapsed().as_secs_f64() * 1e3,
            prompt_tokens: self.prompt_tokens,
            prefilled_tokens: self.prefilled_tokens,
            generated_tokens: self.generated_tokens,
            max_tokens: self.max_tokens,
        }
    }
}
