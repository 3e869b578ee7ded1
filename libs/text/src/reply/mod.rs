//! Handles the structure of a chat reply: its reasoning, its content and its tool calls.
//!
//! Each model spells these in its own way. `reader` parses that spelling, and `grammar` writes the
//! grammar that holds a model to it.

mod format;
mod grammar;
mod grammar_error;
mod json_scan;
mod lark;
mod reader;
mod xml;
mod xml_grammar;

pub use format::{CallFormat, Thinking, Tool, is_marker};
pub use grammar::ReplyConstraints;
pub use grammar_error::GrammarError;
pub use reader::{Fragment, ReplyReader};
