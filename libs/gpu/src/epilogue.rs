//! The kernel for the bias, the limits and the norm that follow some matrices.

use jitllm_model::ops::Matrix;
use wgpu::Buffer;

use crate::Error;
use crate::kernel::{BoundKernel, clip_variables, float, variables};
use crate::loader::Loader;
use crate::recorder::Recorder;

pub struct EpilogueKernel {
    kernel: BoundKernel,
    /// The column and the stride of the results.
    arguments: [usize; 2],
    workgroups: usize,
    pub weights: Vec<Buffer>,
}

impl EpilogueKernel {
    /// The matrix's results are in `target`, whose rows are `stride` floats apart. The rows of an
    /// expert's results are pairs of a token and an expert.
    pub fn load(
        loader: &Loader,
        matrix: &Matrix,
        target: &Buffer,
        stride: usize,
        is_expert: bool,
    ) -> Result<Self, Error> {
        let norm = matrix.epilogue.norm;
        let bias = matrix
            .epilogue
            .bias
            .map(|bias| loader.vector(bias))
            .transpose()?;
        let weights = norm
            .and_then(|norm| norm.weights)
            .map(|id| loader.vector(id))
            .transpose()?;
        let len = norm.map_or(matrix.rows, |norm| norm.len);
        let variables = variables![
            len = len,
            biased = bias.is_some(),
            normalised = norm.is_some(),
            weighed = weights.is_some(),
            routed = is_expert,
            norm_epsilon = float(norm.map_or(0.0, |norm| norm.epsilon)),
        ];
        let variables = [variables, clip_variables(matrix.epilogue.limits)].concat();
        let mut own = vec![("values", target)];
        own.extend(bias.iter().map(|buffer| ("bias", buffer)));
        own.extend(weights.iter().map(|buffer| ("weights", buffer)));
        Ok(Self {
            kernel: loader.bind("epilogue", variables, &own)?,
            arguments: [matrix.column, stride],
            workgroups: matrix.rows / len,
            weights: bias.into_iter().chain(weights).collect(),
        })
    }

    pub fn record(&self, recorder: &mut Recorder, rows: usize) {
        recorder.run(
            "adjust",
            &self.kernel,
            &self.arguments,
            [self.workgroups, rows],
        );
    }
}
