//! Finds out in which fields a template reads an earlier reply, and moves its parts there.

use serde_json::{Value, json};

use super::jinja::python_json;
use super::probe_chats::{self, NEEDLE, call_turn, result_turn, tool};
use crate::prompt::Chat;
use crate::reply::THINKING_MARKERS;

/// Every API's reasoning arrives under this key.
const REASONING: &str = "reasoning_content";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum ReasoningPlace {
    /// The template reads `REASONING`, or no reasoning at all.
    #[default]
    Usual,
    Key(&'static str),
    /// Mistral's templates read a part of the type `thinking` in the content.
    ContentPart,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyShape {
    /// DeepSeek's templates read a call's arguments as the text of their JSON.
    arguments_as_text: bool,
    /// Their first versions write calls only if the turn's content is null.
    null_content: bool,
    reasoning: ReasoningPlace,
    /// gpt-oss's template takes text beside a call for reasoning, and refuses a turn with both.
    content_joins_reasoning: bool,
}

impl ReplyShape {
    /// `render` returns `None` if the template refuses a chat.
    pub fn detect(render: &impl Fn(&Chat) -> Option<String>) -> Self {
        let rendered = |shape: &Self, reply: &Value| {
            let user = json!({"role": "user", "content": "a"});
            let messages = vec![user, reply.clone(), result_turn("c")];
            let mut chat = probe_chats::chat(messages, vec![tool("f")]);
            shape.apply(&mut chat);
            render(&chat)
        };
        let shows = |shape: &Self, reply: &Value| {
            rendered(shape, reply).is_some_and(|text| text.contains(NEEDLE))
        };
        let shape = [(false, false), (true, false), (false, true), (true, true)]
            .into_iter()
            .map(|(arguments_as_text, null_content)| Self {
                arguments_as_text,
                null_content,
                ..Self::default()
            })
            .find(|shape| shows(shape, &call_turn(&[NEEDLE])))
            .unwrap_or_default();

        let mut reply = call_turn(&["c"]);
        reply[REASONING] = NEEDLE.into();
        let shows_reasoning = |shape: &Self| match shape.reasoning {
            // Some templates print any list of parts as JSON, which is no use to the model.
            ReasoningPlace::ContentPart => rendered(shape, &reply).is_some_and(|text| {
                THINKING_MARKERS
                    .iter()
                    .any(|[open, _]| text.contains(&[open, NEEDLE].concat()))
            }),
            _ => shows(shape, &reply),
        };
        let places = [
            ReasoningPlace::Usual,
            ReasoningPlace::Key("thinking"),
            ReasoningPlace::Key("reasoning"),
            ReasoningPlace::Key("thought"),
            ReasoningPlace::ContentPart,
        ];
        let mut shapes = places
            .into_iter()
            .map(|reasoning| Self { reasoning, ..shape });
        let Some(shape) = shapes.find(shows_reasoning) else {
            return shape;
        };
        reply["content"] = "b".into();
        Self {
            content_joins_reasoning: rendered(&shape, &reply).is_none(),
            ..shape
        }
    }

    /// This comes after all other changes, since `content` may be no string afterwards.
    pub fn apply(&self, chat: &mut Chat) {
        for mut message in std::mem::take(&mut chat.messages) {
            if message["role"] == "assistant" {
                self.place_reasoning(&mut message);
                chat.messages.extend(self.shape_calls(&mut message));
            }
            chat.messages.push(message);
        }
    }

    fn place_reasoning(&self, message: &mut Value) {
        let Some(mut reasoning) = message[REASONING].as_str().map(str::to_owned) else {
            return;
        };
        let content = message["content"].as_str().unwrap_or_default();
        let has_both = !reasoning.is_empty() && !content.is_empty();
        if self.content_joins_reasoning && has_both && message["tool_calls"].is_array() {
            reasoning = format!("{reasoning}\n\n{content}");
            message["content"] = "".into();
            message[REASONING] = reasoning.as_str().into();
        }
        match self.reasoning {
            ReasoningPlace::Key(key) => message[key] = reasoning.into(),
            ReasoningPlace::ContentPart if !reasoning.is_empty() => {
                message["content"] = json!([
                    {"type": "thinking", "thinking": reasoning},
                    {"type": "text", "text": message["content"]},
                ]);
            }
            _ => {}
        }
    }

    /// Returns a turn for the message's text, if that cannot stay beside its calls.
    fn shape_calls(&self, message: &mut Value) -> Option<Value> {
        let calls = message.get_mut("tool_calls")?.as_array_mut()?;
        for call in calls.iter_mut().filter(|_| self.arguments_as_text) {
            if let Some(arguments) = call
                .pointer_mut("/function/arguments")
                .filter(|json| !json.is_string())
            {
                *arguments = python_json(arguments).into();
            }
        }
        let content = self.null_content.then(|| message["content"].take())?;
        (content != "").then(|| json!({"role": "assistant", "content": content}))
    }
}
