//! Turns a prompt into one model's tokens, and refuses what that model cannot take.

use jitllm_image::{Markers, Piece};
use jitllm_text::{CallFormat, EncodeOptions, ImagePiece, Overflow, PartMap, Thinking, TilePlace};

use super::info::ModelInfo;
use crate::content::Image;
use crate::error::{ApiError, ErrorCode};
use crate::request::{Conversation, Ending, Prompt, Request};

/// Tokenizing more text than this is slow enough to check first whether it could fit.
const LARGE_TEXT_BYTES: usize = 1 << 20;
/// A text is counted to the token if it is no longer than this, or than so many bytes for each
/// position of the context. Ordinary text that fits is shorter, and so is encoded only once.
const SHORT_TEXT_BYTES: usize = 64 << 10;
const BYTES_PER_POSITION: usize = 8;

#[derive(Clone, Copy)]
pub struct TokenizeOptions {
    pub add_bos: bool,
    /// Text that is far too long for the context is refused before all of it is tokenized.
    pub must_fit: bool,
}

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

fn total_bytes(texts: &[&str]) -> usize {
    texts.iter().map(|text| text.len()).sum()
}

impl ModelInfo {
    /// Takes the tokens, or a conversation's messages, tools and variables, out of `prompt`.
    pub fn tokenize(
        &self,
        prompt: &mut Prompt,
        options: TokenizeOptions,
    ) -> Result<Tokenized, ApiError> {
        let field = self.field_of(prompt);
        let check_length = |texts: &[&str]| match options.must_fit {
            true => self.check_texts_fit(texts, field),
            false => self.check_text_could_fit(total_bytes(texts), field),
        };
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
            return self.tokenize_as_plain_text(conversation, options.must_fit);
        }
        let mut chat = None;
        let mut fork_points = Vec::new();
        let tokens = match prompt {
            Prompt::Tokens(tokens) => std::mem::take(tokens),
            Prompt::Text(text) => {
                check_length(&[text])?;
                let options = EncodeOptions {
                    add_bos: options.add_bos,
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
                check_length(&infill.texts())?;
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
                check_length(&[&rendered.text])?;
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
        must_fit: bool,
    ) -> Result<Tokenized, ApiError> {
        let messages = conversation.messages.iter();
        let texts: Vec<_> = messages.filter_map(|one| one["content"].as_str()).collect();
        let options = TokenizeOptions {
            add_bos: true,
            must_fit,
        };
        let mut tokenized = self.tokenize(&mut Prompt::Text(texts.join("\n\n")), options)?;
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

    fn find_overflow(&self, texts: &[&str]) -> Option<Overflow> {
        let is_long = total_bytes(texts) > SHORT_TEXT_BYTES.max(self.context * BYTES_PER_POSITION);
        is_long.then(|| self.tokenizer.find_overflow(texts, self.context))?
    }

    /// Drops the end of a text that is far too long for the context, and returns whether it did.
    pub fn cut_far_beyond_context(&self, text: &mut String) -> bool {
        let len = text.len();
        text.truncate(text.floor_char_boundary(self.most_text_bytes()));
        if let Some(overflow) = self.find_overflow(&[text]) {
            text.truncate(overflow.bytes);
        }
        text.len() < len
    }

    /// Refuses texts that are far too long for the context, having tokenized only their start.
    pub fn check_texts_fit(&self, texts: &[&str], field: &str) -> Result<(), ApiError> {
        let bytes = total_bytes(texts);
        self.check_text_could_fit(bytes, field)?;
        let Some(overflow) = self.find_overflow(texts) else {
            return Ok(());
        };
        let tokens = overflow.tokens * bytes / overflow.bytes;
        let error = too_long(field, &format!("about {tokens}"), &self.context_limit());
        Err(error.with_overflow(tokens, self.context - 1))
    }

    fn check_text_could_fit(&self, bytes: usize, field: &str) -> Result<(), ApiError> {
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
