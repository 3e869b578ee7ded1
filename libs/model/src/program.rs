//! A lowered model: its ops in order, the tensors that they name, and the layout of their state.

use std::ops::Range;

use crate::kv_layout::KvLayout;
use crate::layer::{AttentionSpec, Experts};
use crate::ops::{Op, Target};
use crate::tensor::{TensorId, TensorSpec};

pub struct Program {
    pub width: usize,
    pub vocab_size: usize,
    /// The longest sequence that it was lowered for.
    pub context: usize,
    /// The embedding, then each layer's mixer and feed-forward network, then the head.
    pub segments: Vec<Segment>,
    /// In the order in which a token meets them.
    pub tensors: Vec<TensorSpec>,
    pub kv: KvLayout,
}

/// Ops that take nothing but the residual stream and the RoPE angles from those before them, so
/// that they can run on another backend.
#[derive(Clone, Debug)]
pub struct Segment {
    pub ops: Vec<Op>,
}

/// The widest rows that a program's ops put in each buffer.
#[derive(Clone, Copy, Default)]
pub struct BufferWidths {
    pub input: usize,
    pub hidden: usize,
    pub rope: usize,
    /// Zero for a model that makes embeddings.
    pub logits: usize,
    pub experts: Option<Experts>,
    /// The same for the rows that experts work on: what `down` reads, and gate with up.
    pub expert_input: usize,
    pub expert_hidden: usize,
}

impl BufferWidths {
    /// The pairs of a token and one of its experts in a step of `tokens`.
    pub fn routed_rows(&self, tokens: usize) -> usize {
        self.experts.map_or(0, |experts| tokens * experts.used)
    }
}

impl Program {
    pub fn layers(&self) -> usize {
        self.segments.len() / 2 - 1
    }

    /// The indexes of these layers' segments.
    pub fn segments_of(&self, layers: Range<usize>) -> Range<usize> {
        1 + 2 * layers.start..1 + 2 * layers.end
    }

    /// The index of the head's segment.
    pub fn head(&self) -> usize {
        self.segments.len() - 1
    }

    /// `None` if its outputs are embeddings.
    pub fn logit_scale(&self) -> Option<f32> {
        self.segments[self.head()]
            .ops
            .iter()
            .find_map(|op| match op {
                Op::Sample { scale, .. } => Some(*scale),
                _ => None,
            })
    }

    pub fn tensor(&self, id: TensorId) -> &TensorSpec {
        &self.tensors[id.0]
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.segments.iter().flat_map(|segment| &segment.ops)
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.ops().filter_map(|op| match op {
            Op::Attend { attention, .. } => Some(attention),
            _ => None,
        })
    }

    pub fn buffer_widths(&self) -> BufferWidths {
        let mut widths = BufferWidths {
            input: self.width,
            ..BufferWidths::default()
        };
        for op in self.ops() {
            match op {
                Op::RopeAngles(tables) => widths.rope = tables.width(),
                Op::Project(projection) => {
                    widths.input = widths.input.max(projection.cols);
                    if projection.kind.target() == Target::Hidden {
                        widths.hidden = widths.hidden.max(projection.width());
                    }
                }
                Op::Experts(bank) => {
                    widths.experts = Some(bank.experts);
                    widths.expert_input = widths.expert_input.max(bank.activate.width);
                    widths.expert_hidden = widths.expert_hidden.max(bank.activate.hidden_width());
                }
                Op::Sample { .. } => widths.logits = self.vocab_size,
                _ => {}
            }
        }
        widths
    }
}
