//! Phi-3 and Phi-4: Llamas whose files fuse their matrices.

use jitllm_model::RopePairing;

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::GATE_UP;
use crate::rename::Rule;

pub(super) const PHI3: Family = Family {
    architecture: "phi3",
    model_type: "phi3",
    defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}"#,
    sliding_layers: Some(|_, _, _| Ok(true)),
    gguf_pairing: RopePairing::Halves,
    gguf_tensors: &[Rule::Fused("blk.#.ffn_up", GATE_UP)],
    ..LLAMA
};
