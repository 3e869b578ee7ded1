//! One request from admission to its last token: tokens become text, and the stages are timed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_proto::worker::{Finish, Token};
use jitllm_text::TextStream;

use crate::api::Timings;
use crate::model::{Event, Job, Loaded, Moment, Outcome, Ticket};
use crate::{ApiError, Arrival, Prompt, Registry, Request};

/// One token of one choice.
pub struct Delta {
    pub choice: usize,
    /// Empty while bytes are held back for the rest of a character or of a possible stop string.
    pub text: String,
    pub token: Token,
    /// `stop` or `length`, on a choice's last token.
    pub finish: Option<&'static str>,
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
    pub(crate) prompt: Vec<u32>,
    pub(crate) restored_tokens: usize,
    pub(crate) generated_tokens: usize,
    ticket: Ticket,
    /// The text of each choice, until it ends.
    choices: Vec<Option<TextStream>>,
    pending: std::vec::IntoIter<(u32, Token)>,
    marks: Marks,
    preemptions: u32,
    has_moved: bool,
    /// The room left in the context, where that is less than was asked for.
    shortened_to: Option<usize>,
    warnings: Vec<String>,
}

impl Generation {
    /// Returns once the worker has started on the request, so that every refusal comes before any reply.
    pub async fn start(registry: &Registry, arrival: Arrival, request: Request) -> Result<Self, ApiError> {
        let mut ticket = registry.admit(&request.model, &arrival, request.priority).await?;
        let loaded = loop {
            match ticket.next().await {
                Event::Loaded(loaded) => break loaded,
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        };
        let loaded_at = Instant::now();

        let (field, is_chat) = (request.prompt.field(), matches!(request.prompt, Prompt::Chat { .. }));
        let model = loaded.clone();
        let tokenize = tokio::task::spawn_blocking(move || {
            let prompt = model.model.tokenize(request.prompt)?;
            Ok::<_, ApiError>((model.room_after(prompt.len(), field)?, prompt))
        });
        let (room, prompt) = match tokenize.await {
            Ok(result) => result.inspect_err(|_| ticket.outcome = Outcome::Refused)?,
            Err(error) => {
                ticket.outcome = Outcome::Failed;
                return Err(ApiError::engine(format!("the tokenizer failed: {error}")));
            }
        };
        let asked = request.max_tokens.map_or(room, |asked| asked as usize);
        let tokenized = Instant::now();
        ticket.submit(Job {
            prompt: prompt.clone(),
            sampling: loaded.model.sampling(request.sampling, request.logprobs),
            choices: request.choices,
            max_tokens: asked.min(room) as u32,
            ignore_eos: request.ignore_eos,
        });
        let (started, restored_tokens) = loop {
            match ticket.next().await {
                Event::Started { moment, restored_tokens } => break (moment, restored_tokens),
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        };

        let strip_space = is_chat && loaded.model.tokenizer.adds_space_prefix();
        Ok(Self {
            choices: (0..request.choices)
                .map(|_| Some(TextStream::new(&request.stop, strip_space)))
                .collect(),
            marks: Marks { loaded: loaded_at, tokenized, started, first_token: None, last_token: started },
            shortened_to: (asked > room).then_some(room),
            pending: Vec::new().into_iter(),
            warnings: Vec::new(),
            generated_tokens: 0,
            preemptions: 0,
            has_moved: false,
            arrival,
            loaded,
            prompt,
            restored_tokens,
            ticket,
        })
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
                Event::Loaded(_) | Event::Started { .. } | Event::Paused { .. } => {}
            }
        }
        Ok(None)
    }

    /// `None` for a token that the worker made before it heard of a stop string.
    fn accept(&mut self, choice: usize, token: Token) -> Option<Delta> {
        let stream = self.choices.get_mut(choice)?.as_mut()?;
        let ends = token.finish.map(|_| token.finish());
        let (mut text, mut finish) = (String::new(), None);
        if ends != Some(Finish::EndToken) {
            let piece = stream.push(&self.loaded.model.tokenizer, token.id);
            (text, finish) = (piece.text, piece.stopped.then_some("stop"));
        }
        if finish.is_some() {
            self.ticket.end_choice(choice as u32);
        } else if let Some(ends) = ends {
            text += &stream.finish();
            finish = Some(if ends == Finish::Length { "length" } else { "stop" });
            if let Some(room) = self.shortened_to.take_if(|_| ends == Finish::Length) {
                let by_pool = self.loaded.longest_sequence() < self.loaded.model.context;
                let limit = if by_pool { "the KV pool (-kv-mem)" } else { "the context" };
                self.warnings.push(format!("{limit} had room for {room} tokens, fewer than `max_tokens`"));
            }
        }
        self.generated_tokens += 1;
        if finish.is_some() {
            self.choices[choice] = None;
            if self.is_finished() {
                self.ticket.outcome = Outcome::Completed;
            }
        }
        Some(Delta { choice, text, token, finish })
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
