//! The ways in which models mark reasoning and tool calls, and how a template reveals which it
//! uses.

use serde_json::Value;

/// The pairs that open and close reasoning.
pub(super) const THINKING_MARKERS: [[&str; 2]; 2] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"]];
pub(super) const HERMES_CALL_END: &str = "</tool_call>";
pub(super) const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
/// The markers that come before or after a call.
pub(super) const AROUND_CALL_MARKERS: [&str; 6] = [
    "<tool_call>",
    HERMES_CALL_END,
    "<|tool_call|>",
    "<|/tool_call|>",
    MISTRAL_CALLS,
    "<|python_tag|>",
];
const WITHIN_CALL_MARKERS: [&str; 2] = ["[CALL_ID]", "[ARGS]"];

/// Whether a control token with this text is part of a reply's structure. Readers and grammars take
/// those as text, so that it does not matter whether a model writes the token or spells it out.
pub fn is_marker(token: &[u8]) -> bool {
    THINKING_MARKERS
        .as_flattened()
        .iter()
        .chain(&AROUND_CALL_MARKERS)
        .chain(&WITHIN_CALL_MARKERS)
        .any(|marker| marker.as_bytes() == token)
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
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, also Qwen's, SmolLM3's and Granite
    /// 4's.
    Hermes,
    /// Qwen3-Coder's
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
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
    /// Recognises the format by the markers in a chat template's source.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text: &str| source.contains(text);
        let writes_key = |key: &str| has(&format!("\"{key}\"")) || has(&format!("\"{key}\\\""));
        if has("<function=") && has("<parameter=") && has("<tool_call>") {
            Some(Self::Xml)
        } else if has(MISTRAL_CALLS) && has("[ARGS]") {
            Some(Self::Mistral)
        } else if has(MISTRAL_CALLS) {
            Some(Self::MistralList)
        } else if has("<|tool_call|>") {
            Some(Self::Granite)
        } else if has("<tool_call>") && writes_key("arguments") && !has("<arg_key>") {
            Some(Self::Hermes)
        } else if has("<|start_header_id|>") && writes_key("parameters") && !has("<function=") {
            Some(Self::Llama)
        } else {
            None
        }
    }

    /// The markers that may begin calls. The first is the usual one.
    pub(super) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>"],
            // These two models often leave out or misspell their first marker.
            Self::Xml => &["<tool_call>", "<function="],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::Llama => &["<|python_tag|>"],
            Self::MistralList | Self::Mistral => &[MISTRAL_CALLS],
        }
    }
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The template knows no reasoning, or has closed it.
    Off,
    /// The model may open it, with these markers.
    May([&'static str; 2]),
    /// The prompt has opened it.
    Open([&'static str; 2]),
}

impl Thinking {
    pub(crate) fn after(prompt: &str, template_source: &str) -> Self {
        let prompt = prompt.trim_end();
        match THINKING_MARKERS
            .into_iter()
            .find(|[open, close]| template_source.contains(open) || template_source.contains(close))
        {
            Some(markers) if prompt.ends_with(markers[0]) => Self::Open(markers),
            Some(markers) if !prompt.ends_with(markers[1]) => Self::May(markers),
            _ => Self::Off,
        }
    }
}
