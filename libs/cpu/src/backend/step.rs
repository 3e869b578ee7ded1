//! One batch on its way through the ops.

use std::borrow::Cow;

use jitllm_model::ops::{Residual, input_limits, input_readers};
use jitllm_model::{Activations, BackendError, Batch, Chunk, Op, Program, Segment};
use jitllm_sys::pool::Pool;

use super::buffers::Buffers;
use super::kv_pool::KvPool;
use super::profile::Profile;
use super::weights::{PagedWeights, Tensors};
use crate::Cpu;

pub struct Step<'a, W> {
    pub program: &'a Program,
    pub cpu: Cpu,
    pub pool: &'a mut Pool,
    pub pages: &'a W,
    pub tensors: &'a Tensors,
    pub kv: &'a mut KvPool,
    pub buffers: &'a mut Buffers,
    pub profile: &'a mut Profile,
    pub batch: &'a Batch<'a>,
    pub activations: &'a mut Activations,
    /// The rows of the residual stream that are in use.
    pub rows: usize,
    /// The tokens in those rows: the batch's, or after [`Op::KeepOutputs`] just its outputs.
    pub chunks: Cow<'a, [Chunk<'a>]>,
    /// An [`Op::AddResidual`] that the next norm will carry out, while it has the row in cache.
    pub pending: Option<Residual>,
    /// Those that this backend runs after the current one.
    pub later_segments: &'a [Segment],
}

impl<W: PagedWeights> Step<'_, W> {
    /// `later` are the ops that follow this one in its segment.
    pub fn run(&mut self, op: &Op, later: &[Op]) -> Result<(), BackendError> {
        // An op that writes `input` quantises it for the matrices that will read it.
        let types = self.tensors.types(input_readers(later));
        self.buffers.input.limits = input_limits(later);
        match op {
            Op::Embed { table, scale } => self.embed(*table, *scale)?,
            Op::AddTokenTypes(vectors) => self.add_token_types(*vectors),
            Op::AddPositions { table } => self.add_positions(*table)?,
            Op::ReadPatches(format) => self.read_patches(format, types),
            Op::PlacePatches {
                table,
                positions,
                patch_size,
            } => self.place_patches(*table, *positions, *patch_size)?,
            Op::LimitInput(_) => {}
            Op::RopeAngles(tables) => self.rope_angles(tables),
            Op::EmbedLayers(inputs) => self.embed_layers(inputs)?,
            Op::JoinStates { stream, states } => self.join_states(stream, states, types),
            Op::Norm(norm) => self.norm(norm.as_ref(), 0..self.rows, types),
            Op::Project(projection) => self.project(projection, self.rows)?,
            Op::ProjectHeads(heads) => self.project_heads(heads)?,
            Op::Select(heads) => self.select(heads, types),
            Op::Rope {
                attention,
                rotation,
            } => self.rope(attention, rotation),
            Op::StoreKv { layer, attention } => self.store_kv(*layer, attention),
            Op::KeepOutputs => self.keep_outputs(),
            Op::Attend {
                layer,
                attention,
                sinks,
            } => self.attend(*layer, attention, *sinks, types),
            Op::Convolve(convolution) => self.convolve(convolution),
            Op::Scan(scan) => self.scan(scan, types),
            Op::Activate(activate) => self.activate(activate, types),
            Op::Route(router) => self.route(router),
            Op::Experts(bank) => self.experts(bank)?,
            Op::AddResidual(residual) => self.pending = Some(*residual),
            Op::AddExperts(sum) => self.add_experts(sum),
            Op::SaveStates => self.save_states(),
            Op::Sample {
                norm,
                logits,
                scaling,
            } => self.sample(norm.as_ref(), logits, *scaling)?,
            Op::Pool { norm, pooling } => self.pool(norm, *pooling, !later.is_empty()),
            Op::AfterPooling(layer) => self.after_pooling(layer)?,
            Op::Merge(merge) => self.merge(merge, types),
            Op::Emit { size } => self.emit(*size),
        }
        Ok(())
    }
}
