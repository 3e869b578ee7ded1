//! Deals with an attachment that the model cannot see.
//!
//! An agent sends a tool's result again on every turn, so to refuse a part of it would end the
//! whole task. The model gets a note in that part's place. Anywhere else, the request is refused.

use crate::content::{self, Attachment};
use crate::error::{ApiError, excerpt};
use crate::request::Conversation;

fn name(kind: &str) -> String {
    excerpt(kind.trim_start_matches("input_").trim_end_matches("_url"))
}

/// For a model that sees, but not this part.
pub fn unreadable(kind: &str, why: &ApiError, warnings: &mut Vec<String>) -> String {
    let what = name(kind);
    warnings.push(format!("a tool's {what} became a note, since {why}"));
    format!("[{what} left out: it could not be read]")
}

/// For a model that reads only text.
pub fn leave_out_all(
    conversation: &mut Conversation,
    warnings: &mut Vec<String>,
) -> Result<(), ApiError> {
    let mut notes = Vec::new();
    for attachment in std::mem::take(&mut conversation.attachments) {
        let Attachment { path, kind, .. } = &attachment;
        if !attachment.is_in_result {
            let message = format!(
                "is of the type {kind:?}, and this model reads only text; leave it out, or name a \
                 model that takes images"
            );
            return Err(ApiError::invalid(path, message));
        }
        let what = name(kind);
        warnings.push(format!(
            "the {what} in `{path}` became a note, since this model reads only text"
        ));
        notes.push(Some(format!("[{what} left out: you can read only text]")));
    }
    content::replace_with_notes(&mut conversation.messages, notes);
    Ok(())
}
