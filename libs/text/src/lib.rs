//! Turns text into tokens and back: tokenizers, chat templates and streamed replies.

mod chat;
mod error;
pub mod gate;
mod parts;
mod prompt;
mod reply;
mod stop_matcher;
mod stream;
mod tokenizer;

pub use chat::{ChatTemplate, TemplateFile};
pub use error::Error;
pub use parts::{Part, PartMap};
pub use prompt::{Chat, Rendered};
pub use reply::{
    CallFormat, Fragment, GrammarError, ReplyConstraints, ReplyReader, Thinking, Tool,
    is_fork_marker, is_marker,
};
pub use stream::{TextDelta, TextStream};
pub use tokenizer::{ChatPrompt, EncodeOptions, Tokenizer, spell_bytes};
