//! The markers with which each family structures a reply.

/// The pairs that open and close reasoning.
pub const THINKING_MARKERS: [[&str; 2]; 3] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<|channel>thought", "<channel|>"],
];

pub mod hermes {
    pub const CALL: &str = "<tool_call>";
    pub const CALL_END: &str = "</tool_call>";
}

pub mod mistral {
    pub const CALLS: &str = "[TOOL_CALLS]";
}

pub mod granite {
    pub const RESPONSE: &str = "<response>";
    pub const RESPONSE_END: &str = "</response>";
}

/// Granite 3 opens its calls with the same marker.
pub mod phi {
    pub const CALLS: &str = "<|tool_call|>";
    pub const CALLS_END: &str = "<|/tool_call|>";
}

pub mod minimax {
    pub const CALLS: &str = "<minimax:tool_call>";
    pub const CALLS_END: &str = "</minimax:tool_call>";
}

pub mod deepseek {
    pub const CALLS: &str = "<｜tool▁calls▁begin｜>";
    pub const CALLS_END: &str = "<｜tool▁calls▁end｜>";
    pub const CALL: &str = "<｜tool▁call▁begin｜>";
    pub const CALL_END: &str = "<｜tool▁call▁end｜>";
    pub const SEPARATOR: &str = "<｜tool▁sep｜>";
}

pub mod gemma {
    pub const CALL: &str = "<|tool_call>";
    pub const CALL_END: &str = "<tool_call|>";
    pub const QUOTE: &str = "<|\"|>";
    pub const MODEL_TURN: &str = "<|turn>model\n";
}

pub mod lfm {
    pub const CALLS: &str = "<|tool_call_start|>";
    pub const CALLS_END: &str = "<|tool_call_end|>";
}

pub mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
}

const TOKENS: &[&str] = &[
    hermes::CALL,
    hermes::CALL_END,
    mistral::CALLS,
    "[CALL_ID]",
    "[ARGS]",
    "<|python_tag|>",
    granite::RESPONSE,
    granite::RESPONSE_END,
    phi::CALLS,
    phi::CALLS_END,
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    minimax::CALLS,
    minimax::CALLS_END,
    deepseek::CALLS,
    deepseek::CALLS_END,
    deepseek::CALL,
    deepseek::CALL_END,
    deepseek::SEPARATOR,
    gemma::CALL,
    gemma::CALL_END,
    gemma::QUOTE,
    "<|channel>",
    "<|turn>",
    lfm::CALLS,
    lfm::CALLS_END,
    harmony::START,
    harmony::CHANNEL,
    harmony::CONSTRAIN,
    harmony::MESSAGE,
    harmony::END,
];

/// Whether a control token with this text is part of a reply's structure. Readers and grammars take
/// those as text, so that it does not matter whether a model writes the token or spells it out.
pub fn is_marker(token: &[u8]) -> bool {
    let mut markers = THINKING_MARKERS.as_flattened().iter().chain(TOKENS);
    markers.any(|marker| marker.as_bytes() == token)
}

pub fn has_marker(text: &str) -> bool {
    let mut markers = THINKING_MARKERS.as_flattened().iter().chain(TOKENS);
    markers.any(|marker| text.contains(marker))
}

/// Whether this token ends reasoning or opens calls. A template that gets the reply back may spell
/// what follows in another way, such as `[1, 2]` for `[1,2]`.
pub fn is_fork_marker(token: &[u8]) -> bool {
    let calls = [
        hermes::CALL,
        mistral::CALLS,
        phi::CALLS,
        minimax::CALLS,
        deepseek::CALLS,
        gemma::CALL,
        lfm::CALLS,
    ];
    let closings = THINKING_MARKERS.map(|[_, closing]| closing);
    let mut markers = calls.iter().chain(&closings).chain(&[harmony::END]);
    markers.any(|marker| marker.as_bytes() == token)
}
