//! Finds where later prompts are likely to part from a chat's prompt, by rendering such prompts.

use serde_json::{Value, json};

use crate::prompt::Chat;

/// Stands for text that is not known yet. No real message starts with this noncharacter.
const UNKNOWN: &str = "\u{fdd5}";

/// The chats that may follow `chat`. They are made one by one, since each may be as large as it.
pub fn likely_successors(chat: &Chat) -> impl Iterator<Item = Chat> {
    [
        new_conversation,
        other_question,
        next_question,
        next_tool_step,
    ]
    .into_iter()
    .filter_map(|successor| successor(chat))
}

pub fn shared_bytes(a: &str, b: &str) -> usize {
    let pairs = a.bytes().zip(b.bytes());
    a.floor_char_boundary(pairs.take_while(|(a, b)| a == b).count())
}

fn turn(role: &str) -> Value {
    json!({"role": role, "content": UNKNOWN})
}

/// The first `kept` messages of `chat`, and then `added`.
fn branch(chat: &Chat, kept: usize, added: &[Value]) -> Chat {
    Chat {
        messages: [&chat.messages[..kept], added].concat(),
        tools: chat.tools.clone(),
        add_generation_prompt: true,
        variables: chat.variables.clone(),
        now: chat.now.clone(),
    }
}

fn system_turns(chat: &Chat) -> usize {
    let is_system = |message: &&Value| message["role"] == "system";
    chat.messages.iter().take_while(is_system).count()
}

/// It shares the system turn and the tools.
fn new_conversation(chat: &Chat) -> Option<Chat> {
    Some(branch(chat, system_turns(chat), &[turn("user")]))
}

/// The user edits the last question, or asks another about the same history.
fn other_question(chat: &Chat) -> Option<Chat> {
    let is_user = |message: &Value| message["role"] == "user";
    let last_user = chat.messages.iter().rposition(is_user)?;
    (last_user > system_turns(chat)).then(|| branch(chat, last_user, &[turn("user")]))
}

/// Templates then drop the reasoning of each reply since the last question.
fn next_question(chat: &Chat) -> Option<Chat> {
    let has_reply = chat.messages.last()?["role"] == "assistant";
    let turns = [turn("assistant"), turn("user")];
    let added = &turns[usize::from(has_reply)..];
    Some(branch(chat, chat.messages.len(), added))
}

/// Between two calls of tools, templates keep everything up to the generation prompt.
fn next_tool_step(chat: &Chat) -> Option<Chat> {
    (chat.messages.last()?["role"] == "tool").then(|| Chat {
        add_generation_prompt: false,
        ..chat.clone()
    })
}
