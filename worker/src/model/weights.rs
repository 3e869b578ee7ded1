//! The model's tensors by role, as places in the pager's frames.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use jitllm_container::layout::{PANEL_ROWS, panel_bytes, unpack_row};
use jitllm_container::{ModelFile, Segment, Tensor, WeightType, names};
use jitllm_cpu::matmul::Product;

use crate::Error;
use crate::pager::{Frames, Lease};

#[derive(Clone)]
pub struct Matrix(Tensor);

impl Matrix {
    pub fn ty(&self) -> WeightType {
        self.0.plan.ty
    }

    pub fn first_page(&self) -> usize {
        self.0.segments[0].page
    }

    /// A piece for each page that the matrix spans.
    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        self.0.segments.iter().scan(0, |next, &segment| {
            Some(Piece { tensor: &self.0, segment, first_row: std::mem::replace(next, *next + segment.rows) })
        })
    }

    /// The matrix times some rows of the input, with results from `row` and `column` on.
    pub fn times(&self, tokens: Range<usize>, row: usize, column: usize) -> impl Iterator<Item = Task<'_>> {
        self.pieces().map(move |piece| Task {
            tokens: tokens.clone(),
            row,
            column: column + piece.first_row,
            piece,
        })
    }
}

/// Consecutive rows of a matrix, in one page.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    tensor: &'a Tensor,
    segment: Segment,
    first_row: usize,
}

impl Piece<'_> {
    pub fn page(&self) -> usize {
        self.segment.page
    }

    pub fn has_row(&self, row: usize) -> bool {
        (self.first_row..self.first_row + self.segment.rows).contains(&row)
    }

    pub fn bytes<'a>(&self, lease: &'a Lease) -> &'a [u8] {
        lease.bytes(self.segment.page, self.segment.offset, self.tensor.plan.stored_bytes(self.segment.rows))
    }

    /// Decodes a row of the matrix from this piece's bytes.
    pub fn read_row(&self, bytes: &[u8], row: usize, out: &mut [f32]) {
        let (ty, cols, row) = (self.tensor.plan.ty, self.tensor.plan.cols, row - self.first_row);
        let mut blocks = vec![0; ty.row_bytes(cols)];
        unpack_row(ty, &bytes[row / PANEL_ROWS * panel_bytes(ty, cols)..], row % PANEL_ROWS, &mut blocks);
        ty.dequantise(&blocks, &mut out[..cols]);
    }
}

/// A [`Product`] whose weights are not leased yet.
pub struct Task<'a> {
    pub piece: Piece<'a>,
    tokens: Range<usize>,
    row: usize,
    column: usize,
}

impl Task<'_> {
    pub fn product<'a>(&self, lease: &'a Lease) -> Product<'a> {
        let Self { piece, row, column, .. } = *self;
        Product {
            ty: piece.tensor.plan.ty,
            panels: piece.bytes(lease),
            tokens: self.tokens.clone(),
            row,
            column,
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
    tensors: HashMap<String, Tensor>,
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub output_norm: Vec<f32>,
    pub output: Matrix,
}

impl Weights {
    /// Opening `file` has established that all these tensors exist.
    pub fn new(file: &ModelFile, frames: Frames) -> Result<Self, Error> {
        let spec = file.spec();
        let tensors: HashMap<_, _> =
            file.tensors().iter().map(|tensor| (tensor.plan.name.as_str(), tensor)).collect();
        let matrix = |name: &str| Matrix(tensors[name].clone());
        // Norms are small, and copying them spares a lease on a page that may hold nothing else.
        let vector = |name: &str| {
            let (Tensor { plan, segments }, mut values) = (tensors[name], vec![0.0; spec.width]);
            let Segment { page, offset, .. } = segments[0];
            plan.ty.dequantise(frames.lease(page)?.bytes(page, offset, 4 * plan.cols), &mut values);
            Ok::<_, Error>(values)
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
            Ok(Layer {
                attention_norm: vector(&name(names::ATTN_NORM))?,
                qkv: [names::ATTN_Q, names::ATTN_K, names::ATTN_V].map(|part| matrix(&name(part))),
                output: matrix(&name(names::ATTN_OUTPUT)),
                ffn_norm: vector(&name(names::FFN_NORM))?,
                router: spec.experts.map(|_| matrix(&name(names::FFN_ROUTER))),
                gate_up_types: experts.iter().flat_map(|expert| [expert.gate.ty(), expert.up.ty()]).collect(),
                down_types: experts.iter().map(|expert| expert.down.ty()).collect(),
                experts,
            })
        };
        Ok(Self {
            embedding: matrix(names::EMBEDDING),
            layers: (0..spec.layers).map(layer).collect::<Result<_, Error>>()?,
            output_norm: vector(names::OUTPUT_NORM)?,
            output: matrix(if spec.tied_output { names::EMBEDDING } else { names::OUTPUT }),
            tensors: tensors.iter().map(|(name, tensor)| ((*name).to_owned(), (*tensor).clone())).collect(),
            frames,
        })
    }
}

impl jitllm_gpu::Source for Weights {
    fn tensor(&self, name: &str) -> &Tensor {
        &self.tensors[name]
    }

    fn read(
        &self,
        Segment { page, offset, .. }: Segment,
        len: usize,
        look: &mut dyn FnMut(&[u8]) -> Result<(), jitllm_gpu::Error>,
    ) -> Result<(), jitllm_gpu::Error> {
        let lease =
            self.frames.advance_to(page).map_err(|error| jitllm_gpu::Error::Source(error.to_string()))?;
        look(lease.bytes(page, offset, len))
    }
}
