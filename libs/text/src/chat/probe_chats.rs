//! Builds small chats that lead a template through its usual branches, to learn how it behaves.

use serde_json::{Map, Value, json};

use crate::prompt::Chat;

/// The content of each message in [`chats`].
pub const CONTENT: &str = "1234";

/// A word that no template writes by itself. If it is in the output, the part that held it was
/// rendered.
pub const NEEDLE: &str = "zq7431";

pub fn tool(name: &str) -> Value {
    let x = json!({"type": "string", "description": "text"});
    let parameters = json!({"type": "object", "properties": {"x": x}, "required": ["x"]});
    json!({
        "type": "function",
        "function": {"name": name, "description": "text", "parameters": parameters},
    })
}

/// An assistant's turn that calls the tool `f` once with each of `arguments`.
pub fn call_turn(arguments: &[&str]) -> Value {
    let call = |argument| {
        json!({
            "id": "call12345",
            "type": "function",
            "function": {"name": "f", "arguments": {"x": argument}},
        })
    };
    json!({
        "role": "assistant",
        "content": "",
        "reasoning_content": "text",
        "tool_calls": arguments.iter().map(call).collect::<Value>(),
    })
}

pub fn result_turn(content: &str) -> Value {
    json!({"role": "tool", "content": content, "name": "f", "tool_call_id": "call12345"})
}

pub fn chat(messages: Vec<Value>, tools: Vec<Value>) -> Chat {
    let now = jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(jiff::tz::TimeZone::UTC);
    Chat {
        messages,
        tools,
        add_generation_prompt: true,
        variables: Map::new(),
        now,
    }
}

/// Templates refuse roles and orders that they don't know, so each role gets a chat of its own.
pub fn chats() -> Vec<Chat> {
    let turn = |role: &str| json!({"role": role, "content": CONTENT});
    let user = turn("user");
    let assistant = turn("assistant");
    let conversations = [
        (vec![user.clone(), assistant.clone(), user.clone()], vec![]),
        (vec![turn("system"), user.clone()], vec![]),
        (vec![turn("developer"), user.clone()], vec![]),
        (
            vec![
                user.clone(),
                call_turn(&["y"]),
                result_turn("text"),
                assistant,
                user,
            ],
            vec![tool("f")],
        ),
    ];
    let mut chats = Vec::new();
    for (messages, tools) in conversations {
        for (add_generation_prompt, thinking) in [(false, true), (true, true), (true, false)] {
            let variables = Map::from_iter([("enable_thinking".to_owned(), thinking.into())]);
            chats.push(Chat {
                add_generation_prompt,
                variables,
                ..chat(messages.clone(), tools.clone())
            });
        }
    }
    chats
}
