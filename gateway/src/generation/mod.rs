//! One request from admission to its last token, with the time of each stage.

mod choice;
mod prepare;
mod timing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use choice::Choice;
pub use choice::Finish;
use jitllm_journal::{PrefixCache, Record};
use jitllm_proto::worker::Token;
use jitllm_text::{Fragment, PartMap};
use prepare::{Prepared, prepare};

use crate::model::{Event, Kinship, Loaded, Moment, Outcome, Ticket};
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
    first_token: Option<Moment>,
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
    longest_gap: Duration,
    blocked: [f64; 2],
    reuses_prefixes: bool,
    kinship: Kinship,
    parts: Option<PartMap>,
    prefix_cache: Option<PrefixCache>,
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
        arrival
            .key
            .iter()
            .for_each(|key| key.limit_priority(&mut request));
        let mut ticket = registry
            .admit(&request.model, &arrival, request.priority)
            .await?;
        arrival.trace.note(|Record { timings, .. }, _| {
            (timings.queue_depth_on_entry, timings.waiting_on_entry) =
                (ticket.held_on_entry, ticket.waiting_on_entry)
        });
        let loaded = loop {
            match ticket.next().await {
                Event::Loaded(loaded) => break loaded,
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        };
        let loaded_at = Instant::now();
        let model = loaded.clone();
        let id = arrival.id.clone();
        let owner = arrival.owner();
        let reuses_prefixes = loaded.reuses_prefixes && !request.score_prompt;
        arrival.trace.note(|record, now| {
            (record.timings.load_ms, record.timings.revision) = (now, loaded.model.revision.clone())
        });
        let preparing = tokio::task::spawn_blocking(move || {
            Ok((
                prepare(&model, &id, owner, &mut request)?,
                request.stop,
                request.warnings,
            ))
        });
        let (
            Prepared {
                job,
                choice,
                shortened_to,
                kinship,
                parts,
            },
            stops,
            warnings,
        ) = match preparing.await {
            Ok(result) => result.inspect_err(|_: &ApiError| ticket.outcome = Outcome::Refused)?,
            Err(error) => {
                ticket.outcome = Outcome::Failed;
                return Err(ApiError::engine(format!("the tokenizer failed: {error}")));
            }
        };
        let tokenized = Instant::now();
        let count = job.prompts.len() * job.choices as usize;
        let prompts: Vec<_> = job
            .prompts
            .iter()
            .map(|(tokens, _)| tokens.clone())
            .collect();
        arrival.trace.note(|record, now| {
            record.timings.tokenize_ms = now - record.timings.load_ms;
            record.prompt_tokens = prompts.iter().map(Vec::len).sum();
        });
        ticket.submit(job);
        let (started, prompt, restored_tokens, blocked) = loop {
            match ticket.next().await {
                Event::Started {
                    moment,
                    prompt,
                    restored_tokens,
                    blocked,
                } => {
                    break (moment, prompt, restored_tokens, blocked);
                }
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        };
        let mut generation = Self {
            choices: vec![Some(choice); count],
            scores: vec![Vec::new(); count],
            marks: Marks {
                loaded: loaded_at,
                tokenized,
                started,
                first_token: None,
                last_token: started,
            },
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
            restored_tokens: 0,
            longest_gap: Duration::ZERO,
            prefix_cache: None,
            blocked,
            reuses_prefixes,
            kinship,
            parts,
            ticket,
        };
        generation.count_start(prompt, restored_tokens);
        Ok(generation)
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

    /// `None` once every choice has ended. Safe to cancel.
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
                    self.count_step(moment);
                    self.pending = tokens.into_iter();
                }
                Event::Preempted => self.preemptions += 1,
                Event::Failed(error) => return Err(error),
                Event::Started {
                    prompt,
                    restored_tokens,
                    ..
                } => self.count_start(prompt, restored_tokens),
                Event::Scored { choice, tokens } => self.scores[choice as usize] = tokens,
                Event::Loaded(_) | Event::Paused { .. } | Event::Interrupted => {}
            }
        }
        Ok(None)
    }

    /// `None` for a token that the worker made before it heard that the choice had ended.
    fn accept(&mut self, index: usize, token: Token) -> Option<Delta> {
        let choice = self.choices.get_mut(index)?.as_mut()?;
        let was_thinking = choice.is_thinking();
        let (fragments, finish) = choice.take(&token, &self.loaded.model.tokenizer, &self.stops);
        self.generated_tokens += usize::from(token.embedding.is_empty());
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
        let (Some(choice), prompt) = (self.choices[index].take(), self.prompt_of(index)) else {
            return;
        };
        self.ticket.end_choice(index as u32);
        if self.is_finished() {
            self.ticket.outcome = Outcome::Completed;
        }
        let is_cut = *finish == Finish::Length;
        let by_pool = self.loaded.longest_sequence() < self.loaded.model.context;
        let limit = if by_pool {
            "the KV pool (-kv-mem)"
        } else {
            "the context"
        };
        let room = self.shortened_to[prompt].filter(|_| is_cut);
        let fix = if is_cut { "; allow it more tokens" } else { "" };
        let warnings = [
            room.map(|room| format!("{limit} had room for {room} tokens, fewer than `max_tokens`")),
            choice.is_thinking().then(|| {
                format!(
                    "the reply ended while the model was still thinking, so it has no answer{fix}"
                )
            }),
            choice
                .has_broken_call()
                .then(|| format!("the reply has a tool call that is not whole{fix}")),
        ];
        for warning in warnings.into_iter().flatten() {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}
