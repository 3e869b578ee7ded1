//! One request from admission to its last token, with the time of each stage.

mod choice;
mod prepare;

use std::sync::Arc;
use std::time::{Duration, Instant};

use choice::Choice;
pub use choice::Finish;
use jitllm_proto::worker::Token;
use jitllm_text::Fragment;
use prepare::{Prepared, prepare};

use crate::api::Timings;
use crate::model::{Event, Loaded, Moment, Outcome, Ticket};
use crate::{ApiError, Arrival, Registry, Request};

/// One token of one choice.
pub struct Delta {
    /// Numbered through all prompts.
    pub choice: usize,
    /// Empty while text is held back for the rest of a character, a stop string or a marker.
    pub fragments: Vec<Fragment>,
    pub token: Token,
    /// On a choice's last token.
    pub finish: Option<Finish>,
    /// On its first, if they were asked for: each prompt token but the first.
    pub scores: Vec<Token>,
}

/// When each stage ended.
#[derive(Clone, Copy)]
struct Marks {
    loaded: Instant,
    tokenized: Instant,
    started: Moment,
    first_token: Option<Instant>,
    last_token: Moment,
}

pub struct Generation {
    pub(crate) arrival: Arrival,
    pub(crate) loaded: Arc<Loaded>,
    pub(crate) prompts: Vec<Vec<u32>>,
    pub(crate) restored_tokens: usize,
    pub(crate) generated_tokens: usize,
    pub(crate) reasoning_tokens: usize,
    ticket: Ticket,
    /// Each until it ends.
    choices: Vec<Option<Choice>>,
    scores: Vec<Vec<Token>>,
    stops: Vec<String>,
    pending: std::vec::IntoIter<(u32, Token)>,
    marks: Marks,
    preemptions: u32,
    has_moved: bool,
    shortened_to: Vec<Option<usize>>,
    warnings: Vec<String>,
}

impl Generation {
    /// Returns once the worker has started on the request, so that every refusal comes before any reply.
    pub async fn start(
        registry: &Registry,
        arrival: Arrival,
        mut request: Request,
    ) -> Result<Self, ApiError> {
        let mut ticket = registry.admit(&request.model, &arrival, request.priority).await?;
        let loaded = loop {
            match ticket.next().await {
                Event::Loaded(loaded) => break loaded,
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        };
        let (loaded_at, model) = (Instant::now(), loaded.clone());
        let preparing = tokio::task::spawn_blocking(move || {
            Ok((prepare(&model, &mut request)?, request.stop, request.warnings))
        });
        let (Prepared { job, choice, shortened_to }, stops, warnings) = match preparing.await {
            Ok(result) => result.inspect_err(|_: &ApiError| ticket.outcome = Outcome::Refused)?,
            Err(error) => {
                ticket.outcome = Outcome::Failed;
                return Err(ApiError::engine(format!("the tokenizer failed: {error}")));
            }
        };
        let (tokenized, count) = (Instant::now(), job.prompts.len() * job.choices as usize);
        let prompts = job.prompts.iter().map(|(tokens, _)| tokens.clone()).collect();
        ticket.submit(job);
        let (started, restored_tokens) = loop {
            match ticket.next().await {
                Event::Started { moment, restored_tokens } => break (moment, restored_tokens),
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        };
        Ok(Self {
            choices: vec![Some(choice); count],
            scores: vec![Vec::new(); count],
            marks: Marks { loaded: loaded_at, tokenized, started, first_token: None, last_token: started },
            pending: Vec::new().into_iter(),
            generated_tokens: 0,
            reasoning_tokens: 0,
            preemptions: 0,
            has_moved: false,
            shortened_to,
            stops,
            warnings,
            arrival,
            loaded,
            prompts,
            restored_tokens,
            ticket,
        })
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    /// The index of a choice's prompt.
    pub(crate) fn prompt_of(&self, choice: usize) -> usize {
        choice * self.prompts.len() / self.choices.len()
    }

    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(Option::is_none)
    }

    /// `None` once every choice has ended.
    pub async fn next(&mut self) -> Result<Option<Delta>, ApiError> {
        while !self.is_finished() {
            if let Some((choice, token)) = self.pending.next() {
                match self.accept(choice as usize, token) {
                    Some(delta) => return Ok(Some(delta)),
                    None => continue,
                }
            }
            match self.ticket.next().await {
                Event::Tokens { moment, tokens } => {
                    self.marks.first_token.get_or_insert(moment.at);
                    self.has_moved |= moment.device_blocks != self.marks.last_token.device_blocks;
                    (self.marks.last_token, self.pending) = (moment, tokens.into_iter());
                }
                Event::Preempted => self.preemptions += 1,
                Event::Failed(error) => return Err(error),
                Event::Started { restored_tokens, .. } => self.restored_tokens += restored_tokens,
                Event::Scored { choice, tokens } => self.scores[choice as usize] = tokens,
                Event::Loaded(_) | Event::Paused { .. } => {}
            }
        }
        Ok(None)
    }

    /// `None` for a token that the worker made before it heard that the choice had ended.
    fn accept(&mut self, index: usize, token: Token) -> Option<Delta> {
        let choice = self.choices.get_mut(index)?.as_mut()?;
        let was_thinking = choice.is_thinking();
        let (fragments, finish) = choice.take(&token, &self.loaded.model.tokenizer, &self.stops);
        self.generated_tokens += 1;
        self.reasoning_tokens += usize::from(was_thinking || choice.is_thinking());
        if let Some(finish) = &finish {
            self.end(index, finish);
        }
        Some(Delta {
            choice: index,
            fragments,
            token,
            finish,
            scores: std::mem::take(&mut self.scores[index]),
        })
    }

    fn end(&mut self, index: usize, finish: &Finish) {
        let (Some(choice), prompt) = (self.choices[index].take(), self.prompt_of(index)) else { return };
        self.ticket.end_choice(index as u32);
        if self.is_finished() {
            self.ticket.outcome = Outcome::Completed;
        }
        let is_cut = *finish == Finish::Length;
        let by_pool = self.loaded.longest_sequence() < self.loaded.model.context;
        let limit = if by_pool { "the KV pool (-kv-mem)" } else { "the context" };
        let room = self.shortened_to[prompt].filter(|_| is_cut);
        let fix = if is_cut { "; allow it more tokens" } else { "" };
        let warnings = [
            room.map(|room| format!("{limit} had room for {room} tokens, fewer than `max_tokens`")),
            choice.is_thinking().then(|| {
                format!("the reply ended while the model was still thinking, so it has no answer{fix}")
            }),
            choice.has_broken_call().then(|| format!("the reply has a tool call that is not whole{fix}")),
        ];
        for warning in warnings.into_iter().flatten() {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    pub fn timings(&self) -> Timings {
        let Marks { loaded, tokenized, started, first_token, last_token } = self.marks;
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        let paging = Duration::from_secs_f64((last_token.paging_seconds - started.paging_seconds).max(0.0));
        // Each mark is rounded before subtracting, so that the stages add up.
        let [loaded, tokenized, started, first, last] =
            [loaded, tokenized, started.at, first_token.unwrap_or(last_token.at), last_token.at]
                .map(|mark| Duration::from_micros((mark - self.arrival.at).as_micros() as u64));
        let later_tokens = self.generated_tokens.saturating_sub(self.choices.len()) as f64;
        let (at_first, device_blocks) = (self.marks.started.device_blocks, last_token.device_blocks as usize);
        let moved = self.has_moved.then(|| {
            format!("blocks moved during this request: {at_first} were on a GPU at its start, and {device_blocks} at its end")
        });
        Timings {
            request_id: self.arrival.id.clone(),
            received_at: format!("{:.6}", self.arrival.time),
            load_ms: ms(loaded),
            tokenize_ms: ms(tokenized - loaded),
            queued_ms: ms(started - tokenized),
            prefill_ms: ms(first - started),
            decode_ms: ms(last - first),
            ttft_ms: ms(first),
            total_ms: ms(last),
            queue_depth_on_entry: self.ticket.held_on_entry,
            waiting_on_entry: self.ticket.waiting_on_entry,
            restored_tokens: self.restored_tokens,
            decode_tokens_per_second: if last > first {
                later_tokens / (last - first).as_secs_f64()
            } else {
                0.0
            },
            device_blocks,
            host_blocks: self.loaded.model.spec.layers - device_blocks,
            bytes_per_token: self.loaded.model.bytes_per_token,
            client_stall_ms: ms(self.ticket.stalled),
            preemptions: self.preemptions,
            warnings: self.warnings.iter().cloned().chain(moved).collect(),
            paging_ms: ms(paging),
            revision: self.loaded.model.revision.clone(),
            template_hash: self.loaded.model.template_hash.clone(),
            // A request ends with its worker.
            worker_restarts: 0,
        }
    }
}
