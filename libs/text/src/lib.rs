//! Turns text into tokens and back: tokenizers, chat templates and streamed replies.

mod chat;
mod error;
pub mod gate;
mod infill;
mod parts;
mod prompt;
mod reply;
mod rerank;
mod stop_filter;
mod stream;
mod tokenizer;

pub use chat::{ChatTemplate, TemplateFile};
pub use error::Error;
pub use infill::{Infill, InfillFormat};
pub use parts::{Part, PartMap};
pub use prompt::{Chat, Rendered};
pub use reply::{
    CallFormat, Fragment, GrammarError, ReasoningEnd, ReplyConstraints, ReplyReader, Thinking,
    Tool, has_marker, is_fork_marker, is_marker,
};
pub use rerank::PairFrame;
pub use stop_filter::{StopFilter, TextDelta};
pub use stream::TextStream;
pub use tokenizer::{
    ChatPrompt, EncodeOptions, ImagePiece, Overflow, TilePlace, Tokenizer, spell_bytes,
};
