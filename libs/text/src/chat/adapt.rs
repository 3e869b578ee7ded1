//! Rearranges a chat to suit what its template can render, so that no part of it is lost.

use serde_json::{Value, json};

use super::capabilities::Capabilities;
use crate::error::Error;
use crate::prompt::Chat;
use crate::reply::CallFormat;

const MISTRAL_ID_LEN: usize = 9;

fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

fn join(first: &str, second: &str) -> Value {
    [first, second]
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
        .into()
}

impl Capabilities {
    /// A chat that the template renders whole is left as it is.
    pub fn adapt(&self, chat: &mut Chat) -> Result<(), Error> {
        if !chat.tools.is_empty() && !self.tools && self.xml_tools {
            chat.variables
                .insert("xml_tools".into(), chat.tools.clone().into());
        } else if !chat.tools.is_empty() && !self.tools {
            return Err(Error::NoTools("the chat template does not render tools"));
        }
        if !self.tool_results
            && chat
                .messages
                .iter()
                .any(|message| message["role"] == "tool")
        {
            return Err(Error::NoTools(
                "the chat template does not render the results of tools",
            ));
        }
        if matches!(
            self.call_format,
            Some(CallFormat::Mistral | CallFormat::MistralList)
        ) {
            for message in &mut chat.messages {
                shorten_ids(message);
            }
        }
        if !self.tool_calls {
            for message in &mut chat.messages {
                self.write_calls_as_text(message);
            }
        } else if !self.parallel_tool_calls {
            chat.messages = split_parallel_calls(std::mem::take(&mut chat.messages));
        }
        chat.messages = self.place_system_turns(std::mem::take(&mut chat.messages));
        // A user's turn that the template would refuse in its place joins the turn before it.
        chat.messages.dedup_by(|next, last| {
            let is_refused = last["role"] == "user" && !self.consecutive_user_turns
                || last["role"] == "tool" && !self.user_turn_after_result;
            let joins = next["role"] == "user" && is_refused;
            if joins {
                last["content"] = join(text(last), text(next));
            }
            joins
        });
        Ok(())
    }

    /// Moves a turn's calls into its content, for a template that ignores `tool_calls`.
    fn write_calls_as_text(&self, message: &mut Value) {
        let list: Vec<_> = calls(message)
            .iter()
            .map(|call| call["function"].to_string())
            .collect();
        if !list.is_empty() {
            let written = match self.call_format {
                Some(CallFormat::Hermes) => list
                    .iter()
                    .map(|call| format!("<tool_call>\n{call}\n</tool_call>"))
                    .collect::<Vec<_>>()
                    .join("\n"),
                _ => format!("<tool_call>[{}]", list.join(", ")),
            };
            message["content"] = join(text(message), &written);
            if let Some(fields) = message.as_object_mut() {
                fields.shift_remove("tool_calls");
            }
        }
    }

    /// A system turn that the template would drop, move or refuse joins its neighbour, or becomes
    /// the user's.
    fn place_system_turns(&self, messages: Vec<Value>) -> Vec<Value> {
        let mut placed = Vec::<Value>::new();
        let mut was_system = false;
        let first_system = self.system_turn_first
            && (self.system_turn_with_results
                || messages.last().is_none_or(|last| last["role"] == "user"));
        for mut message in messages {
            let is_kept = if placed.is_empty() {
                first_system
            } else {
                self.system_turn_later
            };
            let is_moved = message["role"] == "system" && !is_kept;
            let joins = |last: &&mut Value| match is_moved {
                true => last["role"] == "system" || last["role"] == "user",
                false => was_system && last["role"] == "user" && message["role"] == "user",
            };
            match placed.last_mut().filter(joins) {
                Some(last) => last["content"] = join(text(last), text(&message)),
                None => {
                    if is_moved {
                        message["role"] = "user".into();
                    }
                    placed.push(message);
                }
            }
            was_system = is_moved;
        }
        placed
    }
}

/// Mistral's templates refuse any id that is not nine letters and digits.
fn shorten_ids(message: &mut Value) {
    let shorten = |id: &mut Value| {
        let given = id.as_str().unwrap_or_default();
        if given.len() != MISTRAL_ID_LEN || !given.is_ascii() {
            let hash = given.bytes().fold(0u64, |hash, byte| {
                (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
            });
            *id = format!("{:09x}", (hash ^ hash >> 36) & 0xf_ffff_ffff).into();
        }
    };
    if message["role"] == "tool" {
        shorten(&mut message["tool_call_id"]);
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    for call in calls.into_iter().flatten() {
        shorten(&mut call["id"]);
    }
}

/// Puts each of a turn's calls in a turn of its own, followed by its result.
fn split_parallel_calls(messages: Vec<Value>) -> Vec<Value> {
    let mut spread = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(message) = messages.next() {
        if calls(&message).len() < 2 {
            spread.push(message);
            continue;
        }
        let mut results: Vec<_> =
            std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool"))
                .map(Some)
                .collect();
        for (index, call) in calls(&message).iter().enumerate() {
            let content = if index == 0 { text(&message) } else { "" };
            spread.push(json!({"role": "assistant", "content": content, "tool_calls": [call]}));
            spread.extend(
                results.iter_mut().find_map(|result| {
                    result.take_if(|result| result["tool_call_id"] == call["id"])
                }),
            );
        }
        spread.extend(results.into_iter().flatten());
    }
    spread
}
