//! The kernel that adds the pending output to the residual stream, and normalises the sum.

use jitllm_model::TensorId;
use jitllm_model::ops::Norm;
use jitllm_planner::gpu::stream_width;
use wgpu::Buffer;

use crate::Error;
use crate::kernel::{BoundKernel, float, variables};
use crate::loader::Loader;
use crate::pass::Pass;

pub struct NormKernel {
    kernel: BoundKernel,
    pub weights: Option<Buffer>,
}

impl NormKernel {
    /// Without `norm`, the input is the stream itself. Without `readers`, no input is written.
    pub fn load(
        loader: &Loader,
        norm: Option<&Norm>,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let upload = |norm: &Norm| {
            let ids: Vec<_> = [norm.weights].into_iter().chain(norm.bias).collect();
            loader.vectors(&ids, stream_width(loader.program))
        };
        let weights = norm.map(upload).transpose()?;
        let mut variables = loader.input_variables(loader.program.width, readers);
        variables.extend(variables![
            threads = loader.row_threads(loader.program.width),
            normalised = norm.is_some(),
            centred = norm.is_some_and(|norm| norm.bias.is_some()),
            replaces_stream = norm.is_some_and(|norm| norm.replaces_stream),
            norm_epsilon = float(norm.map_or(0.0, |norm| norm.epsilon)),
        ]);
        let own: Vec<_> = weights.iter().map(|buffer| ("weights", buffer)).collect();
        Ok(Self {
            kernel: loader.bind("norm", variables, &own)?,
            weights,
        })
    }

    /// `list` is where the plan lists the rows' tokens, or zero for the first tokens.
    pub fn record(&self, pass: &mut Pass, list: usize, rows: usize) {
        let arguments = match pass.pending {
            None => [list, 0, 0, 0, 1f32.to_bits() as usize],
            Some(residual) => [
                list,
                residual.experts_used.unwrap_or(1),
                usize::from(residual.experts_used.is_some()),
                residual.scale.to_bits() as usize,
                residual.stream_scale.to_bits() as usize,
            ],
        };
        pass.recorder
            .run("norm", &self.kernel, &arguments, [rows, 1]);
    }
}
