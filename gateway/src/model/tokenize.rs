//! Turns a prompt into one model's tokens, and refuses what that model cannot take.

use jitllm_image::{Markers, Piece};
use jitllm_text::{CallFormat, EncodeOptions, ImagePiece, PartMap, Thinking, TilePlace};

use super::info::ModelInfo;
use crate::content::Image;
use crate::error::{ApiError, ErrorCode};
use crate::request::{Conversation, Ending, Prompt, Request};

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
    /// The reasoning effort that was asked for, if the template does not tell the model.
    pub unread_effort: Option<String>,
    /// In the order of the prompt.
    pub tiles: Vec<TilePlace>,
}

fn pieces(Image { layout, .. }: &Image) -> Vec<ImagePiece> {
    let piece = |piece| match piece {
        Piece::Markup(text) => ImagePiece::Markup(text),
        Piece::Tile => ImagePiece::Tile {
            tokens: layout.tile_tokens,
        },
    };
    layout.pieces().into_iter().map(piece).collect()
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
        if let Prompt::Chat(conversation) = prompt
            && conversation.may_be_plain
            && self.template(false).is_err()
        {
            return self.tokenize_as_plain_text(conversation);
        }
        let mut chat = None;
        let mut fork_points = Vec::new();
        let tokens = match prompt {
            Prompt::Tokens(tokens) => std::mem::take(tokens),
            Prompt::Text(text) => {
                self.check_text_could_fit(text.len(), field)?;
                let options = EncodeOptions {
                    add_bos,
                    parse_control: true,
                };
                self.tokenizer.encode(text, options).map_err(refused)?
            }
            Prompt::Infill(infill) => {
                let Some(format) = &self.infill else {
                    let message = format!(
                        "cannot be used with {}, which has no tokens to fill in the middle; use a \
                         code model, such as Qwen3-Coder",
                        self.id
                    );
                    return Err(ApiError::invalid("suffix", message));
                };
                self.check_text_could_fit(infill.bytes(), field)?;
                format.encode(infill, &self.tokenizer).map_err(refused)?
            }
            Prompt::Chat(conversation) => {
                let has_tools = !conversation.tools.shown.is_empty();
                let is_unfinished = conversation.ending == Ending::Unfinished;
                let template = self.template(has_tools)?;
                let given = conversation.take_chat();
                let (rendered, thinking) = template
                    .prompt(given.clone(), is_unfinished)
                    .map_err(refused)?;
                self.check_text_could_fit(rendered.text.len(), field)?;
                let images: Vec<_> = conversation.images.iter().map(pieces).collect();
                let placeholder = images.first().and_then(|_| self.image_placeholder());
                let (encoded, mut tiles) = self
                    .tokenizer
                    .encode_chat_with_images(&rendered, &images, placeholder)
                    .map_err(refused)?;
                // A prompt that will be refused is not worth more renderings.
                if encoded.tokens.len() < self.context {
                    let shared = template.shared_with_successors(&given, &rendered);
                    fork_points = self.tokenizer.fork_points(&encoded, &shared);
                }
                let effort = given.variables.get("reasoning_effort");
                let effort = effort.and_then(|effort| Some(effort.as_str()?.to_owned()));
                if !conversation.earlier_tokens.is_empty() {
                    fork_points.clear();
                }
                let own_len = encoded.tokens.len();
                let tokens = self.after_earlier(conversation, encoded.tokens)?;
                let earlier = tokens.len() - own_len;
                for TilePlace { tokens, .. } in &mut tiles {
                    *tokens = earlier + tokens.start..earlier + tokens.end;
                }
                chat = Some(ChatLayout {
                    tiles,
                    parts: encoded.parts,
                    thinking,
                    call_format: template.call_format().filter(|_| has_tools),
                    unread_effort: effort.filter(|_| !template.reads_effort()),
                });
                tokens
            }
        };
        self.check_ids(field, tokens.iter().copied())?;
        Ok(Tokenized {
            tokens,
            fork_points,
            chat,
        })
    }

    /// Gemma 3's GGUF files lack it. Any token serves then, as a tile takes its embedding's place.
    fn image_placeholder(&self) -> Option<u32> {
        let text = Markers::of(self.spec.vision.as_ref()?.processor).placeholder;
        let options = EncodeOptions {
            add_bos: false,
            parse_control: true,
        };
        match self.tokenizer.encode(text, options).ok()?[..] {
            [id] if (id as usize) < self.spec.vocab_size => Some(id),
            _ => None,
        }
    }

    fn tokenize_as_plain_text(
        &self,
        conversation: &mut Conversation,
    ) -> Result<Tokenized, ApiError> {
        let messages = conversation.messages.iter();
        let texts: Vec<_> = messages.filter_map(|one| one["content"].as_str()).collect();
        let mut tokenized = self.tokenize(&mut Prompt::Text(texts.join("\n\n")), true)?;
        tokenized.tokens = self.after_earlier(conversation, tokenized.tokens)?;
        Ok(tokenized)
    }

    /// Puts the conversation's earlier tokens, which have their own BOS, before `tokens`.
    fn after_earlier(
        &self,
        conversation: &mut Conversation,
        tokens: Vec<u32>,
    ) -> Result<Vec<u32>, ApiError> {
        let mut all = std::mem::take(&mut conversation.earlier_tokens);
        self.check_ids("context", all.iter().copied())?;
        let has_bos = !all.is_empty() && tokens.first() == self.tokenizer.opening_token().as_ref();
        all.extend(tokens.into_iter().skip(has_bos.into()));
        Ok(all)
    }

    pub fn field_of(&self, prompt: &Prompt) -> &'static str {
        if self.embeds() {
            "input"
        } else {
            prompt.field()
        }
    }

    /// Refuses the wrong route, since a model makes one of text, embeddings and scores.
    pub fn check_purpose(&self, request: &Request) -> Result<(), ApiError> {
        let id = &self.id;
        let (makes, route) = match self.spec.reranker {
            Some(_) => ("scores", "/v1/rerank"),
            None if self.embeds() => ("embeddings", "/v1/embeddings"),
            None => ("text", "/v1/chat/completions"),
        };
        let (wanted, model) = match (&request.query, request.embedding_dimensions) {
            (Some(_), _) => (
                "scores",
                "a reranker, such as a cross-encoder or Qwen3-Reranker",
            ),
            (_, Some(_)) => (
                "embeddings",
                "an embedding model, such as a BERT or Qwen3-Embedding",
            ),
            _ => ("text", "a language model"),
        };
        if makes != wanted {
            let message =
                format!("{id} makes {makes} and no {wanted}; use {route}, or name {model}");
            return Err(ApiError::invalid("model", message));
        }
        let size = self.spec.embedding_size();
        match request.embedding_dimensions {
            Some(asked) if asked > size => Err(ApiError::invalid(
                "dimensions",
                format!("is {asked}, but {id} has {size}; ask for no more"),
            )),
            _ => Ok(()),
        }
    }

    /// Counting the tokens of megabytes of text takes seconds and much memory, so it is skipped
    /// beyond this length, where no count could fit.
    pub fn most_text_bytes(&self) -> usize {
        LARGE_TEXT_BYTES.max(self.context * self.longest_token_bytes)
    }

    pub fn check_text_could_fit(&self, bytes: usize, field: &str) -> Result<(), ApiError> {
        if bytes <= self.most_text_bytes() {
            return Ok(());
        }
        let least = bytes / self.longest_token_bytes;
        let error = too_long(field, &format!("at least {least}"), &self.context_limit());
        Err(error.with_overflow(least, self.context - 1))
    }

    pub(super) fn context_limit(&self) -> String {
        let fix = if self.context < self.spec.context {
            ", or raise -max-seq"
        } else {
            ""
        };
        let (reply, cut) = if self.embeds() {
            ("", " or set `truncate`")
        } else {
            (", reply included", "")
        };
        format!(
            "the maximum context length of {} is {} tokens{reply}; shorten it{cut}{fix}",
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
