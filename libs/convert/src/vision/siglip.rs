//! SigLIP's encoder, which every tower is described against.

use std::path::Path;

use jitllm_model::names::*;
use jitllm_model::*;

use crate::Error;
use crate::rename::Rule::{self, Layer, Model};
use crate::tensors::{SourceTensor, SourceTensors};

pub(super) const PATCH_NORM: &str = "merger.0.patch_norm.weight";
pub(super) const MERGED_NORM: &str = "merger.0.norm.weight";
pub(super) const MERGER_OUTPUT: &str = "merger.0.output.weight";

pub(super) const CHECKPOINT: &[Rule] = &[
    Model("embeddings.patch_embedding", tower::PATCHES),
    Model("embeddings.position_embedding", POSITIONS),
    Model("post_layernorm", PATCH_NORM),
    Layer("encoder.layers.#.layer_norm1", ATTN_NORM),
    Layer("encoder.layers.#.self_attn.q_proj", ATTN_Q),
    Layer("encoder.layers.#.self_attn.k_proj", ATTN_K),
    Layer("encoder.layers.#.self_attn.v_proj", ATTN_V),
    Layer("encoder.layers.#.self_attn.out_proj", ATTN_OUTPUT),
    Layer("encoder.layers.#.layer_norm2", FFN_NORM),
    Layer("encoder.layers.#.mlp.fc1", FFN_UP),
    Layer("encoder.layers.#.mlp.fc2", FFN_DOWN),
];

pub(super) struct Shape {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub patch_size: usize,
    /// The side of the images that it was trained on, in pixels.
    pub image_size: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// Each patch becomes a token, by way of a norm and one matrix.
pub(super) fn tower(path: &Path, shape: &Shape) -> Result<TowerSpec, Error> {
    ModelSpec::check_layer_count(shape.layers).map_err(|why| Error::invalid(path, &why))?;
    let attention = AttentionSpec {
        mask: Mask::Bidirectional,
        rope: None,
        biases: AttentionBiases {
            query: true,
            key: true,
            value: true,
            output: true,
        },
        ..AttentionSpec::plain(shape.heads, shape.heads, shape.width / shape.heads.max(1))
    };
    let layer = LayerSpec {
        mixer: Mixer::Attention(attention),
        ffn: FeedForward::Dense(MlpSpec {
            width: shape.ffn_width,
            activation: shape.activation,
            gated: false,
            biases: MlpBiases {
                gate: false,
                up: true,
                down: true,
            },
        }),
        norms: Norms {
            kind: NormKind::Layer,
            placement: NormPlacement::Input,
            epsilon: shape.epsilon,
        },
        output_scale: None,
    };
    Ok(TowerSpec {
        width: shape.width,
        patch_size: shape.patch_size,
        mean: shape.mean,
        deviation: shape.deviation,
        has_patch_bias: true,
        positions: PatchPositions::Grid {
            side: shape.image_size / shape.patch_size.max(1),
        },
        rope_theta: None,
        layers: vec![layer; shape.layers],
        limits: Vec::new(),
        merge_size: 1,
        merger: Merger {
            patch_norm: Some(NormKind::Layer),
            joining: Joining::Concatenated,
            is_standardised: false,
            norm: None,
            epsilon: shape.epsilon,
            activation: None,
            has_biases: false,
        },
        taps: Vec::new(),
    })
}

pub(super) fn use_rope(tower: &mut TowerSpec, theta: f32) {
    tower.rope_theta = Some(theta);
    for attention in tower.layers.iter_mut().filter_map(LayerSpec::attention_mut) {
        attention.rope = Some(0);
    }
}

pub(super) fn rename(
    tower: &TowerSpec,
    rules: &[&[Rule]],
    tensors: impl IntoIterator<Item = (String, SourceTensor)>,
) -> Result<SourceTensors, Error> {
    crate::rename::rename(&tower.as_encoder(), rules, tensors)
}
