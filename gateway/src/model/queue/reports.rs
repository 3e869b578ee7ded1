//! Turns a worker's reports into the events of its requests.

use std::time::Instant;

use jitllm_journal::Outcome;
use jitllm_proto::worker::{Failure, LayerPlacement, Report, Scores, Started, Token, event};

use super::in_flight::{EVENT_BACKLOG, InFlight, PAUSE_BACKLOG, Stage};
use super::workers::WorkerId;
use super::{Queue, RequestKey};
use crate::error::ApiError;
use crate::model::events::{Event, PromptStart, StepInfo};

impl Queue {
    pub fn apply_report(&mut self, id: WorkerId, report: Report, now: Instant) {
        let Some(view) = self.workers.get_mut(&id) else {
            return;
        };
        if let Some(counters) = report.counters {
            view.counters = counters;
        }
        if let Some(placement) = report.placement {
            view.placement = placement;
        }
        if let Some(faults) = report.faults {
            view.faults = faults;
        }
        let counters = view.counters;
        let step = view.step_at(now);
        let mut with_tokens = Vec::new();
        for event in report.events {
            // A sequence that was just cancelled may still be in this report.
            let Some(&(key, choice)) = self.sequences.get(&event.sequence) else {
                continue;
            };
            let Some(request) = self.requests.get_mut(&key) else {
                continue;
            };
            let Some(kind) = event.kind else {
                continue;
            };
            request.add_totals(id, &counters);
            let is_export = request
                .hand_over
                .as_ref()
                .is_some_and(|own| own.sequence == event.sequence);
            match kind {
                event::Kind::Exported(parcel) => self.pass_on(key, parcel, now),
                event::Kind::Received(tokens) => self.note_received(key, tokens as usize, now),
                // The decode worker may fare better, or else it fails in its own right.
                event::Kind::Unreadable(_) | event::Kind::Failed(_) if is_export => {
                    self.cut_hand_over(key)
                }
                event::Kind::Encoded(seconds) => request.note_encoded(choice, seconds),
                event::Kind::Started(started) => request.start(choice, started, step),
                event::Kind::Prefilled(tokens) => {
                    if request.generated_tokens == 0 {
                        request.stage = Stage::Prefill;
                    }
                    request.note_prefilled(choice, tokens as usize);
                }
                event::Kind::Scored(Scores { position, tokens }) => {
                    let scores = request.scores.entry(choice).or_default();
                    scores.truncate(position as usize - 1);
                    scores.extend(tokens);
                }
                event::Kind::Token(token) => {
                    if token.finish.is_some() {
                        self.sequences.remove(&event.sequence);
                    }
                    if request.undelivered.is_empty() {
                        with_tokens.push(key);
                    }
                    request.add_token(choice, token);
                }
                event::Kind::Preempted(_) => {
                    request.stage = Stage::Preempted;
                    request.send(Event::Preempted);
                }
                event::Kind::Refused(why) => {
                    let field = request.job.as_ref().map_or("", |job| job.grammar_field);
                    self.fail(key, Outcome::Refused, ApiError::invalid_schema(field, why));
                }
                event::Kind::Unreadable(why) => {
                    tracing::error!("{why}");
                    self.fail(key, Outcome::Failed, ApiError::engine(why));
                }
                event::Kind::Failed(failure) => {
                    let error =
                        failure_error(&self.model_id, &self.workers[&id].placement, failure);
                    self.fail(key, Outcome::Failed, error);
                }
            }
        }
        for key in with_tokens {
            self.deliver(key, step);
        }
    }

    fn deliver(&mut self, key: RequestKey, step: StepInfo) {
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        // Stop short of a full channel, where a token would be lost without a word.
        if request.backlog() > EVENT_BACKLOG - 1024 {
            return self.drop_stalled_client(key);
        }
        request.delivered_at = step.at;
        let tokens = std::mem::take(&mut request.undelivered);
        let step = request.own(step);
        request.send(Event::Tokens { step, tokens });
        // Its worker may now be idle, and can take a request from another.
        self.needs_dispatch |= self.workers.len() > 1 && request.is_complete();
        // Embeddings and scores are one token each, so all of them fit, and a pause would only
        // empty the worker's batch.
        let may_overflow = request.max_tokens > request.sequences.len();
        if may_overflow && !request.paused && request.backlog() >= PAUSE_BACKLOG {
            request.paused = true;
            self.needs_dispatch = true;
            request.send(Event::Paused { at: step.at });
        }
    }
}

impl InFlight {
    fn own(&self, step: StepInfo) -> StepInfo {
        StepInfo {
            totals: self.totals,
            ..step
        }
    }

    fn prompt_of(&self, choice: u32) -> usize {
        choice as usize * self.prompts_started.len() / self.sequences.len()
    }

    /// A prompt counts as far as any of its choices has come.
    fn note_prefilled(&mut self, choice: u32, tokens: usize) {
        let prompt = self.prompt_of(choice);
        let job = self.job.as_ref();
        let len = job.map_or(0, |job| job.prompts[prompt].tokens.len());
        let more = tokens.min(len).saturating_sub(self.prefilled[prompt]);
        self.prefilled[prompt] += more;
        self.prefilled_tokens += more;
    }

    /// What is encoded again after the first token is a gap in the reply, and no stage before it.
    fn note_encoded(&mut self, choice: u32, seconds: f64) {
        if self.generated_tokens == 0 {
            let total = self.encoding.entry(choice).or_default();
            *total += seconds;
            let event = Event::Encoded(*total);
            self.send(event);
        }
    }

    /// A prompt is announced once, though each choice starts, and starts again after a crash.
    fn start(&mut self, choice: u32, started: Started, step: StepInfo) {
        let restored_tokens = started.restored_tokens as usize;
        if !self.has_started() {
            self.stage = Stage::Prefill;
        }
        self.note_prefilled(choice, restored_tokens);
        let prompt = self.prompt_of(choice);
        if self.prompts_started[prompt] {
            return;
        }
        self.prompts_started[prompt] = true;
        self.send(Event::Started(PromptStart {
            step: self.own(step),
            prompt,
            restored_tokens,
            matched_tokens: started.matched_tokens as usize,
        }));
    }

    fn add_token(&mut self, choice: u32, token: Token) {
        self.note_prefilled(choice, usize::MAX);
        self.stage = match self.prefilled_tokens < self.prompt_tokens {
            true => Stage::Prefill,
            false => Stage::Decode,
        };
        self.generated_tokens += 1;
        self.crashes.since_last_token = 0;
        self.generated[choice as usize].push(token.id);
        if let Some(tokens) = self.scores.remove(&choice) {
            self.send(Event::Scored { choice, tokens });
        }
        if token.finish.is_some() {
            self.sequences[choice as usize] = None;
            self.open_sequences = self.open_sequences.saturating_sub(1);
        }
        self.undelivered.push((choice, token));
    }
}

fn failure_error(id: &str, placement: &LayerPlacement, failure: i32) -> ApiError {
    match Failure::try_from(failure) {
        Ok(Failure::NoMemory) => ApiError::no_memory(format!(
            "other models hold the memory that this request needs for its KV in {id}; raise \
             -host-mem, or shorten it"
        )),
        Ok(Failure::NoImageMemory) => ApiError::no_memory(format!(
            "-host-mem leaves too little for {id} to encode this request's image; raise it, or \
             scale the image down"
        )),
        Ok(Failure::NoDevice) => {
            ApiError::no_device(format!("{id} has -require-gpu, but {}", placement.note()))
        }
        _ => ApiError::engine(format!(
            "{id} computed logits that are NaN or infinite; check its source, and convert it again"
        )),
    }
}
