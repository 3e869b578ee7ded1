//! What the gateway knows of a model, and how it turns a prompt into that model's tokens.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use axum::http::StatusCode;
use jitllm_container::{ModelFile, ModelSpec};
use jitllm_proto::worker::{Sampling, Vocabulary};
use jitllm_text::{
    CallFormat, ChatTemplate, EncodeOptions, PartMap, Thinking, Tokenizer, is_marker,
};

use super::Source;
use crate::error::blocking;
use crate::{ApiError, Ending, Prompt, SamplingOptions};

/// All that comes from the file and its text settings. A request keeps the one that it began with.
pub struct Description {
    pub id: String,
    pub spec: ModelSpec,
    pub digest: String,
    /// Its file's device and inode.
    inode: Option<(u64, u64)>,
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
    /// The one that some models have for chats with tools.
    tool_template: Option<ChatTemplate>,
    sampling_defaults: BTreeMap<String, f64>,
    configured_sampling: SamplingOptions,
}

pub struct Tokenized {
    pub tokens: Vec<u32>,
    /// For a chat.
    pub parts: Option<PartMap>,
    /// For a chat: how its reply begins, and how that spells calls if it may have any.
    pub reply: Option<(Thinking, Option<CallFormat>)>,
}

fn inode(metadata: std::io::Result<Metadata>) -> Option<(u64, u64)> {
    metadata.ok().map(|file| (file.dev(), file.ino()))
}

impl Description {
    pub async fn read(source: &Source) -> Result<Arc<Self>, ApiError> {
        let source = source.clone();
        blocking(move || {
            let description = Self::read_now(&source);
            // Each earlier tokenizer was built on another thread, whose heap would stay that large.
            jitllm_sys::process::release_free_memory();
            description.map(Arc::new)
        })
        .await
    }

    fn read_now(
        Source {
            id, path, settings, ..
        }: &Source,
    ) -> Result<Self, ApiError> {
        let file = ModelFile::open(path)?;
        let broken = |message: String| ApiError::engine(message);
        jitllm_worker::check_settings(file.spec(), &settings.load_command(file.spec()))
            .map_err(|error| broken(error.to_string()))?;
        let text = file.read_text()?;
        let given = &settings.text;
        let tokenizer = Tokenizer::new(&text)
            .map_err(|error| broken(format!("{}: {error}", path.display())))?;
        let source = given.chat_template.as_ref().or(text.chat_template.as_ref());
        let template = source
            .map(|source| ChatTemplate::new(source, &text, &tokenizer).map_err(|e| e.to_string()));
        match &template {
            Some(Err(why)) if given.chat_template.is_some() => {
                return Err(broken(format!("-chat-template: {why}")));
            }
            Some(Ok(template)) if given.chat_template.is_some() => {
                template
                    .check_renders()
                    .map_err(|why| broken(format!("-chat-template: {why}")))?;
            }
            Some(Err(why)) => tracing::warn!("{id} cannot chat: {why}"),
            _ => {}
        }
        if let Some(drift) = template
            .iter()
            .flatten()
            .find_map(|template| jitllm_text::gate::drift(template, &tokenizer))
        {
            tracing::warn!("{id}: {drift}; see `jitllm template check`");
        }
        let for_tools = text
            .named_templates
            .get("tool_use")
            .filter(|_| given.chat_template.is_none());
        let tool_template =
            for_tools.and_then(|source| ChatTemplate::new(source, &text, &tokenizer).ok());
        let spec = file.spec().clone();
        let context = settings.worker.context(file.spec().context);
        if settings
            .worker
            .max_seq
            .is_some_and(|asked| asked as usize > context)
        {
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
            inode: inode(file.file().metadata()),
            context,
            weight_bytes: file.weight_bytes(),
            bytes_per_token: file.bytes_per_token(),
            longest_token_bytes: (0..tokenizer.vocab_size() as u32)
                .map(|id| tokenizer.token_bytes(id).len())
                .fold(1, usize::max),
            tokenizer,
            end_tokens: text.end_tokens,
            template,
            tool_template,
            sampling_defaults: text.sampling_defaults,
        })
    }

    pub(super) fn is_replaced_at(&self, path: &Path) -> bool {
        inode(path.metadata()).is_some_and(|now| Some(now) != self.inode)
    }

    pub fn embeds(&self) -> bool {
        self.spec.traits.pooling.is_some()
    }

    pub fn field_of(&self, prompt: &Prompt) -> &'static str {
        if self.embeds() {
            "input"
        } else {
            prompt.field()
        }
    }

    /// A model makes either text or embeddings.
    pub fn check_purpose(&self, embedding_dimensions: Option<usize>) -> Result<(), ApiError> {
        let id = &self.id;
        let width = self.spec.width;
        match (self.embeds(), embedding_dimensions) {
            (true, None) => Err(ApiError::invalid(
                "model",
                format!("{id} makes embeddings and no text; use /v1/embeddings"),
            )),
            (false, Some(_)) => Err(ApiError::invalid(
                "model",
                format!(
                    "{id} makes text and no embeddings; name an embedding model, such as a BERT or Qwen3-Embedding"
                ),
            )),
            (true, Some(asked)) if asked > width => Err(ApiError::invalid(
                "dimensions",
                format!("is {asked}, but {id} has {width}; ask for no more"),
            )),
            _ => Ok(()),
        }
    }

    /// It takes a conversation's messages, tools and variables out of it.
    pub fn tokenize(&self, prompt: &mut Prompt, add_bos: bool) -> Result<Tokenized, ApiError> {
        let field = self.field_of(prompt);
        let refused = |error| match error {
            jitllm_text::Error::NoTools(_) => {
                ApiError::invalid("tools", format!("cannot be used with {}: {error}", self.id))
            }
            _ => ApiError::invalid(field, format!("cannot be turned into tokens: {error}")),
        };
        let mut parts = None;
        let (tokens, reply) = match prompt {
            Prompt::Tokens(tokens) => (std::mem::take(tokens), None),
            Prompt::Text(text) => {
                self.refuse_hopeless(text, field)?;
                (
                    self.tokenizer
                        .encode(
                            text,
                            EncodeOptions {
                                add_bos,
                                parse_control: true,
                            },
                        )
                        .map_err(refused)?,
                    None,
                )
            }
            Prompt::Chat(conversation) => {
                let has_tools = !conversation.toolbox.shown.is_empty();
                let chat = conversation.take_chat();
                let template = self.template(has_tools)?;
                let (rendered, thinking) = template
                    .prompt(chat, conversation.ending == Ending::Unfinished)
                    .map_err(refused)?;
                self.refuse_hopeless(&rendered.text, field)?;
                let encoded = self.tokenizer.encode_chat(&rendered).map_err(refused)?;
                parts = Some(encoded.parts);
                (
                    encoded.tokens,
                    Some((thinking, template.call_format().filter(|_| has_tools))),
                )
            }
        };
        self.check_ids(field, tokens.iter().copied())?;
        Ok(Tokenized {
            tokens,
            parts,
            reply,
        })
    }

    /// Counting the tokens of megabytes of text takes seconds and much memory, so skip it where no count could fit.
    fn refuse_hopeless(&self, text: &str, field: &str) -> Result<(), ApiError> {
        let least = text.len() / self.longest_token_bytes;
        if text.len() > 1 << 20 && least >= self.context {
            return Err(too_long(
                field,
                &format!("at least {least}"),
                &self.context_limit(),
            ));
        }
        Ok(())
    }

    pub(super) fn context_limit(&self) -> String {
        let fix = if self.context < self.spec.context {
            ", or raise -max-seq"
        } else {
            ""
        };
        let reply = if self.embeds() {
            ""
        } else {
            ", reply included"
        };
        format!(
            "the maximum context length of {} is {} tokens{reply}; shorten it{fix}",
            self.id, self.context
        )
    }

    pub(super) fn template(&self, has_tools: bool) -> Result<&ChatTemplate, ApiError> {
        if let Some(template) = self.tool_template.as_ref().filter(|_| has_tools) {
            return Ok(template);
        }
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

    pub fn default_repetition_penalty(&self) -> Option<f32> {
        self.sampling_defaults
            .get("repetition_penalty")
            .map(|penalty| *penalty as f32)
            .filter(|penalty| *penalty > 0.0)
    }

    /// What grammars may write.
    pub fn vocabulary(&self) -> Vocabulary {
        let text = |id: u32| {
            Some(self.tokenizer.token_bytes(id))
                .filter(|bytes| !self.tokenizer.is_control(id) || is_marker(bytes))
        };
        Vocabulary {
            tokens: (0..self.spec.vocab_size as u32)
                .map(|id| text(id).unwrap_or_default().to_vec())
                .collect(),
        }
    }

    pub fn check_ids(
        &self,
        field: &str,
        mut ids: impl Iterator<Item = u32>,
    ) -> Result<(), ApiError> {
        let size = self.spec.vocab_size;
        let refuse = |id| {
            Err(ApiError::invalid(
                field,
                format!("holds token {id}; this model's ids are below {size}"),
            ))
        };
        ids.find(|id| *id as usize >= size).map_or(Ok(()), refuse)
    }

    /// The gateway draws the seed, so that it holds all that is needed to run the request again.
    pub fn sampling(&self, options: SamplingOptions, logprobs: Option<u32>) -> Sampling {
        let set = self.configured_sampling;
        let default = |name: &str| self.sampling_defaults.get(name).copied();
        let number = |asked: Option<f32>, name, neutral| {
            asked.or(default(name).map(|n| n as f32)).unwrap_or(neutral)
        };
        Sampling {
            temperature: number(options.temperature.or(set.temperature), "temperature", 1.0),
            top_k: options
                .top_k
                .or(set.top_k)
                .or(default("top_k").map(|k| k as u32))
                .unwrap_or(0),
            top_p: number(options.top_p.or(set.top_p), "top_p", 1.0),
            min_p: number(options.min_p.or(set.min_p), "min_p", 0.0).min(1.0),
            seed: options.seed.unwrap_or_else(|| fastrand::u64(..)),
            choice: 0,
            logprobs,
        }
    }
}

pub(super) fn too_long(field: &str, tokens: &str, limit: &str) -> ApiError {
    let message = format!("the input in `{field}` has {tokens} tokens, and {limit}");
    ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message).about(field)
}
