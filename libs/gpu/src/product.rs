//! Matrices on the device, and their products with the input.

use std::ops::Range;

use jitllm_container::layout::{GroupShape, PANEL_ROWS, RUN_LEN, panel_bytes};
use jitllm_container::{IQ4_LEVELS, Tensor, WeightType};
use jitllm_model::ops::{Projection, Target};
use jitllm_planner::gpu::{MOST_FLOP, stream_width};
use wgpu::Buffer;

use crate::Error;
use crate::epilogue::EpilogueKernel;
use crate::kernel::{BoundKernel, MAX_WORKGROUPS, variables};
use crate::loader::Loader;
use crate::recorder::Recorder;
use crate::variants::{KernelKind, Variant};
use crate::work::{CoopTile, Tiling, Width, Work, matvec_threads};

/// Consecutive panels of one type. `first` counts over all matrices of a projection.
#[derive(Clone, Copy, PartialEq)]
struct PanelRange {
    ty: WeightType,
    first: usize,
    panels: usize,
}

/// One buffer, which is no larger than the device can bind: the same panels of some experts.
struct Shard {
    range: PanelRange,
    experts: Range<usize>,
    buffer: Buffer,
    kernels: Vec<ProductKernel>,
}

struct ProductKernel {
    width: Width,
    /// Those that a workgroup takes.
    panels: usize,
    bound: BoundKernel,
}

/// Which of several matrices a row of the input meets.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// There is only one.
    None,
    /// Its expert's. So many rows of the target come from one row of the input.
    Expert { rows_per_input: usize },
    /// Its head's. The heads' results lie in one row of the target, `step` apart.
    Head { count: usize, step: usize },
}

/// A projection, or the same projection of all experts or all heads of a layer.
pub struct Product {
    label: &'static str,
    /// The floats in a row of the target.
    stride: usize,
    /// Where the results start in that row.
    column: usize,
    cols: usize,
    choice: Choice,
    shards: Vec<Shard>,
    /// Adds the parts of a split product, for which there is room for so many floats. Experts and
    /// heads have workgroups enough.
    sum: Option<(BoundKernel, usize)>,
    epilogues: Vec<EpilogueKernel>,
}

impl Product {
    pub fn load(loader: &Loader, projection: &Projection) -> Result<Self, Error> {
        Self::load_all(loader, std::slice::from_ref(projection), Choice::None)
    }

    pub fn load_experts(
        loader: &Loader,
        projections: &[Projection],
        rows_per_input: usize,
    ) -> Result<Self, Error> {
        Self::load_all(loader, projections, Choice::Expert { rows_per_input })
    }

    pub fn load_heads(
        loader: &Loader,
        projections: &[Projection],
        step: usize,
    ) -> Result<Self, Error> {
        let count = projections.len();
        Self::load_all(loader, projections, Choice::Head { count, step })
    }

    fn load_all(
        loader: &Loader,
        projections: &[Projection],
        choice: Choice,
    ) -> Result<Self, Error> {
        let first = &projections[0];
        let (target, stride) = match first.kind.target() {
            Target::Hidden => ("hidden", first.stride),
            Target::Side => ("side", stream_width(loader.program)),
            Target::Output => ("output", stream_width(loader.program)),
            Target::Logits => ("logits", first.stride),
        };
        let target = loader.buffers.get(target);
        let sum = match choice {
            Choice::None => Some(loader.bind("sum", Vec::new(), &[("out", target)])?),
            _ => None,
        };
        let room = loader.buffers.get("split_sums").size() as usize / 4;
        let mut product = Self {
            cols: first.cols,
            sum: sum.map(|kernel| (kernel, room)),
            label: first.kind.label(),
            stride,
            column: first.matrices[0].column,
            choice,
            shards: allocate(loader, projections, target, choice)?,
            epilogues: Vec::new(),
        };
        for (expert, projection) in projections.iter().enumerate() {
            product.upload(loader, expert, projection)?;
        }
        for matrix in first
            .matrices
            .iter()
            .filter(|matrix| !matrix.epilogue.is_empty())
        {
            product.epilogues.push(EpilogueKernel::load(
                loader,
                matrix,
                target,
                stride,
                choice != Choice::None,
            )?);
        }
        Ok(product)
    }

    fn upload(&self, loader: &Loader, expert: usize, projection: &Projection) -> Result<(), Error> {
        for matrix in &projection.matrices {
            let tensor = loader.weights.tensor(matrix.weights);
            let size = panel_bytes(tensor.plan.ty, tensor.plan.cols);
            for (extent, first_row) in tensor.extents_with_rows() {
                let first =
                    (matrix.column - projection.matrices[0].column + first_row) / PANEL_ROWS;
                let panels = first..first + extent.rows.div_ceil(PANEL_ROWS);
                loader
                    .weights
                    .read(extent, panels.len() * size, &mut |bytes| {
                        self.write_panels(loader, expert, panels.clone(), bytes)
                    })?;
            }
        }
        Ok(())
    }

    /// Writes an expert's panels to the shards that they fall in.
    fn write_panels(
        &self,
        loader: &Loader,
        expert: usize,
        panels: Range<usize>,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let size = bytes.len() / panels.len();
        for Shard {
            range,
            experts,
            buffer,
            ..
        } in &self.shards
        {
            let from = panels.start.max(range.first);
            let to = panels.end.min(range.first + range.panels);
            if experts.contains(&expert) && from < to {
                let panel = (expert - experts.start) * range.panels + from - range.first;
                let bytes = &bytes[(from - panels.start) * size..(to - panels.start) * size];
                loader.device.write(buffer, panel * size, bytes)?;
            }
        }
        Ok(())
    }

    pub fn weights(&self) -> impl Iterator<Item = &Buffer> {
        let matrices = self.shards.iter().map(|shard| &shard.buffer);
        matrices.chain(self.epilogues.iter().flat_map(|epilogue| &epilogue.weights))
    }

    pub fn record(&self, recorder: &mut Recorder, work: Work) {
        for shard in &self.shards {
            self.record_shard(recorder, shard, work);
        }
        for epilogue in &self.epilogues {
            epilogue.record(recorder, work.rows);
        }
    }

    fn record_shard(&self, recorder: &mut Recorder, shard: &Shard, work: Work) {
        let Shard { range, experts, .. } = shard;
        let kernel = shard.kernels.iter().find(|one| one.width == work.width);
        let kernel = kernel.expect("a width that was loaded");
        let tiles = range.panels.div_ceil(kernel.panels);
        let results = range.panels * PANEL_ROWS;
        let splits = self.sum.as_ref().map_or(1, |(_, room)| {
            let wanted = work.splits(tiles, self.cols.div_ceil(RUN_LEN));
            wanted.min(room / (work.rows * results)).max(1)
        });
        let column = self.column / 4 + 4 * range.first;
        let uses = match self.choice {
            Choice::None => 1,
            Choice::Expert { rows_per_input } => rows_per_input,
            Choice::Head { step, .. } => step / 4,
        };
        let job_flop = 2 * work.job_rows.min(work.rows) * results * self.cols;
        let most_jobs = (MOST_FLOP / job_flop).clamp(1, MAX_WORKGROUPS);
        let each = work.jobs.div_ceil(work.jobs.div_ceil(most_jobs));
        for first_job in (0..work.jobs).step_by(each) {
            let jobs = each.min(work.jobs - first_job);
            let arguments = [
                work.rows,
                range.panels,
                column,
                self.stride / 4,
                experts.start,
                experts.len(),
                uses,
                first_job,
                splits,
            ];
            let workgroups = [tiles, jobs, splits];
            recorder.run_counted(
                self.label,
                &kernel.bound,
                &arguments,
                workgroups,
                jobs * job_flop,
            );
        }
        if let Some((sum, _)) = self.sum.as_ref().filter(|_| splits > 1) {
            let arguments = [work.rows, results / 4, column, self.stride / 4, splits];
            let workgroups = [(results / 4).div_ceil(64), work.rows];
            recorder.run("sum", sum, &arguments, workgroups);
        }
    }
}

/// Cuts a projection where its type changes, and where it would exceed `limit` bytes.
fn panel_ranges(loader: &Loader, projection: &Projection, limit: usize) -> Vec<PanelRange> {
    let matrices = projection.matrices.iter();
    let tensors: Vec<&Tensor> = matrices
        .map(|matrix| loader.weights.tensor(matrix.weights))
        .collect();
    let mut ranges = Vec::new();
    let mut start = 0;
    for alike in tensors.chunk_by(|a, b| a.plan.ty == b.plan.ty) {
        let ty = alike[0].plan.ty;
        let panels: usize = alike
            .iter()
            .map(|tensor| tensor.plan.rows.div_ceil(PANEL_ROWS))
            .sum();
        let end = start + panels;
        let most = (limit / panel_bytes(ty, projection.cols)).clamp(1, MAX_WORKGROUPS);
        for first in (start..end).step_by(most) {
            ranges.push(PanelRange {
                ty,
                first,
                panels: most.min(end - first),
            });
        }
        start = end;
    }
    ranges
}

/// Neighbouring experts of the same types share their buffers, and so their dispatches.
fn allocate(
    loader: &Loader,
    projections: &[Projection],
    target: &Buffer,
    choice: Choice,
) -> Result<Vec<Shard>, Error> {
    let limit = loader.device.adapter.binding_bytes as usize;
    let cols = projections[0].cols;
    let cuts: Vec<_> = projections
        .iter()
        .map(|projection| panel_ranges(loader, projection, limit))
        .collect();
    let mut shards = Vec::new();
    let mut start = 0;
    for alike in cuts.chunk_by(|a, b| a == b) {
        let end = start + alike.len();
        for &range in &alike[0] {
            let bytes = range.panels * panel_bytes(range.ty, cols);
            let most = (limit / bytes).max(1);
            for first in (start..end).step_by(most) {
                let experts = first..end.min(first + most);
                let buffer = loader.device.storage(experts.len() * bytes)?;
                let own = [("weights", &buffer), ("out", target)];
                let bind = |width: &Width| bind(loader, range.ty, cols, *width, choice, &own);
                let kernels = loader.widths.iter().map(bind).collect::<Result<_, _>>()?;
                shards.push(Shard {
                    range,
                    experts,
                    buffer,
                    kernels,
                });
            }
        }
        start = end;
    }
    Ok(shards)
}

fn bind(
    loader: &Loader,
    ty: WeightType,
    cols: usize,
    width: Width,
    choice: Choice,
    own: &[(&str, &Buffer)],
) -> Result<ProductKernel, Error> {
    let device = loader.device;
    let variant = device.variants.for_weights(width.kind(), ty);
    let tiling = Tiling::of(device);
    let (name, panels, shape) = match (width.kind(), variant) {
        (KernelKind::Matvec, _) => {
            let threads = matvec_threads(width, cols).min(device.features.most_threads);
            ("matvec", 1, variables![threads = threads])
        }
        (_, Variant::Coop) => {
            let tile = CoopTile::of(device.features, width);
            ("matmul_coop", tile.panels, tile.variables())
        }
        _ => ("matmul", 4, Vec::new()),
    };
    let level_bytes = IQ4_LEVELS.map(|level| level as u8);
    let levels: Vec<_> = level_bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u32::from_le_bytes)
        .collect();
    let mut variables = variables![
        ty = ty.to_string(),
        quantised = ty.is_quantised(),
        cols = cols,
        tokens = tiling.tokens(width),
        tile_panels = panels,
        routed = matches!(choice, Choice::Expert { .. }),
        heads = match choice {
            Choice::Head { count, .. } => count,
            _ => 0,
        },
        variant = variant.name(),
        is_planted = device.faults.is_planted(width.kind(), variant),
        bits = ty.bits(),
        // Its codes are unsigned.
        has_offset = ty.has_minimum() || matches!(ty, WeightType::Q4_0 | WeightType::Q5_0),
        two_scales = ty.scales_per_run() == 2,
        levels = levels,
    ];
    variables.extend(shape);
    if ty.is_quantised() {
        let shape = GroupShape::of(ty);
        variables.extend(variables![
            group_runs = shape.runs,
            head_bytes = shape.head_bytes,
            run_bytes = shape.run_bytes,
        ]);
    }
    Ok(ProductKernel {
        width,
        panels,
        bound: loader.bind(name, variables, own)?,
    })
}
