//! What a template can render, and how a chat is rearranged so that no part of it is lost.

use serde_json::{Value, json};

use super::{Chat, probes};
use crate::{CallFormat, Error};

const MISTRAL_ID_LEN: usize = 9;

#[derive(Clone, Copy, Debug, Default)]
pub struct Habits {
    first_system: bool,
    later_system: bool,
    /// Mistral Nemo's writes it only into a last turn that is the user's.
    system_with_results: bool,
    user_twice: bool,
    user_after_result: bool,
    tools: bool,
    /// SmolLM3's first template reads them under this name only.
    xml_tools: bool,
    calls: bool,
    parallel_calls: bool,
    results: bool,
    pub format: Option<CallFormat>,
}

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

impl Habits {
    /// Finds them out by looking for a word in what `render` gives.
    pub fn of(source: &str, render: impl Fn(&Chat) -> Option<String>) -> Self {
        const WORD: &str = "zq7431";
        let turn = |role: &str, content: &str| json!({"role": role, "content": content});
        let user = turn("user", "a");
        let assistant = turn("assistant", "b");
        let system = turn("system", WORD);
        let shows = |messages: Vec<Value>, tools: Vec<Value>| {
            render(&probes::chat(messages, tools)).is_some_and(|text| text.contains(WORD))
        };
        let round = |argument: &str, count: usize, result: &str| {
            let mut messages = vec![user.clone(), probes::calling(argument, count)];
            messages.extend(vec![probes::result(result); count]);
            shows(messages, Vec::new())
                || shows(
                    vec![
                        user.clone(),
                        probes::calling(argument, count),
                        probes::result(result),
                    ],
                    vec![probes::tool("f")],
                )
        };
        let mut with_xml_tools = probes::chat(vec![user.clone()], Vec::new());
        with_xml_tools
            .variables
            .insert("xml_tools".into(), json!([probes::tool(WORD)]));
        Self {
            first_system: shows(vec![system.clone(), user.clone()], Vec::new()),
            later_system: render(&probes::chat(
                vec![
                    turn("system", "s"),
                    user.clone(),
                    turn("assistant", "zq0"),
                    system,
                    user.clone(),
                    assistant,
                ],
                Vec::new(),
            ))
            .is_some_and(|text| {
                text.split_once("zq0")
                    .is_some_and(|(_, later)| later.contains(WORD))
            }),
            system_with_results: !round("c", 1, WORD)
                || shows(
                    vec![
                        turn("system", WORD),
                        user.clone(),
                        probes::calling("c", 1),
                        probes::result("c"),
                    ],
                    vec![probes::tool("f")],
                ),
            user_twice: shows(vec![user.clone(), turn("user", WORD)], Vec::new())
                || shows(
                    vec![user.clone(), turn("user", WORD)],
                    vec![probes::tool("f")],
                ),
            user_after_result: shows(
                vec![
                    user.clone(),
                    probes::calling("c", 1),
                    probes::result("c"),
                    turn("user", WORD),
                ],
                vec![probes::tool("f")],
            ),
            tools: shows(vec![user.clone()], vec![probes::tool(WORD)]),
            xml_tools: render(&with_xml_tools).is_some_and(|text| text.contains(WORD)),
            calls: round(WORD, 1, "c"),
            parallel_calls: round(WORD, 2, "c"),
            results: round("c", 1, WORD),
            format: CallFormat::of_template(source),
        }
    }

    /// A chat that the template renders whole is left as it is.
    pub fn adapt(&self, chat: &mut Chat) -> Result<(), Error> {
        if !chat.tools.is_empty() && !self.tools && self.xml_tools {
            chat.variables
                .insert("xml_tools".into(), chat.tools.clone().into());
        } else if !chat.tools.is_empty() && !self.tools {
            return Err(Error::NoTools("the chat template does not render tools"));
        }
        if !self.results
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
            self.format,
            Some(CallFormat::Mistral | CallFormat::MistralList)
        ) {
            chat.messages.iter_mut().for_each(shorten_ids);
        }
        if !self.calls {
            chat.messages
                .iter_mut()
                .for_each(|message| self.spell_calls(message));
        } else if !self.parallel_calls {
            chat.messages = one_call_a_turn(std::mem::take(&mut chat.messages));
        }
        chat.messages = self.place_system_turns(std::mem::take(&mut chat.messages));
        chat.messages.dedup_by(|next, last| {
            let is_refused = last["role"] == "user" && !self.user_twice
                || last["role"] == "tool" && !self.user_after_result;
            let joins = next["role"] == "user" && is_refused;
            if joins {
                last["content"] = join(text(last), text(next));
            }
            joins
        });
        Ok(())
    }

    fn spell_calls(&self, message: &mut Value) {
        let list: Vec<_> = calls(message)
            .iter()
            .map(|call| call["function"].to_string())
            .collect();
        if !list.is_empty() {
            let spelt = match self.format {
                Some(CallFormat::Hermes) => list
                    .iter()
                    .map(|call| format!("<tool_call>\n{call}\n</tool_call>"))
                    .collect::<Vec<_>>()
                    .join("\n"),
                _ => format!("<tool_call>[{}]", list.join(", ")),
            };
            message["content"] = join(text(message), &spelt);
            message
                .as_object_mut()
                .map(|fields| fields.shift_remove("tool_calls"));
        }
    }

    /// A system turn that the template would drop, move or refuse joins its neighbour, or becomes the user's.
    fn place_system_turns(&self, messages: Vec<Value>) -> Vec<Value> {
        let mut placed = Vec::<Value>::new();
        let mut was_system = false;
        let first_system = self.first_system
            && (self.system_with_results
                || messages.last().is_none_or(|last| last["role"] == "user"));
        for mut message in messages {
            let is_kept = if placed.is_empty() {
                first_system
            } else {
                self.later_system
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
    calls
        .into_iter()
        .flatten()
        .for_each(|call| shorten(&mut call["id"]));
}

/// Puts each of a turn's calls in a turn of its own, followed by its result.
fn one_call_a_turn(messages: Vec<Value>) -> Vec<Value> {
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
            spread.push(json!({"role": "assistant", "content": if index == 0 { text(&message) } else { "" }, "tool_calls": [call]}));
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
