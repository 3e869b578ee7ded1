//! A norm and the product after it, with their right results.

use jitllm_container::WeightType;
use jitllm_model::Op;
use jitllm_model::ops::{Norm, Projection, weights_of};
use jitllm_planner::gpu::{FILLING_WORKGROUPS, stream_width};

use super::seeded::{Weights, error, llama, random, sizes_for};
use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::loader::Loader;
use crate::norm::NormKernel;
use crate::pass::Pass;
use crate::plan::Plan;
use crate::product::Product;
use crate::recorder::Recorder;
use crate::variants::KernelKind;
use crate::work::Width;

/// The tokens take turns among so many inputs. It divides no tile, so a wrong row shows.
const INPUTS: usize = 7;

/// A kernel, a number of tokens that does not fill it, and whether its runs are split.
pub type Run = (Width, usize, bool);

/// One for each width of this kind of kernel.
pub fn runs_of(kind: KernelKind) -> &'static [Run] {
    match kind {
        KernelKind::Matmul => &[(Width::NarrowTile, 35, true), (Width::WideTile, 135, false)],
        // These also sum across threads, and a driver may give each another size of subgroup.
        _ => &[
            (Width::One, 2, false),
            (Width::Four, 7, true),
            (Width::Eight, 13, false),
        ],
    }
}

/// The gate and up matrices of a feed-forward network.
pub struct ProductCase {
    weights: Weights,
    norm: Norm,
    projection: Projection,
    inputs: Vec<Vec<f32>>,
    /// For each input, a row of `hidden`.
    expected: Vec<Vec<f32>>,
}

pub struct LoadedCase {
    buffers: Buffers,
    norm: NormKernel,
    pub product: Product,
}

impl ProductCase {
    /// It has no results, and so can only be timed.
    pub fn unchecked(ty: WeightType, rows: usize, cols: usize) -> Self {
        let weights = Weights::new(&llama(cols, rows, [1, 1, 8]), &[ty]);
        let program = weights.program.clone();
        let network = program.segments_of(0..1).end - 1;
        let mut pairs = program.segments[network].ops.windows(2);
        let found = pairs.find_map(|pair| match pair {
            [Op::Norm(Some(norm)), Op::Project(projection)] => Some((*norm, projection.clone())),
            _ => None,
        });
        let (norm, projection) = found.expect("a Llama's norm, and its gate and up");
        Self {
            weights,
            norm,
            projection,
            inputs: (0..INPUTS)
                .map(|seed| random(cols, 100 + seed as u64))
                .collect(),
            expected: Vec::new(),
        }
    }

    /// Each matrix has so many rows.
    pub fn new(ty: WeightType, rows: usize, cols: usize) -> Self {
        let mut case = Self::unchecked(ty, rows, cols);
        for input in &case.inputs {
            let normed = case.weights.norm(case.norm.weights, input);
            let row = case.expected.push_mut(vec![0.0; case.projection.stride]);
            for matrix in &case.projection.matrices {
                let results = case.weights.times(matrix.weights, &normed);
                row[matrix.column..][..rows].copy_from_slice(&results);
            }
        }
        case
    }

    pub fn load(
        &self,
        device: &Device,
        widths: &[Width],
        tokens: usize,
    ) -> Result<LoadedCase, Error> {
        let program = &self.weights.program;
        let buffers = Buffers::new(device, &sizes_for(program, tokens))?;
        let loader = Loader {
            widths,
            ..Loader::new(device, &buffers, program, &self.weights)
        };
        let readers = weights_of(std::slice::from_ref(&self.projection));
        let norm = NormKernel::load(&loader, Some(&self.norm), readers)?;
        let product = Product::load(&loader, &self.projection)?;
        for (token, input) in self.inputs.iter().cycle().take(tokens).enumerate() {
            let offset = 4 * token * stream_width(program);
            device.write(buffers.get("stream"), offset, bytemuck::cast_slice(input))?;
        }
        Ok(LoadedCase {
            buffers,
            norm,
            product,
        })
    }

    /// The largest in any of these runs. Writing a row too many is an error too.
    pub fn error(&self, device: &Device, runs: &[Run]) -> Result<f32, Error> {
        let stride = self.projection.stride;
        let widths: Vec<_> = runs.iter().map(|run| run.0).collect();
        let all_rows = 1 + runs.iter().map(|run| run.1).max().unwrap_or(0);
        let case = self.load(device, &widths, all_rows)?;
        let hidden = case.buffers.get("hidden");
        let mut largest = 0f32;
        for &run @ (_, rows, _) in runs {
            device.write(hidden, 0, &vec![0; 4 * all_rows * stride])?;
            case.record(device, run).submit(device)?;
            let found = device.download(hidden, all_rows * stride)?;
            let (written, rest) = found.split_at(rows * stride);
            for (found, expected) in written.chunks(stride).zip(self.expected.iter().cycle()) {
                largest = largest.max(error(found, expected));
            }
            if rest.iter().any(|value| *value != 0.0) {
                largest = largest.max(1.0);
            }
        }
        Ok(largest)
    }

    /// Work that is typical of this kind of kernel.
    pub fn timed_job(
        &self,
        device: &Device,
        kind: KernelKind,
        is_large: bool,
    ) -> Result<Recorder, Error> {
        let runs: &[Run] = match kind {
            KernelKind::Matvec => &[(Width::One, 1, false), (Width::Eight, 8, false)],
            KernelKind::Matmul if is_large => &[(Width::WideTile, 256, true)],
            KernelKind::Matmul => &[(Width::WideTile, 128, false)],
            KernelKind::Reduce | KernelKind::Attention => &[(Width::One, 1, false)],
        };
        let widths: Vec<_> = runs.iter().map(|run| run.0).collect();
        let case = self.load(device, &widths, runs[runs.len() - 1].1)?;
        let each = runs.iter().map(|run| case.record(device, *run));
        Ok(Recorder {
            dispatches: each.flat_map(|recorder| recorder.dispatches).collect(),
        })
    }
}

impl LoadedCase {
    fn record(&self, device: &Device, (width, rows, is_split): Run) -> Recorder {
        let mut pass = Pass::new(device, Plan::default());
        pass.tiling.forced_width = Some(width);
        pass.tiling.filling_workgroups = if is_split { FILLING_WORKGROUPS } else { 1 };
        let work = pass.work(rows);
        self.norm.record(&mut pass, 0, rows);
        self.product.record(&mut pass.recorder, work);
        pass.recorder
    }
}
