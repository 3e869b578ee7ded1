//! What the gateway knows of a loaded model, and how it turns a prompt into that model's tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use jitllm_container::{ModelFile, ModelSpec};
use jitllm_proto::worker::{Blocks, Ready, Sampling};
use jitllm_text::{Chat, ChatTemplate, Encode, Tokenizer};

use super::Source;
use crate::api::LoadedModel;
use crate::error::blocking;
use crate::{ApiError, Prompt, SamplingOptions};

/// All that comes from the file and its text settings. A request keeps the one that it began with.
pub struct Description {
    pub id: String,
    pub spec: ModelSpec,
    pub digest: String,
    pub context: usize,
    pub weight_bytes: u64,
    pub bytes_per_token: u64,
    pub tokenizer: Tokenizer,
    pub end_tokens: Vec<u32>,
    pub revision: Option<String>,
    pub template_hash: Option<String>,
    longest_token_bytes: usize,
    /// A template that does not compile still leaves the model its completions.
    template: Option<Result<ChatTemplate, String>>,
    sampling_defaults: BTreeMap<String, f64>,
    configured_sampling: SamplingOptions,
}

impl Description {
    pub async fn read(source: &Source) -> Result<Arc<Self>, ApiError> {
        let source = source.clone();
        blocking(move || Self::read_now(&source).map(Arc::new)).await
    }

    fn read_now(Source { id, path, settings, .. }: &Source) -> Result<Self, ApiError> {
        let (file, broken) = (ModelFile::open(path)?, |message: String| ApiError::engine(message));
        jitllm_worker::check_settings(file.spec(), &settings.load_command(file.spec()))
            .map_err(|error| broken(error.to_string()))?;
        let (text, given) = (file.read_text()?, &settings.text);
        let tokenizer =
            Tokenizer::new(&text).map_err(|error| broken(format!("{}: {error}", path.display())))?;
        let source = given.chat_template.as_ref().or(text.chat_template.as_ref());
        let template =
            source.map(|source| ChatTemplate::new(source, &text, &tokenizer).map_err(|e| e.to_string()));
        match &template {
            Some(Err(why)) if given.chat_template.is_some() => {
                return Err(broken(format!("-chat-template: {why}")));
            }
            Some(Ok(template)) if given.chat_template.is_some() => {
                template.try_out().map_err(|why| broken(format!("-chat-template: {why}")))?;
            }
            Some(Err(why)) => tracing::warn!("{id} cannot chat: {why}"),
            _ => {}
        }
        let (spec, context) = (file.spec().clone(), settings.worker.context(file.spec().context));
        if settings.worker.max_seq.is_some_and(|asked| asked as usize > context) {
            tracing::warn!(
                "{id} was trained for {context} positions, so that is its limit in spite of -max-seq"
            );
        }
        Ok(Self {
            id: id.clone(),
            revision: given.revision.clone(),
            template_hash: source
                .map(|source| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(source.as_bytes()))),
            configured_sampling: given.sampling,
            spec,
            digest: file.digest().to_string(),
            context,
            weight_bytes: file.weight_bytes(),
            bytes_per_token: file.bytes_per_token(),
            longest_token_bytes: (0..tokenizer.vocab_size() as u32)
                .map(|id| tokenizer.token_bytes(id).len())
                .fold(1, usize::max),
            tokenizer,
            end_tokens: text.end_tokens,
            template,
            sampling_defaults: text.sampling_defaults,
        })
    }

    pub fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, ApiError> {
        let field = prompt.field();
        let refused = |error| ApiError::invalid(field, format!("cannot be turned into tokens: {error}"));
        let tokens = match prompt {
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) => {
                self.refuse_hopeless(&text, field)?;
                self.tokenizer
                    .encode(&text, Encode { add_bos: true, parse_control: true })
                    .map_err(refused)?
            }
            Prompt::Chat { messages, variables, add_generation_prompt } => {
                let now = jiff::ZonedDateTime::now();
                let chat = Chat { messages, tools: Vec::new(), add_generation_prompt, variables, now };
                let rendered = self.template()?.render(&chat).map_err(refused)?;
                self.refuse_hopeless(&rendered.text, field)?;
                self.tokenizer.encode_chat(&rendered).map_err(refused)?.tokens
            }
        };
        let vocabulary = self.spec.vocab_size;
        if let Some(token) = tokens.iter().find(|token| **token as usize >= vocabulary) {
            return Err(ApiError::invalid(
                field,
                format!("holds token {token}; this model's ids are below {vocabulary}"),
            ));
        }
        if tokens.is_empty() {
            return Err(ApiError::invalid(
                field,
                "is empty; send at least one token for the model to continue",
            ));
        }
        Ok(tokens)
    }

    /// Counting the tokens of megabytes of text takes seconds and much memory, so skip it where no count could fit.
    fn refuse_hopeless(&self, text: &str, field: &str) -> Result<(), ApiError> {
        let least = text.len() / self.longest_token_bytes;
        if text.len() > 1 << 20 && least >= self.context {
            return Err(too_long(field, &format!("at least {least}"), &self.context_limit()));
        }
        Ok(())
    }

    fn context_limit(&self) -> String {
        let fix = if self.context < self.spec.context { ", or raise -max-seq" } else { "" };
        format!(
            "the maximum context length of {} is {} tokens, reply included; shorten it{fix}",
            self.id, self.context
        )
    }

    fn template(&self) -> Result<&ChatTemplate, ApiError> {
        let why = match &self.template {
            Some(Ok(template)) => return Ok(template),
            Some(Err(why)) => format!("has a chat template that does not compile ({why})"),
            None => "has no chat template, so it is probably a base model".into(),
        };
        let message = format!(
            "model {} {why}; send a `prompt` to /v1/completions, or serve it with -chat-template FILE",
            self.id
        );
        Err(ApiError::new(StatusCode::BAD_REQUEST, "no_chat_template", message).about("messages"))
    }

    /// The gateway draws the seed, so that it holds all that is needed to run the request again.
    pub fn sampling(&self, options: SamplingOptions, logprobs: Option<u32>) -> Sampling {
        let (set, default) =
            (self.configured_sampling, |name: &str| self.sampling_defaults.get(name).copied());
        let number =
            |asked: Option<f32>, name, neutral| asked.or(default(name).map(|n| n as f32)).unwrap_or(neutral);
        Sampling {
            temperature: number(options.temperature.or(set.temperature), "temperature", 1.0),
            top_k: options.top_k.or(set.top_k).or(default("top_k").map(|k| k as u32)).unwrap_or(0),
            top_p: number(options.top_p.or(set.top_p), "top_p", 1.0),
            min_p: number(options.min_p.or(set.min_p), "min_p", 0.0).min(1.0),
            seed: options.seed.unwrap_or_else(|| fastrand::u64(..)),
            choice: 0,
            logprobs,
        }
    }
}

fn too_long(field: &str, tokens: &str, limit: &str) -> ApiError {
    let message = format!("the input in `{field}` has {tokens} tokens, and {limit}");
    ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message).about(field)
}

/// A model whose worker is ready.
#[derive(Clone)]
pub struct Loaded {
    pub model: Arc<Description>,
    pub ready: Ready,
    pub worker_pid: u32,
}

impl Loaded {
    pub fn longest_sequence(&self) -> usize {
        self.model.context.min(self.ready.kv_tokens as usize)
    }

    /// How many tokens may follow a prompt.
    pub fn room_after(&self, prompt_tokens: usize, field: &str) -> Result<usize, ApiError> {
        let (id, most) = (&self.model.id, self.longest_sequence());
        let limit = if prompt_tokens < most {
            return Ok(most - prompt_tokens);
        } else if prompt_tokens >= self.model.context {
            self.model.context_limit()
        } else {
            format!(
                "the KV pool of {id} holds {most} tokens, reply included; shorten it, or raise -kv-mem and -host-mem"
            )
        };
        Err(too_long(field, &prompt_tokens.to_string(), &limit))
    }

    pub fn summary(&self, Source { path, settings, .. }: &Source, blocks: &Blocks) -> LoadedModel {
        let Self { model, ready, .. } = self;
        LoadedModel {
            id: model.id.clone(),
            file: path.display().to_string(),
            architecture: model.spec.architecture.clone(),
            context: self.longest_sequence(),
            chat: model.template().is_ok(),
            blocks: blocks.into(),
            cpu_tier: ready.cpu_tier.clone(),
            threads: settings.worker.threads,
            pinned: settings.pin,
            revision: model.revision.clone(),
            template_hash: model.template_hash.clone(),
            weight_bytes: model.weight_bytes,
            kv_budget_bytes: ready.kv_bytes,
        }
    }
}
