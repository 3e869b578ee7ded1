//! Rearranges a chat to suit what its template can render, so that no part of it is lost.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::capabilities::Capabilities;
use super::jinja::python_json;
use super::tool_text;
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

/// It adds in place, since a long run of turns may all join one.
fn append(message: &mut Value, more: &str) {
    match &mut message["content"] {
        Value::String(_) if more.is_empty() => {}
        Value::String(text) if !text.is_empty() => text.extend(["\n\n", more]),
        content => *content = more.into(),
    }
}

impl Capabilities {
    /// A chat that the template renders whole is left as it is. The chat must have been escaped.
    pub fn adapt(&self, chat: &mut Chat) -> Result<(), Error> {
        self.place_tools(chat)?;
        self.translate_variables(chat);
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
                append(last, text(next));
            }
            joins
        });
        Ok(())
    }

    fn place_tools(&self, chat: &mut Chat) -> Result<(), Error> {
        if self.tools && !self.tools_without_description {
            for function in chat
                .tools
                .iter_mut()
                .filter_map(|tool| tool.get_mut("function")?.as_object_mut())
            {
                function.entry("description").or_insert("".into());
            }
        }
        if self.tools || chat.tools.is_empty() {
            return Ok(());
        }
        let functions: Vec<_> = chat.tools.iter().map(|tool| &tool["function"]).collect();
        if self.xml_tools {
            chat.variables
                .insert("xml_tools".into(), chat.tools.clone().into());
        } else if self.system_turn_tools {
            let list = python_json(&functions.into_iter().cloned().collect());
            system_turn(&mut chat.messages, "You are a helpful assistant.")["tools"] = list.into();
        } else if let Some(section) = tool_text::system_section(self.call_format, &functions) {
            append(system_turn(&mut chat.messages, ""), &section);
        } else {
            return Err(Error::NoTools("the chat template does not render tools"));
        }
        Ok(())
    }

    /// Requests say `enable_thinking` and `reasoning_effort`, whatever the template reads.
    fn translate_variables(&self, chat: &mut Chat) {
        if self.thinking_variable
            && let Some(switch) = chat.variables.get("enable_thinking").cloned()
        {
            chat.variables.entry("thinking").or_insert(switch);
        }
        // gpt-oss knows three efforts, and always reasons.
        if self.call_format == Some(CallFormat::Harmony)
            && let Some(effort) = chat.variables.get_mut("reasoning_effort")
        {
            match effort.as_str() {
                Some("none" | "minimal") => *effort = "low".into(),
                Some("xhigh" | "max") => *effort = "high".into(),
                _ => {}
            }
        }
    }

    /// Moves a turn's calls into its content, for a template that ignores `tool_calls`.
    fn write_calls_as_text(&self, message: &mut Value) {
        let functions: Vec<_> = calls(message)
            .iter()
            .map(|call| &call["function"])
            .collect();
        if !functions.is_empty() {
            let written = tool_text::calls(self.call_format, &functions);
            append(message, &written);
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
                Some(last) => append(last, text(&message)),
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

/// The chat's opening system turn. If there is none, one with `content` is added.
fn system_turn<'a>(messages: &'a mut Vec<Value>, content: &str) -> &'a mut Value {
    if messages
        .first()
        .is_none_or(|first| first["role"] != "system")
    {
        messages.insert(0, json!({"role": "system", "content": content}));
    }
    &mut messages[0]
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
        let mut unused = HashMap::<_, VecDeque<_>>::new();
        for (index, result) in results.iter().flatten().enumerate() {
            let id = result["tool_call_id"].clone();
            unused.entry(id).or_default().push_back(index);
        }
        for (index, call) in calls(&message).iter().enumerate() {
            // The text and the reasoning stay with the first call.
            let mut turn = match index {
                0 => message.clone(),
                _ => json!({"role": "assistant", "content": ""}),
            };
            turn["tool_calls"] = json!([call]);
            spread.push(turn);
            let answer = unused.get_mut(&call["id"]).and_then(VecDeque::pop_front);
            spread.extend(answer.and_then(|index| results[index].take()));
        }
        spread.extend(results.into_iter().flatten());
    }
    spread
}
