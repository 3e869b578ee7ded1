//! Finds out what a chat template can render, by trying it on small chats.

use serde_json::{Value, json};

use super::probe_chats::{self, NEEDLE, call_turn, result_turn, tool};
use super::reply_shape::ReplyShape;
use crate::prompt::Chat;
use crate::reply::CallFormat;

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
    /// Tools as JSON text in the system turn's field `tools`, where Phi-4-mini's template looks.
    pub system_turn_tools: bool,
    pub tools_without_description: bool,
    pub tool_calls: bool,
    pub parallel_tool_calls: bool,
    pub tool_results: bool,
    /// Reasoning is switched by the variable `thinking`, and not by `enable_thinking`.
    pub thinking_variable: bool,
    /// The prompt tells the model its `reasoning_effort`.
    pub effort_variable: bool,
    pub call_format: Option<CallFormat>,
    pub reply_shape: ReplyShape,
}

impl Capabilities {
    /// `render` returns `None` if the template refuses a chat.
    pub fn detect(source: &str, render: impl Fn(&Chat) -> Option<String>) -> Self {
        let reply_shape = ReplyShape::detect(&render);
        let render = |chat: &Chat| {
            let mut chat = chat.clone();
            reply_shape.apply(&mut chat);
            render(&chat)
        };
        let turn = |role: &str, content: &str| json!({"role": role, "content": content});
        let user = || turn("user", "a");
        let system = || turn("system", NEEDLE);
        let has_needle = |chat: &Chat| render(chat).is_some_and(|text| text.contains(NEEDLE));
        let shows = |messages: &[Value]| has_needle(&probe_chats::chat(messages.to_vec(), vec![]));
        let shows_with_tool =
            |messages: &[Value]| has_needle(&probe_chats::chat(messages.to_vec(), vec![tool("f")]));
        // Some templates render calls and results only when the chat has tools.
        let shows_calls = |arguments: &[&str], result: &str| {
            let mut messages = vec![user(), call_turn(arguments)];
            messages.extend(vec![result_turn(result); arguments.len()]);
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
        let system_and_result = [system(), user(), call_turn(&["c"]), result_turn("c")];
        let user_after_result = [
            user(),
            call_turn(&["c"]),
            result_turn("c"),
            turn("user", NEEDLE),
        ];
        let tool_results = shows_calls(&["c"], NEEDLE);
        let system_with_tools = json!({"role": "system", "content": "s", "tools": NEEDLE});
        let parameters = tool("f")["function"]["parameters"].take();
        let undescribed =
            json!({"type": "function", "function": {"name": NEEDLE, "parameters": parameters}});
        let differs_by = |variable: &str, values: [Value; 2]| {
            let [first, second] = values.map(|value| {
                let mut chat = probe_chats::chat(vec![user()], vec![]);
                chat.variables.insert(variable.into(), value);
                render(&chat)
            });
            first != second
        };
        let is_switched_by = |variable| differs_by(variable, [false.into(), true.into()]);
        Self {
            system_turn_first: shows(&[system(), user()]),
            system_turn_later,
            system_turn_with_results: !tool_results || shows_with_tool(&system_and_result),
            consecutive_user_turns: shows(&two_users) || shows_with_tool(&two_users),
            user_turn_after_result: shows_with_tool(&user_after_result),
            tools: has_needle(&probe_chats::chat(vec![user()], vec![tool(NEEDLE)])),
            xml_tools: has_needle(&with_xml_tools),
            system_turn_tools: shows(&[system_with_tools, user()]),
            tools_without_description: has_needle(&probe_chats::chat(
                vec![user()],
                vec![undescribed],
            )),
            tool_calls: shows_calls(&[NEEDLE], "c"),
            // gpt-oss's template drops all calls but the first without a word.
            parallel_tool_calls: shows_calls(&["c", NEEDLE], "c"),
            tool_results,
            thinking_variable: is_switched_by("thinking") && !is_switched_by("enable_thinking"),
            effort_variable: differs_by("reasoning_effort", ["low".into(), "high".into()]),
            call_format: CallFormat::of_template(source),
            reply_shape,
        }
    }
}
