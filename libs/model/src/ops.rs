//! The ops that every model is lowered to. Each is as much work as a backend fuses.
//!
//! Ops pass their results through five buffers, each with a row for every token of the batch:
//!
//! - `stream` is the residual stream.
//! - `input` is what the next matrices multiply. A backend may keep it quantised.
//! - `hidden` has queries, keys and values; or router scores; or gate and up.
//! - `output` is the result of a mixer or a feed-forward network, before it joins `stream`.
//! - `side` is the result of a shared expert, or of a scan's tiles.

use crate::layer::{Activation, AttentionSpec, Experts, Routing, ScanSpec};
use crate::rope::{RopePairing, RopeTables};

use crate::spec::{PooledActivation, Pooling};
use crate::tensor::TensorId;
use crate::vision::{Joining, Limits, PatchPositions};

#[derive(Clone, Debug)]
pub enum Op {
    /// Sets `stream` to each token's row of the table, times `scale`, or to its image's embedding.
    Embed { table: TensorId, scale: f32 },
    /// Adds the vector of each token's type to `stream`. A first type alone is for all tokens.
    AddTokenTypes([TensorId; 2]),
    /// Adds each position's row of the table to `stream`.
    AddPositions { table: TensorId },
    /// Sets `input` to the values of each row's patch.
    ReadPatches(PatchFormat),
    /// Sets `stream` to `output` plus the vectors of each patch's place.
    PlacePatches {
        table: TensorId,
        positions: PatchPositions,
        patch_size: usize,
    },
    /// Clips `input`. It follows the op that writes that, which does the work.
    LimitInput(Limits),
    /// Computes the cosines and sines that [`Op::Rope`] uses in every layer.
    RopeAngles(RopeTables),
    /// Makes each token's inputs for all layers, from its row of a table and from `hidden`.
    EmbedLayers(LayerInputs),
    /// Sets `input` to the norms of `stream` and of each row's final state, side by side, and then
    /// empties `stream`. This starts a prediction head.
    JoinStates { stream: Norm, states: Norm },
    /// Sets `input` to the norm of `stream`, or with `None` to `stream` itself.
    Norm(Option<Norm>),
    /// Multiplies `input` by some matrices, into `hidden`, `output` or `side`.
    Project(Projection),
    /// Multiplies each head in `hidden` by a matrix of its own, into other columns of `hidden`.
    ProjectHeads(HeadProjections),
    /// Sets `input` to some heads in `hidden`, end to end.
    Select(HeadColumns),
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
    /// Sets `input` to the attention of the queries in `hidden` over the layer's KV cache. The
    /// result of latent attention replaces the queries instead.
    Attend {
        layer: usize,
        attention: AttentionSpec,
        sinks: Option<TensorId>,
    },
    /// Replaces the first columns of `hidden` with their convolution over the latest tokens.
    Convolve(Convolution),
    /// Takes the tokens in `hidden` through the layer's state, and sets `input` to the gated result.
    Scan(Scan),
    /// Sets `input` to the activation of `hidden`.
    Activate(Activate),
    /// Chooses each token's experts, and their weights, by the scores in `hidden`.
    Route(Router),
    /// Runs `input` through the chosen experts. `output` gets a row for each token and expert.
    Experts(ExpertBank),
    /// Adds `output` to `stream`.
    AddResidual(Residual),
    /// Adds the experts' `output` to `stream`, where a shared expert or a norm comes in between.
    AddExperts(ExpertSum),
    /// Copies `stream` to the rows' final states, for a prediction head.
    SaveStates,
    /// Computes logits from `stream` for each requested row, and samples a token from them.
    Sample {
        norm: Option<Norm>,
        logits: Projection,
        scaling: LogitScaling,
    },
    /// Makes an embedding from `stream` for each chunk that requests an output.
    Pool { norm: Norm, pooling: Pooling },
    /// Takes those embeddings through one more layer.
    AfterPooling(AfterPooling),
    /// Sets `input` to a row for each square of patches in `stream`. Later ops have those rows.
    Merge(Merge),
    /// Makes one output of the first `size` values of all rows of `hidden`.
    Emit { size: usize },
}

#[derive(Clone, Debug)]
pub struct AfterPooling {
    pub projection: Projection,
    pub activation: PooledActivation,
    pub norm: Option<Norm>,
}

#[derive(Clone, Copy, Debug)]
pub struct PatchFormat {
    pub size: usize,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// [`crate::Merger`] explains the steps.
#[derive(Clone, Copy, Debug)]
pub struct Merge {
    /// So many consecutive rows make one.
    pub patches: usize,
    /// Of the result.
    pub width: usize,
    pub patch_norm: Option<Norm>,
    pub joining: Joining,
    /// The bias and the scale.
    pub standardisation: Option<[TensorId; 2]>,
    pub norm: Option<Norm>,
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
    /// The floats in a row of the target. Other ops may use the columns beside the results.
    pub stride: usize,
}

/// What a projection is for, which decides the buffer that it writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectionKind {
    Qkv,
    AttentionOutput,
    Router,
    GateUp,
    Down,
    SharedDown,
    Latent,
    Logits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Hidden,
    Output,
    Side,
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

/// What follows a product: first the bias, then the limits, then the norm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    /// Experts share one vector, which has the bias of one after another.
    pub bias: Option<TensorId>,
    pub limits: Option<Limits>,
    pub norm: Option<ResultNorm>,
}

/// An RMS norm of each `len` consecutive results.
#[derive(Clone, Copy, Debug)]
pub struct ResultNorm {
    /// `None` stands for ones.
    pub weights: Option<TensorId>,
    pub len: usize,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// Where its table starts in a token's row of [`RopeTables`].
    pub table_offset: usize,
    /// The first value of a head that is rotated.
    pub start: usize,
    pub dims: usize,
    pub pairing: RopePairing,
    /// Whether the table ends with a factor for the queries.
    pub scales_queries: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Activate {
    pub activation: Activation,
    pub width: usize,
    /// For a gated network: where the factors start that the activated values are multiplied by.
    pub up_column: Option<usize>,
    /// The same for factors among the token's inputs.
    pub input_column: Option<usize>,
    /// A score whose sigmoid multiplies the whole row.
    pub weight_column: Option<usize>,
    /// The floats in a row of `hidden`.
    pub stride: usize,
}

/// A layer's experts. They have one shape, and no norms.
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
    /// Multiplies the sum.
    pub stream_scale: f32,
}

/// What is added is `norm(side + experts_norm(the experts' weighted sum))`.
#[derive(Clone, Copy, Debug)]
pub struct ExpertSum {
    pub residual: Residual,
    pub has_side: bool,
    pub experts_norm: Option<ResultNorm>,
    pub norm: Option<ResultNorm>,
}

#[derive(Clone, Copy, Debug)]
pub struct Router {
    pub experts: Experts,
    pub routing: Routing,
    /// Added for choosing experts, and not for weighing them.
    pub correction: Option<TensorId>,
    /// A factor for each expert's weight.
    pub expert_scales: Option<TensorId>,
}

/// A logit is multiplied by `scale`, and then becomes `cap * tanh(logit / cap)`.
#[derive(Clone, Copy, Debug)]
pub struct LogitScaling {
    pub scale: f32,
    pub cap: Option<f32>,
}

/// The inputs are `(row of the table * table_scale + hidden) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct LayerInputs {
    pub table: TensorId,
    pub table_scale: f32,
    pub scale: f32,
    /// Where they lie among the token's inputs.
    pub column: usize,
    pub width: usize,
}

/// In a row of `hidden`: `len` values of each of `count` heads, which are `step` apart.
#[derive(Clone, Copy, Debug)]
pub struct HeadColumns {
    pub column: usize,
    pub count: usize,
    pub step: usize,
    pub len: usize,
    /// The floats in the row.
    pub stride: usize,
}

#[derive(Clone, Debug)]
pub struct HeadProjections {
    pub from: HeadColumns,
    /// One for each head, with one matrix. Their results are `step` apart.
    pub heads: Vec<Projection>,
    pub step: usize,
    /// So many values follow those that are multiplied. They are copied to follow the padded
    /// results, and zeros fill the rest of the step.
    pub carried: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub layer: usize,
    pub channels: usize,
    pub taps: usize,
    pub weights: TensorId,
    pub bias: Option<TensorId>,
    /// Where the factors start that the channels are first multiplied by.
    pub factor_column: Option<usize>,
    /// Whether the result goes through SiLU.
    pub is_activated: bool,
    /// The floats in a row of `hidden`.
    pub stride: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub layer: usize,
    pub spec: ScanSpec,
    pub rule: ScanRule,
    pub columns: ScanColumns,
    /// For each head. Its decay is `exp(rate * softplus(step))`.
    pub rates: TensorId,
    pub norm_weights: TensorId,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub enum ScanRule {
    /// Queries and keys are scaled to a length of one, and queries then by the inverse root of
    /// their size. The strength is a sigmoid. Each head is normalised, and then gated.
    GatedDelta,
    /// The strength is `softplus(step)`, and `skip` times the value is added to the result. That is
    /// gated, and then the heads of each key head are normalised together.
    Mamba2 { skip: TensorId },
}

/// Where a scan's inputs start in a row of `hidden`, and where that row ends.
#[derive(Clone, Copy, Debug)]
pub struct ScanColumns {
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    pub gate: usize,
    /// One for each head. The scan turns them into decays.
    pub steps: usize,
    pub strengths: usize,
    pub end: usize,
}

impl Scan {
    /// Added to the squared length of a query or key of the delta rule.
    pub const LENGTH_EPSILON: f32 = 1e-6;
    /// The least exponent of a decay, which keeps its products clear of subnormals.
    pub const LEAST_EXPONENT: f32 = -60.0;
}

impl ProjectionKind {
    pub fn target(self) -> Target {
        match self {
            Self::Qkv | Self::Router | Self::GateUp | Self::Latent => Target::Hidden,
            Self::SharedDown => Target::Side,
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
            Self::Down | Self::SharedDown => "down",
            Self::Latent => "latent",
            Self::Logits => "logits",
        }
    }
}

impl Epilogue {
    pub fn is_empty(&self) -> bool {
        self.bias.is_none() && self.limits.is_none() && self.norm.is_none()
    }
}

/// The weights of all matrices of these projections.
pub fn weights_of(projections: &[Projection]) -> impl Iterator<Item = TensorId> {
    let matrices = projections
        .iter()
        .flat_map(|projection| &projection.matrices);
    matrices.map(|matrix| matrix.weights)
}

/// What clips `input`, if `ops` follow the op that writes it.
pub fn input_limits(ops: &[Op]) -> Option<Limits> {
    match ops.first() {
        Some(Op::LimitInput(limits)) => Some(*limits),
        _ => None,
    }
}

/// The weights that multiply `input` as it is before the first of `ops`. Their types decide how a
/// backend quantises it. All experts count, so that the rounding does not depend on the batch.
pub fn input_readers(ops: &[Op]) -> impl Iterator<Item = TensorId> {
    let keeps_input = |op: &&Op| {
        !matches!(
            op,
            Op::JoinStates { .. }
                | Op::Norm(_)
                | Op::Select(_)
                | Op::Attend { .. }
                | Op::Scan(_)
                | Op::Activate(_)
        )
    };
    ops.iter().take_while(keeps_input).flat_map(|op| {
        weights_of(match op {
            Op::Project(projection) => std::slice::from_ref(projection),
            Op::Experts(bank) => &bank.gate_up,
            _ => &[],
        })
    })
}
