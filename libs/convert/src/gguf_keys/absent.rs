//! What stands in for a GGUF key that a file lacks, as many of Ollama's do.

use super::metadata::Value::{self, Bool, Float};

/// Keys, each with the name that Ollama has had for it.
const ALIASES: &[(&str, &str)] = &[
    ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"),
    ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    (
        "rope.scaling.yarn_log_multiplier",
        "rope.scaling.mscale_all_dim",
    ),
    ("attention.temperature_scale", "rope.scaling_beta"),
];

/// An architecture has a default only where all its published models agree, or where the key is
/// younger than the files that lack it. A wrong one would make a model worse without any error.
const DEFAULTS: &[(&[&str], &str, Value)] = &[
    (
        &["llama", "phi3", "bert", "granitehybrid"],
        "rope.freq_base",
        Float(1e4),
    ),
    (
        &["gemma3", "gemma4", "gemma-embedding", "lfm2", "lfm2moe"],
        "rope.freq_base",
        Float(1e6),
    ),
    (&["gpt-oss"], "rope.freq_base", Float(150_000.0)),
    (&["modern-bert"], "rope.freq_base", Float(160_000.0)),
    (
        &["gemma3", "gemma4", "gemma-embedding", "modern-bert"],
        "rope.freq_base_swa",
        Float(1e4),
    ),
    (
        &["modern-bert"],
        "attention.layer_norm_epsilon",
        Float(1e-5),
    ),
    (&["gpt-oss"], "rope.scaling.yarn_truncate", Bool(false)),
    (
        &[
            "gemma3",
            "gemma4",
            "qwen3",
            "qwen3moe",
            "qwen3next",
            "qwen35",
            "qwen35moe",
        ],
        "attention.layer_norm_rms_epsilon",
        Float(1e-6),
    ),
    (
        &["gpt-oss", "mistral3", "lfm2", "lfm2moe", "glm4moe", "phi3"],
        "attention.layer_norm_rms_epsilon",
        Float(1e-5),
    ),
];

pub(super) fn alias(key: &str) -> Option<&'static str> {
    ALIASES
        .iter()
        .find(|(own, _)| *own == key)
        .map(|(_, alias)| *alias)
}

pub(super) fn default(
    architecture: &str,
    is_byte_level: bool,
    key: &str,
) -> Option<&'static Value> {
    // Llama 3 and Phi-4 came with such vocabularies, and with other bases.
    if is_byte_level && key == "rope.freq_base" && ["llama", "phi3"].contains(&architecture) {
        return None;
    }
    let applies = |(architectures, own, _): &&(&[&str], &str, Value)| {
        *own == key && architectures.contains(&architecture)
    };
    DEFAULTS.iter().find(applies).map(|(_, _, value)| value)
}
