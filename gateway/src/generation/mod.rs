//! A [`Generation`] follows one request from admission to its last token, and times each stage.

pub mod choice;
mod footprint;
mod lines;
mod pairs;
mod prepare;
mod prompts;
mod reasoning;
mod spending;
mod timing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use choice::{Detokenizer, Finish};
use footprint::{Footprint, infill_bytes};
use jitllm_journal::{Outcome, PrefixCache};
use jitllm_proto::worker::Token;
use jitllm_text::{Fragment, PartMap, TilePlace};
use prepare::{Prepared, prepare};
use spending::Spending;

use crate::error::{ApiError, ErrorCode};
use crate::images::open::open_images;
use crate::images::tiles::add_tiles;
use crate::memory::charge::Charge;
use crate::memory::ledger::Purpose;
use crate::model::commands::RequestHandle;
use crate::model::events::{Demand, Event, PromptStart, StepInfo};
use crate::model::ready::ReadyModel;
use crate::model::recent_prompts::PromptOverlap;
use crate::registry::Registry;
use crate::request::{Arrival, Request};
use crate::task::blocking;

/// A reply's memory is taken in such steps, and not for each token.
const MEMORY_STEP_BYTES: usize = 64 << 10;
/// The queue keeps each token's id, in a list that grows by doubling.
const GENERATED_TOKEN_BYTES: usize = 8;
/// An inline image is counted with the body, as three copies of its base64, until it is decoded.
const INLINE_FILE_COPIES: usize = 4;

/// One token of one choice.
pub struct Delta {
    /// Choices are numbered through all prompts.
    pub choice: usize,
    /// Empty while text is held back for the rest of a character, a stop string or a
    /// marker.
    pub fragments: Vec<Fragment>,
    pub token: Token,
    /// A choice's last token has this.
    pub finish: Option<Finish>,
    /// A choice's first token has these if they were asked for. They score each prompt token but
    /// the first.
    pub scores: Vec<Token>,
}

/// These say when each stage ended.
#[derive(Clone, Copy)]
struct StageTimes {
    loaded: Instant,
    tokenized: Instant,
    started: StepInfo,
    first_token: Option<StepInfo>,
    last_token: StepInfo,
}

pub struct Generation {
    pub(crate) arrival: Arrival,
    pub(crate) loaded: Arc<ReadyModel>,
    pub(crate) prompts: Vec<Vec<u32>>,
    pub(crate) restored_tokens: usize,
    pub(crate) generated_tokens: usize,
    pub(crate) reasoning_tokens: usize,
    /// The reply adds what it keeps. No further token is read until `memory` covers it.
    pub(crate) needed_bytes: usize,
    memory: Charge,
    spending: Spending,
    tiles: Vec<TilePlace>,
    handle: RequestHandle,
    /// A choice has its detokenizer until it ends.
    choices: Vec<Option<Detokenizer>>,
    scores: Vec<Vec<Token>>,
    /// The worker picks a token even so, which is not shown.
    only_fills_cache: bool,
    reasoning_budget: Option<usize>,
    pending: std::vec::IntoIter<(u32, Token)>,
    times: StageTimes,
    preemptions: u32,
    drafted_tokens: usize,
    accepted_tokens: usize,
    has_moved: bool,
    longest_gap: Duration,
    reuses_prefixes: bool,
    overlap: PromptOverlap,
    parts: Option<PartMap>,
    prefix_cache: Option<PrefixCache>,
    shortened_to: Vec<Option<usize>>,
    warnings: Vec<String>,
}

async fn wait_until_loaded(handle: &mut RequestHandle) -> Result<Arc<ReadyModel>, ApiError> {
    loop {
        match handle.next().await {
            Event::Loaded(loaded) => return Ok(loaded),
            Event::Failed(error) => return Err(error),
            _ => {}
        }
    }
}

/// Images are decoded last, so that a prompt that does not fit costs only their headers.
async fn prepare_with_images(
    registry: &Registry,
    loaded: &Arc<ReadyModel>,
    arrival: &Arrival,
    mut request: Request,
    spending: &mut Spending,
) -> Result<Prepared, ApiError> {
    let model = &loaded.model;
    let account = &arrival.account;
    model.check_purpose(&request)?;
    if let Some(prompt) = request.prompts.first_mut() {
        let vision = model.spec.vision.as_ref();
        let fetcher = registry.fetcher(account);
        open_images(prompt, vision, fetcher, &mut request.warnings).await?;
    }
    let bytes = model.tokenizing_bytes(&request.prompts, request.query.as_ref());
    let scratch = Charge::for_scratch(account, bytes).await?;
    let (memory, body_memory) = (account.memory().clone(), arrival.body_memory.clone());
    let (ready, id, owner) = (loaded.clone(), arrival.id.clone(), arrival.owner());
    // Tokenizing a long prompt would pause the streams that share this thread.
    let (mut prepared, mut scratch) = blocking(move || {
        // A client that leaves does not stop this thread.
        let _body_memory = body_memory;
        Ok((prepare(&ready, &id, owner, &memory, request)?, scratch))
    })
    .await?;
    let tokens: usize = prepared
        .job
        .prompts
        .iter()
        .map(|one| one.tokens.len())
        .sum();
    scratch.shrink_to(tokens * size_of::<u32>());
    spending.take_prompts(tokens)?;
    let images = std::mem::take(&mut prepared.images);
    let inline = images.iter().filter(|image| image.memory.is_none());
    let inline_bytes: usize = inline.map(|image| image.file.bytes().len()).sum();
    add_tiles(
        &mut prepared.job,
        images,
        &prepared.tiles,
        model,
        &registry.tiles,
        account,
    )
    .await?;
    if let Some(body_memory) = &arrival.body_memory {
        body_memory.shrink_by(INLINE_FILE_COPIES * inline_bytes);
    }
    Ok(prepared)
}

async fn wait_until_started(handle: &mut RequestHandle) -> Result<PromptStart, ApiError> {
    loop {
        match handle.next().await {
            Event::Started(start) => return Ok(start),
            Event::Failed(error) => return Err(error),
            _ => {}
        }
    }
}

impl Generation {
    /// Returns once the worker has started on the request, so that every refusal comes before any
    /// reply.
    pub async fn start(
        registry: &Registry,
        arrival: Arrival,
        mut request: Request,
    ) -> Result<Self, ApiError> {
        if let Some(key) = &arrival.key {
            request.limit_priority(key.min_priority);
        }
        let mut spending = Spending::begin(arrival.allowance.clone())?;
        let mut memory = Charge::new(&arrival.account, Purpose::Work);
        memory.record_at_least(infill_bytes(&request));
        let mut handle = registry
            .admit(&request.model, &arrival, Demand::of(&request))
            .await?;
        if let Some(limit) = request.keep_alive {
            handle.keep_alive(limit);
        }
        arrival.trace.note(|record, _| {
            record.timings.queue_depth_on_entry = handle.in_flight_on_entry;
            record.timings.waiting_on_entry = handle.waiting_on_entry;
        });

        let loaded = wait_until_loaded(&mut handle).await?;
        let loaded_at = Instant::now();
        arrival.trace.note(|record, now| {
            record.timings.load_ms = now - record.timings.upload_ms;
            record.timings.revision = loaded.model.revision.clone();
        });

        let only_fills_cache = request.max_tokens == Some(0);
        let reuses_prefixes = loaded.reuses_prefixes && !request.score_prompt;
        let footprint = Footprint::of(&request);
        let preparing = async {
            let prepared =
                prepare_with_images(registry, &loaded, &arrival, request, &mut spending).await?;
            let needed_bytes = footprint.bytes(&prepared.job, &loaded);
            memory.grow_to(needed_bytes).await?;
            memory.shrink_to(needed_bytes);
            Ok::<_, ApiError>((prepared, needed_bytes))
        };
        let (prepared, needed_bytes) = preparing.await.inspect_err(|error| {
            handle.outcome = match error.code() {
                ErrorCode::EngineFailure => Outcome::Failed,
                _ => Outcome::Refused,
            };
        })?;
        let tokenized = Instant::now();
        let job = prepared.job;
        let choice_count = job.prompts.len() * job.choices as usize;
        let prompts: Vec<_> = job.prompts.iter().map(|one| one.tokens.clone()).collect();
        arrival.trace.note(|record, now| {
            record.timings.tokenize_ms = now - record.timings.upload_ms - record.timings.load_ms;
            record.prompt_tokens = prompts.iter().map(Vec::len).sum();
        });

        handle.submit(job);
        let start = wait_until_started(&mut handle).await?;
        let mut generation = Self {
            choices: vec![Some(prepared.detokenizer); choice_count],
            scores: vec![Vec::new(); choice_count],
            times: StageTimes {
                loaded: loaded_at,
                tokenized,
                started: start.step,
                first_token: None,
                last_token: start.step,
            },
            pending: Vec::new().into_iter(),
            generated_tokens: 0,
            reasoning_tokens: 0,
            preemptions: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            has_moved: false,
            shortened_to: prepared.shortened_to,
            only_fills_cache,
            reasoning_budget: prepared.reasoning_budget,
            warnings: prepared.warnings,
            arrival,
            loaded,
            prompts,
            restored_tokens: 0,
            longest_gap: Duration::ZERO,
            prefix_cache: None,
            reuses_prefixes,
            overlap: prepared.overlap,
            parts: prepared.parts,
            tiles: prepared.tiles,
            needed_bytes,
            memory,
            spending,
            handle,
        };
        generation.count_start(start);
        Ok(generation)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    /// Placeholders would mean nothing to the model in a later prompt that lacks their images.
    pub(crate) fn prompt_without_tiles(&self) -> Vec<u32> {
        let mut tokens = self.prompts[0].clone();
        for tile in self.tiles.iter().rev() {
            tokens.drain(tile.tokens.clone());
        }
        tokens
    }

    /// Returns the index of a choice's prompt.
    pub(crate) fn prompt_of(&self, choice: usize) -> usize {
        choice * self.prompts.len() / self.choices.len()
    }

    /// Whether the context leaves some prompt less room than `max_tokens`.
    pub(crate) fn is_limited_by_context(&self) -> bool {
        self.shortened_to.iter().any(Option::is_some)
    }

    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(Option::is_none)
    }

    /// Returns `None` once every choice has ended. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Delta>, ApiError> {
        let bytes = self.needed_bytes.next_multiple_of(MEMORY_STEP_BYTES);
        self.memory.grow_to(bytes).await?;
        while !self.is_finished() {
            if let Some((choice, token)) = self.pending.next() {
                match self.accept(choice as usize, token) {
                    Some(delta) => return Ok(Some(delta)),
                    None => continue,
                }
            }
            match self.handle.next().await {
                Event::Tokens { step, tokens } => {
                    self.count_step(step, &tokens);
                    self.pending = tokens.into_iter();
                }
                Event::Preempted => self.preemptions += 1,
                Event::Failed(error) => return Err(error),
                Event::Started(start) => self.count_start(start),
                Event::Scored { choice, tokens } => self.scores[choice as usize] = tokens,
                Event::Loaded(_)
                | Event::Routed(_)
                | Event::HandedOver(..)
                | Event::Encoded(_)
                | Event::Paused { .. }
                | Event::Interrupted => {}
            }
        }
        Ok(None)
    }

    /// Returns `None` for a token that the worker made before it heard that the choice had ended.
    fn accept(&mut self, index: usize, token: Token) -> Option<Delta> {
        let choice = self.choices.get_mut(index)?.as_mut()?;
        let mut fragments = Vec::new();
        let mut finish = Some(Finish::Length);
        if !self.only_fills_cache {
            self.reasoning_tokens -= choice.reasoning_tokens;
            (fragments, finish) = choice.push(&token, &self.loaded.model.tokenizer);
            self.reasoning_tokens += choice.reasoning_tokens;
            let generated = usize::from(token.embedding.is_empty());
            self.generated_tokens += generated;
            self.spending.note_generated(generated);
            self.needed_bytes += GENERATED_TOKEN_BYTES;
        }
        self.drafted_tokens += token.drafted as usize;
        self.accepted_tokens += usize::from(token.was_drafted);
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
        let Some(choice) = self.choices[index].take() else {
            return;
        };
        let prompt = self.prompt_of(index);
        self.handle.end_choice(index as u32);
        if self.is_finished() {
            self.handle.outcome = Outcome::Completed;
        }
        if self.only_fills_cache {
            return;
        }
        let is_cut = *finish == Finish::Length;
        let by_pool = self.loaded.longest_sequence() < self.loaded.model.context;
        let limit = if by_pool {
            "the KV pool (-kv-mem)"
        } else {
            "the context"
        };
        let fix = if is_cut { "; allow it more tokens" } else { "" };
        if is_cut && let Some(room) = self.shortened_to[prompt] {
            self.warn(format!(
                "{limit} had room for {room} tokens, fewer than `max_tokens`"
            ));
        }
        if choice.is_thinking() {
            self.warn(format!(
                "the reply ended while the model was still thinking, so it has no answer{fix}"
            ));
        }
        if let Some(budget @ 1..) = self.reasoning_budget
            && choice.reasoning_tokens > budget
        {
            self.warn(format!(
                "the reasoning was closed at its budget of {budget} tokens"
            ));
        }
        if choice.has_broken_call() {
            self.warn(format!("the reply has a tool call that is not whole{fix}"));
        }
    }

    /// Several choices may end in the same way, and the client is told once.
    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}
