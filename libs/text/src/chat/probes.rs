//! Harmless chats that lead a template through its usual branches.

use serde_json::{Map, json};

use super::Chat;

/// What their messages say.
pub const CONTENT: &str = "1234";

/// Templates refuse roles and orders that they don't know, so each role gets a chat of its own.
pub fn chats() -> Vec<Chat> {
    let turn = |role: &str| json!({"role": role, "content": CONTENT});
    let (user, assistant) = (turn("user"), turn("assistant"));
    let call =
        json!({"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}});
    let calling =
        json!({"role": "assistant", "content": "", "reasoning_content": "text", "tool_calls": [call]});
    let result = json!({"role": "tool", "content": "text", "name": "f", "tool_call_id": "call12345"});
    let x = json!({"type": "string", "description": "text"});
    let parameters = json!({"type": "object", "properties": {"x": x}, "required": ["x"]});
    let tool = json!({"type": "function", "function": {"name": "f", "description": "text", "parameters": parameters}});

    let conversations = [
        (vec![user.clone(), assistant.clone(), user.clone()], vec![]),
        (vec![turn("system"), user.clone()], vec![]),
        (vec![turn("developer"), user.clone()], vec![]),
        (vec![user.clone(), calling, result, assistant, user], vec![tool]),
    ];
    let mut chats = Vec::new();
    for (messages, tools) in conversations {
        for (add_generation_prompt, thinking) in [(false, true), (true, true), (true, false)] {
            chats.push(Chat {
                messages: messages.clone(),
                tools: tools.clone(),
                add_generation_prompt,
                variables: Map::from_iter([("enable_thinking".to_owned(), thinking.into())]),
                now: jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(jiff::tz::TimeZone::UTC),
            });
        }
    }
    chats
}
