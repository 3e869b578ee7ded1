//! The language models of Qwen3-VL, which are Qwen3's.

use jitllm_model::names::{self, FFN_DOWN, FFN_GATE, FFN_UP};

use super::definition::Family;
use super::qwen::{QWEN3, QWEN3_MOE};
use super::rules::{DECODER, EXPERTS};
use crate::Error;
use crate::rename::Rule::{self, Rearranged};
use crate::rename::{Named, Place};
use crate::tensors::SourceTensor;

pub(super) const QWEN3_VL: Family = Family {
    architecture: "qwen3vl",
    model_type: "qwen3_vl_text",
    multimodal_type: Some("qwen3_vl"),
    as_reranker: None,
    defaults: r#"{"max_position_embeddings": 128000, "rope_theta": 500000, "head_dim": 128}"#,
    ..QWEN3
};

pub(super) const QWEN3_VL_MOE: Family = Family {
    architecture: "qwen3vlmoe",
    model_type: "qwen3_vl_moe_text",
    multimodal_type: Some("qwen3_vl_moe"),
    defaults: r#"{"max_position_embeddings": 128000, "rope_theta": 500000}"#,
    checkpoint_tensors: &[STACKED, DECODER, EXPERTS],
    ..QWEN3_MOE
};

const STACKED: &[Rule] = &[
    Rearranged("layers.#.mlp.experts.gate_up_proj", |place, tensor| {
        let shape = [place.layer().ffn.mlp().width, place.spec.width];
        experts(place, &tensor, &[FFN_GATE, FFN_UP], shape)
    }),
    Rearranged("layers.#.mlp.experts.down_proj", |place, tensor| {
        let shape = [place.spec.width, place.layer().ffn.mlp().width];
        experts(place, &tensor, &[FFN_DOWN], shape)
    }),
];

/// The published experts are transposed, and others are not. transformers tells by the shape too.
fn experts(
    place: Place,
    tensor: &SourceTensor,
    parts: &[&str],
    [rows, cols]: [usize; 2],
) -> Result<Named, Error> {
    let count = place.layer().ffn.experts().map_or(0, |own| own.count);
    tensor.check_rows(count)?;
    let all_rows = parts.len() * rows;
    let mut all = Vec::new();
    for expert in 0..count {
        let mut matrix = tensor.entry(expert)?;
        if matrix.check_shape(&[all_rows, cols]).is_err() {
            matrix = matrix.transposed([cols, all_rows])?;
        }
        for (index, part) in parts.iter().enumerate() {
            let name = names::in_expert(place.index, expert, part);
            all.push((name, matrix.rows(index * rows, rows)?));
        }
    }
    Ok(all)
}
