//! The building block that each well-known family needs, and that no op computes.

/// With the families' names in config.json and in GGUF files.
const LACKING: &[(&str, &[&str])] = &[
    (
        "sparse attention with an indexer",
        &[
            "deepseek_v32",
            "deepseek32",
            "deepseek_v4",
            "deepseek4",
            "glm_moe_dsa",
            "glm-dsa",
            "glm5_next",
            "minimax_m3_vl",
            "minimax-m3",
        ],
    ),
    (
        "soft-capping of attention scores",
        &["gemma2", "grok", "vaultgemma"],
    ),
    ("alternating updates (AltUp)", &["gemma3n", "gemma3n_text"]),
    ("chunked attention", &["llama4", "llama4_text"]),
    (
        "Mamba-1's scan",
        &["mamba", "falcon_mamba", "jamba", "plamo2"],
    ),
    (
        "layers that have only a mixer or only a feed-forward network",
        &[
            "mamba2",
            "nemotron_h",
            "nemotron_h_moe",
            "nemotron-nas",
            "deci",
        ],
    ),
    (
        "attention and Mamba side by side in one layer",
        &["falcon_h1", "falcon-h1"],
    ),
    (
        "a delta rule with a decay for each channel",
        &["kimi_linear", "kimi-linear"],
    ),
    (
        "lightning attention",
        &["minimax", "minimax_text_01", "minimax_m1", "minimax-01"],
    ),
    ("RWKV's time mixing", &["rwkv", "rwkv6", "rwkv7"]),
    ("Griffin's recurrence", &["recurrent_gemma"]),
    (
        "attention and a feed-forward network side by side in one layer",
        &[
            "cohere",
            "cohere2",
            "command-r",
            "falcon",
            "gpt_neox",
            "gptneox",
            "gptj",
            "phi",
            "phi2",
        ],
    ),
    (
        "cross-attention",
        &["t5", "t5gemma", "bart", "whisper", "mllama"],
    ),
    ("ALiBi", &["bloom", "mpt", "jina-bert-v2"]),
    ("relative position biases", &["mpnet", "deberta-v2"]),
    ("the activation xIELU", &["apertus"]),
    ("the squared ReLU", &["nemotron", "arcee", "bitnet"]),
    ("experts that compute nothing", &["longcat_flash"]),
    (
        "decoding by diffusion",
        &["llada", "dream", "diffusion_gemma"],
    ),
];

pub(super) fn building_block(family: &str) -> Option<&'static str> {
    let entry = LACKING
        .iter()
        .find(|(_, families)| families.contains(&family));
    entry.map(|(block, _)| *block)
}
