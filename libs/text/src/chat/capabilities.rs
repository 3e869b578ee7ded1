//! Finds out what a chat template can render, by trying it on small chats.

use serde_json::{Value, json};

use super::probe_chats::{self, call_turn, result_turn, tool};
use crate::prompt::Chat;
use crate::reply::CallFormat;

/// A word that no template writes by itself. If it is in the output, the part that held it was
/// rendered.
const NEEDLE: &str = "zq7431";

/// Each flag says that the template renders that kind of content, and neither drops nor refuses it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub system_turn_first: bool,
    /// A system turn in the middle of a chat, and in its place.
    pub system_turn_later: bool,
    /// A system turn in a chat that ends with a tool's result. Mistral Nemo's template writes it
    /// only into a last turn that is the user's.
    pub system_turn_with_results: bool,
    pub consecutive_user_turns: bool,
    pub user_turn_after_result: bool,
    pub tools: bool,
    /// Tools in the variable `xml_tools`, which is the only place where SmolLM3's first template
    /// looks.
    pub xml_tools: bool,
    pub tool_calls: bool,
    pub parallel_tool_calls: bool,
    pub tool_results: bool,
    pub call_format: Option<CallFormat>,
}

impl Capabilities {
    /// `render` returns `None` if the template refuses a chat.
    pub fn detect(source: &str, render: impl Fn(&Chat) -> Option<String>) -> Self {
        let turn = |role: &str, content: &str| json!({"role": role, "content": content});
        let user = || turn("user", "a");
        let system = || turn("system", NEEDLE);
        let has_needle = |chat: &Chat| render(chat).is_some_and(|text| text.contains(NEEDLE));
        let shows = |messages: &[Value]| has_needle(&probe_chats::chat(messages.to_vec(), vec![]));
        let shows_with_tool =
            |messages: &[Value]| has_needle(&probe_chats::chat(messages.to_vec(), vec![tool("f")]));
        // Some templates render calls and results only when the chat has tools.
        let shows_calls = |argument: &str, count: usize, result: &str| {
            let mut messages = vec![user(), call_turn(argument, count)];
            messages.extend(vec![result_turn(result); count]);
            shows(&messages) || shows_with_tool(&messages[..3])
        };

        let late_system = vec![
            turn("system", "s"),
            user(),
            turn("assistant", "zq0"),
            system(),
            user(),
            turn("assistant", "b"),
        ];
        let system_turn_later =
            render(&probe_chats::chat(late_system, vec![])).is_some_and(|text| {
                text.split_once("zq0")
                    .is_some_and(|(_, later)| later.contains(NEEDLE))
            });
        let mut with_xml_tools = probe_chats::chat(vec![user()], vec![]);
        with_xml_tools
            .variables
            .insert("xml_tools".into(), json!([tool(NEEDLE)]));
        let two_users = [user(), turn("user", NEEDLE)];
        let system_and_result = [system(), user(), call_turn("c", 1), result_turn("c")];
        let user_after_result = [
            user(),
            call_turn("c", 1),
            result_turn("c"),
            turn("user", NEEDLE),
        ];
        let tool_results = shows_calls("c", 1, NEEDLE);
        Self {
            system_turn_first: shows(&[system(), user()]),
            system_turn_later,
            system_turn_with_results: !tool_results || shows_with_tool(&system_and_result),
            consecutive_user_turns: shows(&two_users) || shows_with_tool(&two_users),
            user_turn_after_result: shows_with_tool(&user_after_result),
            tools: has_needle(&probe_chats::chat(vec![user()], vec![tool(NEEDLE)])),
            xml_tools: has_needle(&with_xml_tools),
            tool_calls: shows_calls(NEEDLE, 1, "c"),
            parallel_tool_calls: shows_calls(NEEDLE, 2, "c"),
            tool_results,
            call_format: CallFormat::of_template(source),
        }
    }
}
