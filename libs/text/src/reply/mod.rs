//! Handles the structure of a chat reply: its reasoning, its content and its tool calls.
//!
//! Each model spells these in its own way. `reader` parses that spelling, and `grammar` writes the
//! grammar that holds a model to it.

mod format;
mod grammar;
mod markers;
mod reader;
mod thinking;
mod xml;

pub use format::{CallFormat, Tool};
pub use grammar::{GrammarError, ReplyConstraints};
pub(crate) use markers::{THINKING_MARKERS, deepseek, lfm, phi};
pub use markers::{has_marker, is_fork_marker, is_marker};
pub use reader::{Fragment, ReplyReader};
pub use thinking::{ReasoningEnd, Thinking};
