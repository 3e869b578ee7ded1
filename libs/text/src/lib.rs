//! Text to tokens and back: tokenizers, chat templates and streamed replies.

mod chat;
mod error;
pub mod gate;
mod parts;
mod reply;
mod stream;
mod tokenizer;

pub use chat::{Chat, ChatTemplate, Rendered};
pub use error::Error;
pub use parts::{Part, PartMap};
pub use reply::{CallFormat, Demand, Fragment, ReplyReader, Thinking, Tool, is_marker};
pub use stream::{Piece, TextStream};
pub use tokenizer::{ChatPrompt, Encode, Tokenizer};
