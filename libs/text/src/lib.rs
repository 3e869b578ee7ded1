//! Text to tokens and back: tokenizers, chat templates and streamed replies.

mod chat;
mod error;
mod parts;
mod stream;
mod tokenizer;

pub use chat::{Chat, ChatTemplate, Rendered};
pub use error::Error;
pub use parts::{Part, PartMap};
pub use stream::{Piece, TextStream};
pub use tokenizer::{ChatPrompt, Encode, Tokenizer};
