//! The model's tensors by role, as places in the pager's frames.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use jitllm_container::layout::{PANEL_ROWS, panel_bytes, unpack_row};
use jitllm_container::{Adjustment, ModelFile, Segment, Tensor, WeightType, names};
use jitllm_cpu::Cpu;
use jitllm_cpu::matmul::Product;

use crate::Error;
use crate::pager::{Frames, Lease};

pub struct Matrix {
    tensor: Tensor,
    /// What follows the product.
    bias: Option<Vec<f32>>,
    norm: Option<Vec<f32>>,
}

pub struct Norm {
    weights: Vec<f32>,
    /// An encoder's.
    bias: Option<Vec<f32>>,
}

impl Norm {
    /// An encoder's norm replaces `x` too.
    pub fn apply(&self, cpu: Cpu, epsilon: f32, x: &mut [f32], out: &mut [f32]) {
        let Some(bias) = &self.bias else {
            return cpu.rms_norm(x, &self.weights, epsilon, out);
        };
        cpu.centre(x);
        cpu.rms_norm_each(x, &self.weights, epsilon);
        cpu.add_scaled(x, bias, 1.0);
        out[..x.len()].copy_from_slice(x);
    }
}

impl Matrix {
    pub fn ty(&self) -> WeightType {
        self.tensor.plan.ty
    }

    pub fn is_adjusted(&self) -> bool {
        self.bias.is_some() || self.norm.is_some()
    }

    /// Applies the bias and the norm to one token's results, which start `row`.
    pub fn adjust(&self, cpu: Cpu, epsilon: f32, row: &mut [f32]) {
        let row = &mut row[..self.tensor.plan.rows];
        self.bias
            .iter()
            .for_each(|bias| cpu.add_scaled(row, bias, 1.0));
        self.norm
            .iter()
            .for_each(|weights| cpu.rms_norm_each(row, weights, epsilon));
    }

    pub fn first_page(&self) -> usize {
        self.tensor.segments[0].page
    }

    /// A piece for each page that the matrix spans.
    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        self.tensor.segments.iter().scan(0, |next, &segment| {
            Some(Piece {
                tensor: &self.tensor,
                segment,
                first_row: std::mem::replace(next, *next + segment.rows),
            })
        })
    }

    /// The matrix times some rows of the input, with results from `row` and `column` on.
    pub fn times(
        &self,
        tokens: Range<usize>,
        row: usize,
        column: usize,
    ) -> impl Iterator<Item = Task<'_>> {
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
        lease.bytes(
            self.segment.page,
            self.segment.offset,
            self.tensor.plan.stored_bytes(self.segment.rows),
        )
    }

    /// Decodes a row of the matrix from this piece's bytes.
    pub fn read_row(&self, bytes: &[u8], row: usize, out: &mut [f32]) {
        let ty = self.tensor.plan.ty;
        let cols = self.tensor.plan.cols;
        let row = row - self.first_row;
        let mut blocks = vec![0; ty.row_bytes(cols)];
        unpack_row(
            ty,
            &bytes[row / PANEL_ROWS * panel_bytes(ty, cols)..],
            row % PANEL_ROWS,
            &mut blocks,
        );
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
        let Self {
            piece, row, column, ..
        } = *self;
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
    /// The gate, if there is one, and up.
    pub inputs: Vec<Matrix>,
    pub down: Matrix,
}

pub struct Layer {
    pub attention_norm: Norm,
    pub qkv: [Matrix; 3],
    pub output: Matrix,
    pub ffn_norm: Norm,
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
    /// An encoder's vector for each position, and the one that it adds to all.
    pub positions: Option<(Matrix, Vec<f32>)>,
    pub layers: Vec<Layer>,
    pub output_norm: Norm,
    /// An embedding model has none.
    pub output: Option<Matrix>,
}

impl Weights {
    /// Opening `file` has established that all these tensors exist.
    pub fn new(file: &ModelFile, frames: Frames) -> Result<Self, Error> {
        let spec = file.spec();
        let tensors: HashMap<_, _> = file
            .tensors()
            .iter()
            .map(|tensor| (tensor.plan.name.as_str(), tensor))
            .collect();
        let matrix = |name: &str| Matrix {
            tensor: tensors[name].clone(),
            bias: None,
            norm: None,
        };
        // Vectors are small, and copying them spares a lease on a page that may hold nothing else.
        let vector = |name: &str| {
            let Tensor { plan, segments } = tensors[name];
            let Segment { page, offset, .. } = segments[0];
            let mut values = vec![0.0; plan.cols];
            plan.ty.dequantise(
                frames.lease(page)?.bytes(page, offset, 4 * plan.cols),
                &mut values,
            );
            Ok::<_, Error>(values)
        };
        let optional = |name: Option<String>| name.map(|name| vector(&name)).transpose();
        let norm = |name: &str| {
            Ok::<_, Error>(Norm {
                weights: vector(name)?,
                bias: optional(spec.norm_bias(name))?,
            })
        };
        let feed_forward = |part: &dyn Fn(&str) -> Result<Matrix, Error>| {
            let inputs = spec
                .ffn_inputs()
                .iter()
                .map(|name| part(name))
                .collect::<Result<_, _>>()?;
            Ok::<_, Error>(FeedForward {
                inputs,
                down: part(names::FFN_DOWN)?,
            })
        };
        let layer = |layer| {
            let name = |part: &str| names::in_layer(layer, part);
            let adjusted = |part: &str| {
                let Adjustment { bias, norm, .. } = spec.adjustment(layer, part);
                Ok(Matrix {
                    bias: optional(bias)?,
                    norm: optional(norm)?,
                    ..matrix(&name(part))
                })
            };
            let expert =
                |expert| feed_forward(&|part| Ok(matrix(&names::in_expert(layer, expert, part))));
            let experts = match spec.experts {
                Some(experts) => (0..experts.count).map(expert).collect::<Result<_, _>>()?,
                None => vec![feed_forward(&adjusted)?],
            };
            Ok(Layer {
                attention_norm: norm(&name(names::ATTN_NORM))?,
                qkv: [
                    adjusted(names::ATTN_Q)?,
                    adjusted(names::ATTN_K)?,
                    adjusted(names::ATTN_V)?,
                ],
                output: adjusted(names::ATTN_OUTPUT)?,
                ffn_norm: norm(&name(names::FFN_NORM))?,
                router: spec.experts.map(|_| matrix(&name(names::FFN_ROUTER))),
                gate_up_types: experts
                    .iter()
                    .flat_map(|expert| &expert.inputs)
                    .map(Matrix::ty)
                    .collect(),
                down_types: experts.iter().map(|expert| expert.down.ty()).collect(),
                experts,
            })
        };
        let token_type = optional(spec.traits.encoder.then(|| names::TOKEN_TYPE.into()))?;
        let output = if spec.tied_output {
            names::EMBEDDING
        } else {
            names::OUTPUT
        };
        Ok(Self {
            embedding: matrix(names::EMBEDDING),
            positions: token_type.map(|token_type| (matrix(names::POSITIONS), token_type)),
            layers: (0..spec.layers).map(layer).collect::<Result<_, Error>>()?,
            output_norm: norm(names::OUTPUT_NORM)?,
            output: spec.traits.pooling.is_none().then(|| matrix(output)),
            tensors: tensors
                .iter()
                .map(|(name, tensor)| ((*name).to_owned(), (*tensor).clone()))
                .collect(),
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
        let lease = self
            .frames
            .advance_to(page)
            .map_err(|error| jitllm_gpu::Error::Source(error.to_string()))?;
        look(lease.bytes(page, offset, len))
    }
}
