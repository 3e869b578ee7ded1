//! The kernels of recurrent layers. A thread keeps its share of a state through a chunk's tokens.

use jitllm_model::ops::{Convolution, HeadColumns, Scan, ScanRule};
use jitllm_model::{HeadOrder, TensorId};
use wgpu::Buffer;

use crate::Error;
use crate::cache_kernel::CacheKernel;
use crate::kernel::{BoundKernel, Variables, float, variables};
use crate::loader::Loader;
use crate::pass::Pass;
use crate::select::SelectKernel;

/// Those of `shaders/state.wgsl`.
fn state_variables(loader: &Loader, layer: usize) -> Variables {
    let shape = loader.program.kv.state_shape(layer);
    variables![
        tiles = shape.tiles,
        piece_lines = shape.piece_lines,
        piece_vectors = shape.piece_vectors,
        pieces_per_block = shape.pieces_per_block,
        state_blocks = shape.blocks(),
    ]
}

pub struct ConvolveKernel {
    pub kernel: CacheKernel,
    channels: usize,
}

impl ConvolveKernel {
    pub fn load(loader: &Loader, op: &Convolution) -> Result<Self, Error> {
        let own = variables![
            channels = op.channels,
            taps = op.taps,
            stride = op.stride,
            biased = op.bias.is_some(),
            factor_column = op.factor_column,
            activated = op.is_activated,
        ];
        let variables = [state_variables(loader, op.layer), own].concat();
        let mut kernel = CacheKernel::new(loader, "convolve", op.layer, variables);
        kernel.own.push(("weights", loader.vector(op.weights)?));
        if let Some(bias) = op.bias {
            kernel.own.push(("bias", loader.vector(bias)?));
        }
        Ok(Self {
            kernel,
            channels: op.channels,
        })
    }

    pub fn record(&self, pass: &mut Pass) {
        let chunks = pass.plan.chunks;
        let workgroups = [self.channels.div_ceil(64), chunks.count];
        self.kernel
            .record(&mut pass.recorder, "convolution", chunks, workgroups);
    }
}

pub struct ScanKernels {
    op: Scan,
    inputs: BoundKernel,
    pub scan: CacheKernel,
    results: BoundKernel,
    select: SelectKernel,
    pub weights: [Buffer; 2],
}

impl ScanKernels {
    pub fn load(
        loader: &Loader,
        op: &Scan,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let Scan { spec, columns, .. } = op;
        let shared = variables![
            delta = matches!(op.rule, ScanRule::GatedDelta),
            heads = spec.heads,
            key_heads = spec.key_heads,
            key_size = spec.key_size,
            value_size = spec.value_size,
            tiles_per_head = spec.tiles_per_head(),
            tiled = spec.head_order == HeadOrder::Tiled,
            queries = columns.queries,
            keys = columns.keys,
            values = columns.values,
            gate = columns.gate,
            steps = columns.steps,
            strengths = columns.strengths,
            stride = columns.end,
            length_epsilon = float(Scan::LENGTH_EPSILON),
            least_exponent = float(Scan::LEAST_EXPONENT),
            norm_epsilon = float(op.epsilon),
        ];
        let variables = [state_variables(loader, op.layer), shared.clone()].concat();
        let mut scan = CacheKernel::new(loader, "scan", op.layer, variables);
        if let ScanRule::Mamba2 { skip } = op.rule {
            scan.own.push(("skips", loader.vector(skip)?));
        }
        let rates = loader.vector(op.rates)?;
        let norm = loader.vector(op.norm_weights)?;
        // The gated results take the place of their gates.
        let results = HeadColumns {
            column: columns.gate,
            count: 1,
            step: spec.value_width(),
            len: spec.value_width(),
            stride: columns.end,
        };
        Ok(Self {
            op: *op,
            inputs: loader.bind("scan_inputs", shared.clone(), &[("rates", &rates)])?,
            scan,
            results: loader.bind("scan_results", shared, &[("weights", &norm)])?,
            select: SelectKernel::load(loader, &results, readers)?,
            weights: [rates, norm],
        })
    }

    pub fn record(&self, pass: &mut Pass) {
        let spec = &self.op.spec;
        let tokens = pass.plan.tokens;
        let chunks = pass.plan.chunks;
        let norms = match self.op.rule {
            ScanRule::GatedDelta => spec.heads,
            ScanRule::Mamba2 { .. } => spec.key_heads,
        };
        pass.recorder
            .run("scan", &self.inputs, &[], [spec.key_heads, tokens]);
        let workgroups = [spec.tiles(), chunks.count];
        self.scan
            .record(&mut pass.recorder, "scan", chunks, workgroups);
        pass.recorder
            .run("scan", &self.results, &[], [norms, tokens]);
        self.select.record(pass);
    }
}
