//! Turns a prompt into one model's tokens, and refuses what that model cannot take.

use jitllm_text::{CallFormat, EncodeOptions, PartMap, Thinking};

use super::info::ModelInfo;
use crate::error::{ApiError, ErrorCode};
use crate::request::{Ending, Prompt};

/// Tokenizing more text than this is slow enough to check first whether it could fit.
const LARGE_TEXT_BYTES: usize = 1 << 20;

pub struct Tokenized {
    pub tokens: Vec<u32>,
    /// Later prompts are likely to part from this one after so many tokens.
    pub fork_points: Vec<u32>,
    pub chat: Option<ChatLayout>,
}

pub struct ChatLayout {
    /// This says which message each token came from.
    pub parts: PartMap,
    /// This says whether the reply begins with reasoning.
    pub thinking: Thinking,
    /// The reply spells its tool calls in this way, if it may have any.
    pub call_format: Option<CallFormat>,
}

impl ModelInfo {
    /// Takes the tokens, or a conversation's messages, tools and variables, out of `prompt`.
    pub fn tokenize(&self, prompt: &mut Prompt, add_bos: bool) -> Result<Tokenized, ApiError> {
        let field = self.field_of(prompt);
        let refused = |error| match error {
            jitllm_text::Error::NoTools(_) => {
                ApiError::invalid("tools", format!("cannot be used with {}: {error}", self.id))
            }
            _ => ApiError::invalid(field, format!("cannot be turned into tokens: {error}")),
        };
        let mut chat = None;
        let mut fork_points = Vec::new();
        let tokens = match prompt {
            Prompt::Tokens(tokens) => std::mem::take(tokens),
            Prompt::Text(text) => {
                self.check_text_could_fit(text, field)?;
                let options = EncodeOptions {
                    add_bos,
                    parse_control: true,
                };
                self.tokenizer.encode(text, options).map_err(refused)?
            }
            Prompt::Chat(conversation) => {
                let has_tools = !conversation.tools.shown.is_empty();
                let is_unfinished = conversation.ending == Ending::Unfinished;
                let template = self.template(has_tools)?;
                let given = conversation.take_chat();
                let (rendered, thinking) = template
                    .prompt(given.clone(), is_unfinished)
                    .map_err(refused)?;
                self.check_text_could_fit(&rendered.text, field)?;
                let encoded = self.tokenizer.encode_chat(&rendered).map_err(refused)?;
                // A prompt that will be refused is not worth more renderings.
                if encoded.tokens.len() < self.context {
                    let shared = template.shared_with_successors(&given, &rendered);
                    fork_points = self.tokenizer.fork_points(&encoded, &shared);
                }
                chat = Some(ChatLayout {
                    parts: encoded.parts,
                    thinking,
                    call_format: template.call_format().filter(|_| has_tools),
                });
                encoded.tokens
            }
        };
        self.check_ids(field, tokens.iter().copied())?;
        Ok(Tokenized {
            tokens,
            fork_points,
            chat,
        })
    }

    pub fn field_of(&self, prompt: &Prompt) -> &'static str {
        if self.embeds() {
            "input"
        } else {
            prompt.field()
        }
    }

    /// Refuses the wrong route, since a model makes either text or embeddings.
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
                    "{id} makes text and no embeddings; name an embedding model, such as a BERT or \
                     Qwen3-Embedding"
                ),
            )),
            (true, Some(asked)) if asked > width => Err(ApiError::invalid(
                "dimensions",
                format!("is {asked}, but {id} has {width}; ask for no more"),
            )),
            _ => Ok(()),
        }
    }

    /// Counting the tokens of megabytes of text takes seconds and much memory, so skip it where no
    /// count could fit.
    fn check_text_could_fit(&self, text: &str, field: &str) -> Result<(), ApiError> {
        let min_tokens = text.len() / self.longest_token_bytes;
        if text.len() > LARGE_TEXT_BYTES && min_tokens >= self.context {
            return Err(too_long(
                field,
                &format!("at least {min_tokens}"),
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

    pub fn check_ids(
        &self,
        field: &str,
        mut ids: impl Iterator<Item = u32>,
    ) -> Result<(), ApiError> {
        let size = self.spec.vocab_size;
        if let Some(id) = ids.find(|id| *id as usize >= size) {
            let message = format!("holds token {id}; this model's ids are below {size}");
            return Err(ApiError::invalid(field, message));
        }
        Ok(())
    }
}

pub fn too_long(field: &str, tokens: &str, limit: &str) -> ApiError {
    let message = format!("the input in `{field}` has {tokens} tokens, and {limit}");
    ApiError::new(ErrorCode::ContextLengthExceeded, message).with_param(field)
}
