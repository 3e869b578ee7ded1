//! A chat reply's structure: reasoning, content and tool calls, each in the model's own spelling.

mod grammar;
mod json_scan;
mod reader;
mod xml;

pub use grammar::Demand;
pub use reader::{Fragment, ReplyReader};
use serde_json::Value;

/// What opens and closes reasoning.
const THOUGHT_MARKS: [[&str; 2]; 2] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"]];
const CALL_MARKS: [&str; 8] = [
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|/tool_call|>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "[CALL_ID]",
    "[ARGS]",
];

/// Whether a control token with this text is part of a reply's structure. Readers and grammars take those as text,
/// so that it does not matter whether a model writes the token or spells it out.
pub fn is_marker(token: &[u8]) -> bool {
    THOUGHT_MARKS
        .as_flattened()
        .iter()
        .chain(&CALL_MARKS)
        .any(|mark| mark.as_bytes() == token)
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    /// Whether calls must follow it even when none is forced.
    pub strict: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, also Qwen's, SmolLM3's and Granite 4's.
    Hermes,
    /// Qwen3-Coder's `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
    Xml,
    /// `{"name": ..., "parameters": ...}` as the whole reply.
    Llama,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}]`
    MistralList,
    /// `[TOOL_CALLS]NAME[ARGS]{...}`
    Mistral,
    /// `<|tool_call|>[{"name": ..., "arguments": ...}]`
    Granite,
}

impl CallFormat {
    /// By what a chat template writes or asks for.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text: &str| source.contains(text);
        let writes_key = |key: &str| has(&format!("\"{key}\"")) || has(&format!("\"{key}\\\""));
        [
            (
                has("<function=") && has("<parameter=") && has("<tool_call>"),
                Self::Xml,
            ),
            (has("[TOOL_CALLS]") && has("[ARGS]"), Self::Mistral),
            (has("[TOOL_CALLS]"), Self::MistralList),
            (has("<|tool_call|>"), Self::Granite),
            (
                has("<tool_call>") && writes_key("arguments") && !has("<arg_key>"),
                Self::Hermes,
            ),
            (
                has("<|start_header_id|>") && writes_key("parameters") && !has("<function="),
                Self::Llama,
            ),
        ]
        .into_iter()
        .find_map(|(matches, format)| matches.then_some(format))
    }

    /// What may begin calls. The first is the usual one.
    fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>"],
            // These two models often leave out or misspell their first marker.
            Self::Xml => &["<tool_call>", "<function="],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::Llama => &["<|python_tag|>"],
            Self::MistralList | Self::Mistral => &["[TOOL_CALLS]"],
        }
    }
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The template knows no reasoning, or has closed it.
    Off,
    /// The model may open it, with these marks.
    May([&'static str; 2]),
    /// The prompt has opened it.
    Open([&'static str; 2]),
}

impl Thinking {
    pub(crate) fn after(prompt: &str, template_source: &str) -> Self {
        let prompt = prompt.trim_end();
        match THOUGHT_MARKS
            .into_iter()
            .find(|[open, close]| template_source.contains(open) || template_source.contains(close))
        {
            Some(marks) if prompt.ends_with(marks[0]) => Self::Open(marks),
            Some(marks) if !prompt.ends_with(marks[1]) => Self::May(marks),
            _ => Self::Off,
        }
    }
}
