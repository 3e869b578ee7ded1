//! Finds the pre-tokenizer of a GGUF's byte-level vocabulary, also where the file does not name it.

use crate::Error;
use crate::gguf_keys::metadata::Metadata;

const KEY: &str = "tokenizer.ggml.pre";

/// Ollama's files leave the key out, or write `default` for any tokenizer that it does not know.
pub(super) fn read<'a>(metadata: &'a Metadata, tokens: &[String]) -> Result<&'a str, Error> {
    let architecture = metadata.get("general.architecture")?.unwrap_or_default();
    let stated = metadata.get::<&str>(KEY)?.filter(|name| !name.is_empty());
    match stated {
        // SmolLM3 has Llama 3's tokenizer, which llama.cpp's converter takes for a relative that
        // splits known words.
        Some("smaug-bpe") if architecture == "smollm3" => Ok("llama-bpe"),
        Some(name) if name != "default" => Ok(name),
        _ => infer(architecture, tokens).or(stated).ok_or_else(|| {
            Error::refused(
                &metadata.path,
                format!(
                    "it has no {KEY}, and {architecture:?} models differ in how they split text"
                ),
                "use a GGUF from llama.cpp's converter, or the model's safetensors release",
            )
        }),
    }
}

/// Where models of one architecture have different tokenizers, a token's id tells them apart.
fn infer(architecture: &str, tokens: &[String]) -> Option<&'static str> {
    let has = |id: usize, text: &str| tokens.get(id).is_some_and(|token| token == text);
    let has_anywhere = |text: &str| tokens.iter().any(|token| token == text);
    Some(match architecture {
        "qwen2" | "qwen2moe" | "qwen3" | "qwen3moe" | "qwen3next" | "qwen3vl" | "qwen3vlmoe" => {
            "qwen2"
        }
        "qwen35" | "qwen35moe" => "qwen35",
        "gpt-oss" | "gptoss" => "gpt-4o",
        "glm4" | "glm4moe" | "glm4moelite" => "glm4",
        "minimax-m2" => "minimax-m2",
        "mistral3" => "tekken",
        "lfm2" | "lfm2moe" => "lfm2",
        "smollm3" => "llama-bpe",
        "olmo2" | "olmo3" => "dbrx",
        "gpt2" => "gpt-2",
        "deepseek2" if has_anywhere("[gMASK]") => "glm4",
        "deepseek2" if has(128_803, "<｜User｜>") => "deepseek-v3",
        "llama" if has(128_000, "<|begin_of_text|>") => "llama-bpe",
        "llama" if has(3, "[INST]") && has(999, "<SPECIAL_999>") => "tekken",
        "granite" | "granitemoe" | "granitehybrid" if has(100_257, "<|end_of_text|>") => "dbrx",
        "granite" | "granitemoe" | "granitehybrid" if has(1, "<fim_prefix>") => "refact",
        "phi3" if has(100_257, "<|endoftext|>") => "dbrx",
        "phi3" if has(199_999, "<|endoftext|>") => "gpt-4o",
        _ => return None,
    })
}
