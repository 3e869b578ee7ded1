//! The model's tensors by role, as places in the pager's frames.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use jitllm_container::layout::{PANEL_ROWS, panel_bytes, unpack_row};
use jitllm_container::{ModelFile, Tensor, WeightType, names};
use jitllm_cpu::matmul::Product;

use crate::pager::Frames;

#[derive(Clone)]
pub struct Matrix(Tensor);

impl Matrix {
    pub fn ty(&self) -> WeightType {
        self.0.plan.ty
    }

    /// The matrix times `tokens`, with results from `column` on: one product for each page that it spans.
    pub fn products<'a>(
        &'a self,
        frames: &'a Frames,
        tokens: Range<usize>,
        column: usize,
    ) -> impl Iterator<Item = Product<'a>> {
        self.0.segments.iter().scan(column, move |next, segment| {
            let panels = frames.bytes(segment.page, segment.offset, self.0.plan.stored_bytes(segment.rows));
            let column = std::mem::replace(next, *next + segment.rows);
            Some(Product { ty: self.ty(), panels, tokens: tokens.clone(), column })
        })
    }

    /// Decodes one row. `blocks` is scratch.
    pub fn read_row(&self, frames: &Frames, mut row: usize, blocks: &mut Vec<u8>, out: &mut [f32]) {
        let (ty, cols) = (self.ty(), self.0.plan.cols);
        blocks.resize(ty.row_bytes(cols), 0);
        for segment in &self.0.segments {
            if row < segment.rows {
                let len = panel_bytes(ty, cols);
                let panel = frames.bytes(segment.page, segment.offset + row / PANEL_ROWS * len, len);
                unpack_row(ty, panel, row % PANEL_ROWS, blocks);
                return ty.dequantise(blocks, &mut out[..cols]);
            }
            row -= segment.rows;
        }
    }
}

pub struct FeedForward {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

pub struct Layer {
    pub attention_norm: Vec<f32>,
    pub qkv: [Matrix; 3],
    pub output: Matrix,
    pub ffn_norm: Vec<f32>,
    /// Without a router, there is one feed-forward network, and every token takes it.
    pub router: Option<Matrix>,
    pub experts: Vec<FeedForward>,
    /// The types of all gate and up matrices, and of all down matrices. They decide how activations are
    /// rounded, which must not depend on the experts that a batch happens to use.
    pub gate_up_types: BTreeSet<WeightType>,
    pub down_types: BTreeSet<WeightType>,
}

pub struct Weights {
    pub frames: Frames,
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub output_norm: Vec<f32>,
    pub output: Matrix,
}

impl Weights {
    /// Opening `file` has established that all these tensors exist.
    pub fn new(file: &ModelFile, frames: Frames) -> Self {
        let spec = file.spec();
        let tensors: HashMap<_, _> =
            file.tensors().iter().map(|tensor| (tensor.plan.name.as_str(), tensor)).collect();
        let matrix = |name: &str| Matrix(tensors[name].clone());
        let vector = |name: &str| {
            let (Tensor { plan, segments }, mut values) = (tensors[name], vec![0.0; spec.width]);
            plan.ty
                .dequantise(frames.bytes(segments[0].page, segments[0].offset, 4 * plan.cols), &mut values);
            values
        };
        let feed_forward = |name: &dyn Fn(&str) -> String| {
            let [gate, up, down] =
                [names::FFN_GATE, names::FFN_UP, names::FFN_DOWN].map(|part| matrix(&name(part)));
            FeedForward { gate, up, down }
        };
        let layer = |layer| {
            let name = |part: &str| names::in_layer(layer, part);
            let expert = |expert| feed_forward(&|part| names::in_expert(layer, expert, part));
            let experts = match spec.experts {
                Some(experts) => (0..experts.count).map(expert).collect(),
                None => vec![feed_forward(&name)],
            };
            Layer {
                attention_norm: vector(&name(names::ATTN_NORM)),
                qkv: [names::ATTN_Q, names::ATTN_K, names::ATTN_V].map(|part| matrix(&name(part))),
                output: matrix(&name(names::ATTN_OUTPUT)),
                ffn_norm: vector(&name(names::FFN_NORM)),
                router: spec.experts.map(|_| matrix(&name(names::FFN_ROUTER))),
                gate_up_types: experts.iter().flat_map(|expert| [expert.gate.ty(), expert.up.ty()]).collect(),
                down_types: experts.iter().map(|expert| expert.down.ty()).collect(),
                experts,
            }
        };
        Self {
            embedding: matrix(names::EMBEDDING),
            layers: (0..spec.layers).map(layer).collect(),
            output_norm: vector(names::OUTPUT_NORM),
            output: matrix(if spec.tied_output { names::EMBEDDING } else { names::OUTPUT }),
            frames,
        }
    }
}
