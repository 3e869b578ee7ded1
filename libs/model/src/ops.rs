//! The ops that every model is lowered to. Each is as much work as a backend fuses.
//!
//! Ops pass their results through four buffers, each with a row for every token of the batch:
//!
//! - `stream` is the residual stream.
//! - `input` is what the next matrices multiply. A backend may keep it quantised.
//! - `hidden` has queries, keys and values; or router scores; or gate and up.
//! - `output` is the result of a mixer or a feed-forward network, before it joins `stream`.

use crate::layer::{Activation, AttentionSpec, Experts, Routing};
use crate::rope::{RopePairing, RopeTables};
use crate::rows::LANES;
use crate::spec::Pooling;
use crate::tensor::TensorId;

#[derive(Clone, Debug)]
pub enum Op {
    /// Sets `stream` to each token's row of the table, times `scale`.
    Embed { table: TensorId, scale: f32 },
    /// Adds `token_type`, and then each position's row of the table, to `stream`.
    AddPositions {
        table: TensorId,
        token_type: TensorId,
    },
    /// Computes the cosines and sines that [`Op::Rope`] uses in every layer.
    RopeAngles(RopeTables),
    /// Sets `input` to the norm of `stream`, or with `None` to `stream` itself.
    Norm(Option<Norm>),
    /// Multiplies `input` by some matrices, into `hidden` or `output`.
    Project(Projection),
    /// Rotates the queries and the keys in `hidden`.
    Rope {
        attention: AttentionSpec,
        rotation: Rotation,
    },
    /// Writes the keys and values in `hidden` to the layer's KV cache.
    StoreKv {
        layer: usize,
        attention: AttentionSpec,
    },
    /// Says that no later op writes state, so a backend may drop the rows that have no output.
    KeepOutputs,
    /// Sets `input` to the attention of the queries in `hidden` over the layer's KV cache.
    Attend {
        layer: usize,
        attention: AttentionSpec,
    },
    /// Sets `input` to the activation of `hidden`.
    Activate(Activate),
    /// Chooses each token's experts, and their weights, by the scores in `hidden`.
    Route { experts: Experts, routing: Routing },
    /// Runs `input` through the chosen experts. `output` gets a row for each token and expert.
    Experts(ExpertBank),
    /// Adds `output` to `stream`.
    AddResidual(Residual),
    /// Computes logits from `stream` for each requested row, and samples a token from them.
    Sample {
        norm: Norm,
        logits: Projection,
        scale: f32,
    },
    /// Makes an embedding from `stream` for each chunk that requests an output.
    Pool { norm: Norm, pooling: Pooling },
}

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weights: TensorId,
    /// With a bias it is a LayerNorm, and without one an RMS norm.
    pub bias: Option<TensorId>,
    pub epsilon: f32,
    /// Whether the result also overwrites `stream`.
    pub replaces_stream: bool,
}

/// Matrices that share an input. Their results lie side by side.
#[derive(Clone, Debug)]
pub struct Projection {
    pub kind: ProjectionKind,
    /// The width of the input.
    pub cols: usize,
    pub matrices: Vec<Matrix>,
}

/// What a projection is for, which decides the buffer that it writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectionKind {
    Qkv,
    AttentionOutput,
    Router,
    GateUp,
    Down,
    Logits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Hidden,
    Output,
    Logits,
}

#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub weights: TensorId,
    /// The number of results.
    pub rows: usize,
    /// Where they start in the target's row, which is a multiple of [`LANES`].
    pub column: usize,
    pub epilogue: Epilogue,
}

/// What follows a product: first the bias, then the norm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    pub bias: Option<TensorId>,
    pub norm: Option<ResultNorm>,
}

/// An RMS norm of each `len` consecutive results.
#[derive(Clone, Copy, Debug)]
pub struct ResultNorm {
    pub weights: TensorId,
    pub len: usize,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// Where its table starts in a token's row of [`RopeTables`].
    pub table_offset: usize,
    pub dims: usize,
    pub pairing: RopePairing,
}

#[derive(Clone, Copy, Debug)]
pub struct Activate {
    pub activation: Activation,
    pub width: usize,
    /// For a gated network: where the factors start that the activated values are multiplied by.
    pub up_column: Option<usize>,
}

/// A layer's experts. They have one shape, and no epilogues.
#[derive(Clone, Debug)]
pub struct ExpertBank {
    pub experts: Experts,
    /// One for each expert.
    pub gate_up: Vec<Projection>,
    pub activate: Activate,
    /// One for each expert.
    pub down: Vec<Projection>,
}

#[derive(Clone, Copy, Debug)]
pub struct Residual {
    pub scale: f32,
    /// After [`Op::Experts`]: the rows of `output` for each token, which are added by their
    /// weights.
    pub experts_used: Option<usize>,
}

impl ProjectionKind {
    pub fn target(self) -> Target {
        match self {
            Self::Qkv | Self::Router | Self::GateUp => Target::Hidden,
            Self::AttentionOutput | Self::Down => Target::Output,
            Self::Logits => Target::Logits,
        }
    }

    /// Its name in the profile that `jitllm bench` prints.
    pub fn label(self) -> &'static str {
        match self {
            Self::Qkv => "qkv",
            Self::AttentionOutput => "attention_out",
            Self::Router => "route",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::Logits => "logits",
        }
    }
}

impl Projection {
    /// The floats in a row of results, with their padding.
    pub fn width(&self) -> usize {
        let end = |matrix: &Matrix| matrix.column + matrix.rows.next_multiple_of(LANES);
        self.matrices.last().map_or(0, end)
    }
}

impl Epilogue {
    pub fn is_empty(&self) -> bool {
        self.bias.is_none() && self.norm.is_none()
    }
}

impl Activate {
    /// The floats in a row of `hidden`.
    pub fn hidden_width(&self) -> usize {
        self.up_column.unwrap_or(0) + self.width.next_multiple_of(LANES)
    }
}

/// The weights of all matrices of these projections.
pub fn weights_of(projections: &[Projection]) -> impl Iterator<Item = TensorId> {
    let matrices = projections
        .iter()
        .flat_map(|projection| &projection.matrices);
    matrices.map(|matrix| matrix.weights)
}

/// The weights that multiply `input` as it is before the first of `ops`. Their types decide how a
/// backend quantises it. All experts count, so that the rounding does not depend on the batch.
pub fn input_readers(ops: &[Op]) -> impl Iterator<Item = TensorId> {
    let keeps_input = |op: &&Op| !matches!(op, Op::Norm(_) | Op::Attend { .. } | Op::Activate(_));
    ops.iter().take_while(keeps_input).flat_map(|op| {
        weights_of(match op {
            Op::Project(projection) => std::slice::from_ref(projection),
            Op::Experts(bank) => &bank.gate_up,
            _ => &[],
        })
    })
}
