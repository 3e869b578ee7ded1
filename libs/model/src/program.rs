//! A lowered model: its ops in order, the tensors that they name, and the layout of their state.

use std::ops::Range;

use crate::batch::Part;
use crate::kv_layout::KvLayout;
use crate::layer::{AttentionSpec, Experts};
use crate::ops::{AfterPooling, Op, Target};
use crate::rows::{LANES, RowShape};
use crate::tensor::{TensorId, TensorShape, TensorSpec};

pub struct Program {
    pub width: usize,
    pub vocab_size: usize,
    /// The longest sequence that it was lowered for.
    pub context: usize,
    /// The embedding, then each layer's mixer and feed-forward network, then the head.
    pub segments: Vec<Segment>,
    /// Only a tower has these. They run on the CPU.
    pub mergers: Vec<MergerOps>,
    /// In the order in which a token meets them.
    pub tensors: Vec<TensorSpec>,
    pub kv: KvLayout,
}

/// The ops that make one of each token's embeddings, from the stream after a tower's layer.
pub struct MergerOps {
    pub layer: usize,
    /// Zero for the main embedding. Those of the taps follow.
    pub index: usize,
    pub ops: Vec<Op>,
}

/// Ops that take nothing but the residual stream and the token's inputs from those before them,
/// so that they can run on another backend.
#[derive(Clone, Debug)]
pub struct Segment {
    pub ops: Vec<Op>,
    /// The prediction head starts with the embedding, and then runs where the last layer is.
    pub prediction_ops: Vec<Op>,
}

impl Segment {
    pub fn ops_of(&self, part: Part) -> &[Op] {
        match part {
            Part::Model => &self.ops,
            Part::Prediction => &self.prediction_ops,
        }
    }
}

/// The widest rows that a program's ops put in each buffer.
#[derive(Clone, Copy, Default)]
pub struct BufferWidths {
    pub input: usize,
    pub hidden: usize,
    pub side: usize,
    pub token_inputs: usize,
    /// Zero without a prediction head.
    pub states: usize,
    /// Zero for a model that makes embeddings.
    pub logits: usize,
    pub experts: Option<Experts>,
    /// The same for the rows that experts work on: what `down` reads, and gate with up.
    pub expert_input: usize,
    pub expert_hidden: usize,
    /// For matrices that belong to one head: the most heads, and the widest input.
    pub heads: usize,
    pub head_input: usize,
}

impl BufferWidths {
    /// The pairs of a token and one of its experts in a step of `tokens`.
    pub fn routed_rows(&self, tokens: usize) -> usize {
        self.experts.map_or(0, |experts| tokens * experts.used)
    }

    /// The shapes that `hidden` takes in such a step.
    pub fn hidden_shapes(&self, tokens: usize) -> [RowShape; 2] {
        [
            (tokens, self.hidden),
            (self.routed_rows(tokens), self.expert_hidden),
        ]
        .map(|(rows, width)| RowShape { rows, width })
    }

    /// The shapes of inputs that have several rows for a token, one for each expert or head.
    pub fn split_input_shapes(&self, tokens: usize, width: usize) -> [RowShape; 2] {
        let routed = (self.routed_rows(tokens), width.max(self.expert_input));
        [routed, (tokens * self.heads, self.head_input)]
            .map(|(rows, width)| RowShape { rows, width })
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

    /// Whether it runs a prediction head, and so keeps the final state of every row.
    pub fn predicts(&self) -> bool {
        !self.segments[0].prediction_ops.is_empty()
    }

    pub fn tensor(&self, id: TensorId) -> &TensorSpec {
        &self.tensors[id.0]
    }

    /// The size of all tensors that are vectors.
    pub fn vector_bytes(&self) -> usize {
        let bytes = |tensor: &TensorSpec| match tensor.shape {
            TensorShape::Vector(len) => 4 * len,
            TensorShape::Matrix { .. } => 0,
        };
        self.tensors.iter().map(bytes).sum()
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.segments
            .iter()
            .flat_map(|segment| segment.ops.iter().chain(&segment.prediction_ops))
            .chain(self.mergers.iter().flat_map(|merger| &merger.ops))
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
                Op::RopeAngles(tables) => widths.token_inputs = tables.width(),
                Op::EmbedLayers(inputs) => widths.token_inputs = inputs.column + inputs.width,
                Op::Project(projection) | Op::AfterPooling(AfterPooling { projection, .. }) => {
                    widths.input = widths.input.max(projection.cols);
                    match projection.kind.target() {
                        Target::Hidden => widths.hidden = widths.hidden.max(projection.stride),
                        Target::Side => widths.side = widths.side.max(self.width),
                        Target::Output | Target::Logits => {}
                    }
                }
                Op::ProjectHeads(op) => {
                    widths.heads = widths.heads.max(op.from.count);
                    widths.head_input = widths.head_input.max(op.from.len);
                }
                Op::Scan(scan) => widths.side = widths.side.max(scan.spec.tiles() * LANES),

                Op::Experts(bank) => {
                    widths.experts = Some(bank.experts);
                    widths.expert_input = widths.expert_input.max(bank.activate.width);
                    widths.expert_hidden = widths.expert_hidden.max(bank.activate.stride);
                }
                Op::SaveStates => widths.states = self.width,
                Op::Sample { .. } => widths.logits = self.vocab_size,
                _ => {}
            }
        }
        widths
    }
}
