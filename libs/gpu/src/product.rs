//! Matrices on the device, and their products with the input.

use std::ops::Range;

use jitllm_container::layout::{GroupShape, PANEL_ROWS, panel_bytes};
use jitllm_container::{IQ4_LEVELS, Segment, Tensor, WeightType};
use wgpu::Buffer;

use crate::Error;
use crate::adjust::Adjust;
use crate::device::Device;
use crate::kernel::{Bound, variables};
use crate::recorder::Recorder;
use crate::scratch::Scratch;

/// The tokens that a workgroup of each kernel takes. The last is the tiled one.
pub const WIDTHS: [usize; 4] = [1, 4, 8, 64];
const TILED: usize = WIDTHS.len() - 1;
const TILE_PANELS: usize = 4;
/// Up to here, reading the weights again from the cache costs less than a tile that is mostly empty.
const MOST_UNTILED: usize = 24;
const MOST_GROUPS: usize = 65535;

/// Where a model's bytes come from.
pub trait Source {
    fn tensor(&self, name: &str) -> &Tensor;

    /// Shows `look` the `len` bytes of a segment.
    fn read(
        &self,
        segment: Segment,
        len: usize,
        look: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error>;
}

/// The rows that a product is for.
#[derive(Clone, Copy)]
pub struct Work {
    pub rows: usize,
    /// An index into [`WIDTHS`].
    pub kernel: usize,
    /// Workgroups along the rows.
    pub jobs: usize,
}

impl Work {
    /// `rows` are spread over `experts`, which is one for an ordinary matrix.
    pub fn new(rows: usize, experts: usize, forced: Option<usize>) -> Self {
        let each = (rows + experts / 2) / experts;
        let fitting = WIDTHS[..TILED].iter().position(|width| each <= *width);
        let kernel = forced.or(fitting).unwrap_or(if each <= MOST_UNTILED {
            TILED - 1
        } else {
            TILED
        });
        Self {
            rows,
            kernel,
            jobs: rows.min(rows.div_ceil(WIDTHS[kernel]) + experts - 1),
        }
    }
}

/// Consecutive panels of one type. `first` counts over all of an expert's matrices.
#[derive(Clone, Copy, PartialEq)]
struct Band {
    ty: WeightType,
    first: usize,
    panels: usize,
}

/// One buffer: the same band of some experts.
struct Piece {
    band: Band,
    experts: Range<usize>,
    buffer: Buffer,
    kernels: Vec<Bound>,
}

/// Where a product writes, and what it reads.
pub struct Wiring {
    pub out: &'static str,
    /// The floats in a row of `out`.
    pub stride: usize,
    /// For experts: how many rows of the output share a row of the input.
    pub routed: Option<usize>,
}

/// Matrices that share an input, side by side in the output.
pub struct Product {
    name: &'static str,
    wiring: Wiring,
    pieces: Vec<Piece>,
    pub adjusts: Vec<Adjust>,
}

fn bands(matrices: &[&Tensor], limit: usize) -> Vec<Band> {
    let mut bands = Vec::new();
    let mut first = 0;
    for alike in matrices.chunk_by(|a, b| a.plan.ty == b.plan.ty) {
        let ty = alike[0].plan.ty;
        let end = first
            + alike
                .iter()
                .map(|m| m.plan.rows.div_ceil(PANEL_ROWS))
                .sum::<usize>();
        let most = (limit / panel_bytes(ty, alike[0].plan.cols)).clamp(1, MOST_GROUPS);
        bands.extend((first..end).step_by(most).map(|first| Band {
            ty,
            first,
            panels: most.min(end - first),
        }));
        first = end;
    }
    bands
}

impl Product {
    /// Uploads each expert's matrices, in buffers no larger than the device can bind.
    pub fn load(
        (device, scratch): (&Device, &Scratch),
        source: &dyn Source,
        name: &'static str,
        experts: &[Vec<&Tensor>],
        wiring: Wiring,
    ) -> Result<Self, Error> {
        let limit = device.adapter.binding_bytes as usize;
        let cols = experts[0][0].plan.cols;
        let layouts: Vec<_> = experts
            .iter()
            .map(|matrices| bands(matrices, limit))
            .collect();
        let mut pieces: Vec<Piece> = Vec::new();
        let mut first: _ = 0;
        for alike in layouts.chunk_by(|a, b| a == b) {
            for &band in &alike[0] {
                let bytes = band.panels * panel_bytes(band.ty, cols);
                let end = first + alike.len();
                let most = (limit / bytes).max(1);
                for experts in (first..end)
                    .step_by(most)
                    .map(|first| first..end.min(first + most))
                {
                    let buffer = device.storage(experts.len() * bytes)?;
                    let buffers =
                        scratch.with(&[("weights", &buffer), ("out", scratch.get(wiring.out))]);
                    let bind = |kernel| {
                        bind(
                            device,
                            band.ty,
                            cols,
                            kernel,
                            wiring.routed.is_some(),
                            &buffers,
                        )
                    };
                    let kernels = (0..WIDTHS.len()).map(bind).collect::<Result<_, _>>()?;
                    pieces.push(Piece {
                        band,
                        experts,
                        buffer,
                        kernels,
                    });
                }
            }
            first += alike.len();
        }
        let product = Self {
            name,
            wiring,
            pieces,
            adjusts: Vec::new(),
        };
        for (expert, matrices) in experts.iter().enumerate() {
            product.upload(device, source, expert, matrices)?;
        }
        Ok(product)
    }

    fn upload(
        &self,
        device: &Device,
        source: &dyn Source,
        expert: usize,
        matrices: &[&Tensor],
    ) -> Result<(), Error> {
        let mut first = 0;
        for Tensor { plan, segments } in matrices {
            let size = panel_bytes(plan.ty, plan.cols);
            for segment in segments {
                let end = first + segment.rows.div_ceil(PANEL_ROWS);
                source.read(*segment, (end - first) * size, &mut |bytes| {
                    for Piece {
                        band,
                        experts,
                        buffer,
                        ..
                    } in self
                        .pieces
                        .iter()
                        .filter(|piece| piece.experts.contains(&expert))
                    {
                        let from = first.max(band.first);
                        let to = end.min(band.first + band.panels);
                        if from < to {
                            let panel = (expert - experts.start) * band.panels + from - band.first;
                            device.write(
                                buffer,
                                panel * size,
                                &bytes[(from - first) * size..(to - first) * size],
                            )?;
                        }
                    }
                    Ok(())
                })?;
                first = end;
            }
        }
        Ok(())
    }

    pub fn types(&self) -> impl Iterator<Item = WeightType> {
        self.pieces.iter().map(|piece| piece.band.ty)
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.pieces
            .iter()
            .map(|piece| &piece.buffer)
            .chain(self.adjusts.iter().flat_map(|adjust| &adjust.buffers))
    }

    pub fn record(&self, recorder: &mut Recorder, Work { rows, kernel, jobs }: Work) {
        let Wiring { stride, routed, .. } = self.wiring;
        for Piece {
            band,
            experts,
            kernels,
            ..
        } in &self.pieces
        {
            let arguments = [
                rows,
                band.panels,
                4 * band.first,
                stride / 4,
                experts.start,
                experts.len(),
                routed.unwrap_or(1),
            ];
            let groups = band
                .panels
                .div_ceil(if kernel == TILED { TILE_PANELS } else { 1 });
            recorder.run(self.name, &kernels[kernel], &arguments, [groups, jobs]);
        }
        self.adjusts
            .iter()
            .for_each(|adjust| adjust.record(recorder, rows));
    }
}

/// Whether weights of this type are multiplied with activations that are rounded to bytes.
pub fn is_packed(device: &Device, ty: WeightType) -> bool {
    device.features.int8 && ty.is_quantised()
}

fn bind(
    device: &Device,
    ty: WeightType,
    cols: usize,
    kernel: usize,
    routed: bool,
    buffers: &[(&str, &Buffer)],
) -> Result<Bound, Error> {
    let packed = is_packed(device, ty);
    // f16 lacks the precision of F32 weights, and the range of BF16 ones.
    let halves =
        device.features.f16 && !packed && !matches!(ty, WeightType::F32 | WeightType::BF16);
    let mut variables = variables![
        ty = ty.to_string(),
        quantised = ty.is_quantised(),
        cols = cols,
        tokens = WIDTHS[kernel],
        routed = routed,
        packed = packed,
        halves = halves,
        bits = ty.bits(),
        two_scales = ty.scales_per_run() == 2,
        levels = IQ4_LEVELS
            .as_chunks()
            .0
            .iter()
            .map(|four| u32::from_le_bytes(four.map(|level: i8| level as u8)))
            .collect::<Vec<_>>(),
    ];
    if ty.is_quantised() {
        let shape = GroupShape::of(ty);
        variables.extend(variables![
            group_runs = shape.runs,
            head_bytes = shape.head_bytes,
            run_bytes = shape.run_bytes
        ]);
    }
    device.bind(
        if kernel == TILED { "matmul" } else { "matvec" },
        variables,
        buffers,
    )
}
