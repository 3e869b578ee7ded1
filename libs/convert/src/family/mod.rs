//! The model families that can be converted. A new one is a description and a row in [`FAMILIES`].

mod rules;

use std::path::Path;

use jitllm_container::{Activation, RopePairing, Traits};
use rules::*;
pub(crate) use rules::{GGUF, Rule, plain_name};

use crate::Error;

pub(crate) struct Family {
    /// GGUF's `general.architecture`. Where families share one, the first is taken.
    pub architecture: &'static str,
    /// `model_type` in config.json.
    pub model_type: &'static str,
    /// transformers' defaults for config.json, where they are not Llama's.
    pub defaults: &'static str,
    /// Llama's keys, each with this family's word for it.
    pub aliases: &'static [(&'static str, &'static str)],
    /// llama.cpp's converter reorders the rows of Q and K for some families only.
    pub gguf_pairing: RopePairing,
    pub has_experts: bool,
    /// Granite's four constant factors.
    pub has_multipliers: bool,
    pub head_norms: bool,
    pub windows: Windows,
    /// Some layers have no RoPE.
    pub skips_rope: bool,
    pub kind: Kind,
    pub checkpoint_tensors: &'static [&'static [Rule]],
    /// Beside those of [`GGUF`].
    pub gguf_tensors: &'static [Rule],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Llama,
    /// Norms after blocks too, and a scaled embedding. A checkpoint stores norms less one.
    Gemma,
    Bert,
    /// A checkpoint's positions start after the padding token's id.
    Roberta,
}

/// Which layers a sliding window is for, unless the model lists them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Windows {
    Never,
    All,
    /// From `max_window_layers` on.
    Later,
    /// All but every sixth or so, and with a RoPE of their own.
    Local,
    Unrotated,
}

const FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL,
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    GEMMA3,
    PHI3,
    GRANITE,
    GRANITE_MOE,
    SMOLLM3,
    BERT,
    DISTILBERT,
    ROBERTA,
    XLM_ROBERTA,
];

const LLAMA: Family = Family {
    architecture: "llama",
    model_type: "llama",
    defaults: "{}",
    aliases: &[],
    gguf_pairing: RopePairing::Adjacent,
    has_experts: false,
    has_multipliers: false,
    head_norms: false,
    windows: Windows::Never,
    skips_rope: false,
    kind: Kind::Llama,
    checkpoint_tensors: &[DECODER, FEED_FORWARD],
    gguf_tensors: &[],
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}"#,
    windows: Windows::All,
    ..LLAMA
};

const MIXTRAL: Family = Family {
    model_type: "mixtral",
    defaults: r#"{"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_position_embeddings": 131072}"#,
    has_experts: true,
    checkpoint_tensors: &[DECODER, EXPERTS],
    ..MISTRAL
};

const QWEN2: Family = Family {
    architecture: "qwen2",
    model_type: "qwen2",
    defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "max_position_embeddings": 32768}"#,
    gguf_pairing: RopePairing::Halves,
    windows: Windows::Later,
    ..LLAMA
};

const QWEN3: Family = Family {
    architecture: "qwen3",
    model_type: "qwen3",
    defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "max_position_embeddings": 32768, "head_dim": 128}"#,
    head_norms: true,
    ..QWEN2
};

const QWEN3_MOE: Family = Family {
    architecture: "qwen3moe",
    model_type: "qwen3_moe",
    defaults: r#"{"use_sliding_window": false, "sliding_window": 4096, "max_position_embeddings": 32768, "norm_topk_prob": false}"#,
    aliases: &[
        ("intermediate_size", "moe_intermediate_size"),
        ("num_local_experts", "num_experts"),
    ],
    has_experts: true,
    windows: Windows::All,
    checkpoint_tensors: &[DECODER, EXPERTS],
    ..QWEN3
};

const GEMMA3: Family = Family {
    architecture: "gemma3",
    model_type: "gemma3_text",
    // The published checkpoints that also take images rely on these.
    defaults: r#"{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096}"#,
    aliases: &[("hidden_act", "hidden_activation")],
    windows: Windows::Local,
    kind: Kind::Gemma,
    checkpoint_tensors: &[GEMMA_NORMS, DECODER, FEED_FORWARD],
    ..QWEN3
};

const PHI3: Family = Family {
    architecture: "phi3",
    model_type: "phi3",
    defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}"#,
    windows: Windows::All,
    gguf_tensors: PHI_GGUF,
    ..QWEN2
};

const GRANITE: Family = Family {
    architecture: "granite",
    model_type: "granite",
    has_multipliers: true,
    ..LLAMA
};

const GRANITE_MOE: Family = Family {
    architecture: "granitemoe",
    model_type: "granitemoe",
    has_experts: true,
    checkpoint_tensors: &[DECODER, EXPERTS],
    ..GRANITE
};

const SMOLLM3: Family = Family {
    architecture: "smollm3",
    model_type: "smollm3",
    defaults: r#"{"use_sliding_window": false, "rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32768}"#,
    windows: Windows::Unrotated,
    skips_rope: true,
    ..LLAMA
};

const BERT: Family = Family {
    architecture: "bert",
    model_type: "bert",
    defaults: r#"{"hidden_act": "gelu", "rms_norm_eps": 1e-12, "max_position_embeddings": 512}"#,
    aliases: &[("rms_norm_eps", "layer_norm_eps")],
    kind: Kind::Bert,
    checkpoint_tensors: &[ENCODER_EMBEDDINGS, BERT_LAYERS],
    gguf_tensors: BERT_GGUF,
    ..LLAMA
};

const DISTILBERT: Family = Family {
    model_type: "distilbert",
    aliases: &[
        ("hidden_size", "dim"),
        ("intermediate_size", "hidden_dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
        ("hidden_act", "activation"),
    ],
    checkpoint_tensors: &[ENCODER_EMBEDDINGS, DISTILBERT_LAYERS],
    ..BERT
};

const ROBERTA: Family = Family {
    model_type: "roberta",
    kind: Kind::Roberta,
    ..BERT
};
const XLM_ROBERTA: Family = Family {
    model_type: "xlm-roberta",
    ..ROBERTA
};

impl Family {
    /// Finds the family whose `key` is `name`.
    pub fn find(
        path: &Path,
        name: &str,
        key: fn(&Self) -> &'static str,
    ) -> Result<&'static Self, Error> {
        FAMILIES
            .iter()
            .find(|family| key(family) == name)
            .ok_or_else(|| {
                let known = Vec::from_iter(std::collections::BTreeSet::from_iter(
                    FAMILIES.iter().map(key),
                ))
                .join(", ");
                Error::refused(
                    path,
                    format!("architecture not supported: {name:?}"),
                    format!("choose a model of one of these: {known}"),
                )
            })
    }

    /// Those that all its models have.
    pub fn traits(&self) -> Traits {
        let (activation, encoder) = match self.kind {
            Kind::Llama => (Activation::Silu, false),
            Kind::Gemma => (Activation::GeluTanh, false),
            Kind::Bert | Kind::Roberta => (Activation::Gelu, true),
        };
        Traits {
            activation,
            encoder,
            head_norms: self.head_norms,
            post_norms: self.kind == Kind::Gemma,
            ..Traits::default()
        }
    }

    pub fn embedding_scale(&self, width: usize) -> f32 {
        if self.kind == Kind::Gemma {
            (width as f32).sqrt()
        } else {
            1.0
        }
    }
}
