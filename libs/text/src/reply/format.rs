//! The ways in which models write tool calls, and how a template reveals which it uses.

use serde_json::Value;

use super::markers::{deepseek, gemma, harmony, hermes, lfm, minimax, mistral, phi};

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
    /// Qwen3-Coder's and Qwen3.5's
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
    /// `<|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>`
    Phi,
    /// `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`. Before
    /// GLM-4.7, each element has a line of its own.
    Glm { breaks_lines: bool },
    /// `<minimax:tool_call><invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>`
    MiniMax,
    /// `<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME`, and the arguments in a Markdown fence.
    DeepSeekV3,
    /// `<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>`
    DeepSeekV31,
    /// `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|>`
    Gemma,
    /// LFM2's `<|tool_call_start|>[NAME(KEY="TEXT")]<|tool_call_end|>`
    Pythonic,
    /// gpt-oss's `<|channel|>commentary to=functions.NAME<|message|>{...}`
    Harmony,
}

/// What stands around a tool's name, in formats that have it outside of JSON.
pub(super) struct CallHead {
    pub before_name: &'static str,
    pub after_name: &'static str,
    /// The arguments must start with one of these, if there are any.
    pub arguments: &'static [&'static str],
}

impl CallFormat {
    /// Recognises the format by the markers in a chat template's source.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text: &str| source.contains(text);
        let writes_key = |key: &str| has(&format!("\"{key}\"")) || has(&format!("\"{key}\\\""));
        let format = if has(harmony::CHANNEL) && has(harmony::MESSAGE) {
            Self::Harmony
        } else if has(gemma::CALL) {
            Self::Gemma
        } else if has(minimax::CALLS) {
            Self::MiniMax
        } else if has(deepseek::CALL) && has("```json") {
            Self::DeepSeekV3
        } else if has(deepseek::CALL) {
            Self::DeepSeekV31
        } else if has(lfm::CALLS) || has("<|tool_list_start|>") || has("List of tools: [") {
            // Most of LFM2's templates list the tools, and never write a call.
            Self::Pythonic
        } else if has("<function=") && has("<parameter=") && has(hermes::CALL) {
            Self::Xml
        } else if has(hermes::CALL) && has("<arg_key>") {
            let breaks_lines = has("</arg_key>\n") || has("</arg_key>\\n");
            Self::Glm { breaks_lines }
        } else if has(mistral::CALLS) && has("[ARGS]") {
            Self::Mistral
        } else if has(mistral::CALLS) {
            Self::MistralList
        } else if has("<|/tool|>") {
            Self::Phi
        } else if has(phi::CALLS) {
            Self::Granite
        } else if has(hermes::CALL) && writes_key("arguments") {
            Self::Hermes
        } else if has("<|start_header_id|>") && writes_key("parameters") && !has("<function=") {
            Self::Llama
        } else {
            return None;
        };
        Some(format)
    }

    /// The markers that may begin calls. The first is the usual one.
    pub(super) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Glm { .. } => &[hermes::CALL],
            // These two models often leave out or misspell their first marker.
            Self::Xml => &[hermes::CALL, "<function="],
            Self::Granite => &[phi::CALLS, hermes::CALL],
            Self::Phi => &[phi::CALLS],
            Self::Llama => &["<|python_tag|>"],
            Self::MistralList | Self::Mistral => &[mistral::CALLS],
            Self::MiniMax => &[minimax::CALLS],
            Self::DeepSeekV3 | Self::DeepSeekV31 => &[deepseek::CALLS],
            Self::Gemma => &[gemma::CALL],
            Self::Pythonic => &[lfm::CALLS],
            Self::Harmony => &[harmony::CHANNEL],
        }
    }

    /// The marker after which the reply is content again.
    pub(super) fn closer(self) -> &'static str {
        match self {
            Self::Phi => phi::CALLS_END,
            Self::MiniMax => minimax::CALLS_END,
            Self::DeepSeekV3 | Self::DeepSeekV31 => deepseek::CALLS_END,
            Self::Gemma => gemma::CALL_END,
            Self::Pythonic => lfm::CALLS_END,
            _ => hermes::CALL_END,
        }
    }

    /// Further markers that may stand between calls.
    pub(super) fn separators(self) -> &'static [&'static str] {
        match self {
            Self::DeepSeekV3 | Self::DeepSeekV31 => &[deepseek::CALL, deepseek::CALL_END, "```"],
            Self::Granite => &[phi::CALLS_END],
            _ => &[],
        }
    }

    pub(super) fn head(self) -> Option<CallHead> {
        let (before_name, after_name, arguments): (_, _, &[_]) = match self {
            // Models that are asked for Hermes's format sometimes answer in Qwen3-Coder's.
            Self::Xml | Self::Hermes => ("<function=", ">", &[]),
            Self::MiniMax => ("<invoke name=", ">", &[]),
            Self::Glm { .. } => ("", "", &["<arg_key>", hermes::CALL_END]),
            Self::DeepSeekV3 => ("function<｜tool▁sep｜>", "```json", &["{"]),
            Self::DeepSeekV31 => ("", deepseek::SEPARATOR, &["{"]),
            Self::Gemma => ("call:", "", &["{"]),
            Self::Pythonic => ("", "", &["("]),
            _ => return None,
        };
        Some(CallHead {
            before_name,
            after_name,
            arguments,
        })
    }
}
