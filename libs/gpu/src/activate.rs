//! The kernel that makes the activation of `hidden` the input.

use jitllm_model::ops::Activate;
use jitllm_model::{Activation, TensorId};

use crate::Error;
use crate::kernel::{BoundKernel, float, variables};
use crate::loader::{Loader, input_workgroups};
use crate::pass::Pass;

pub struct ActivateKernel {
    kernel: BoundKernel,
    width: usize,
}

impl ActivateKernel {
    pub fn load(
        loader: &Loader,
        op: &Activate,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let mut variables = loader.input_variables(op.width, readers);
        variables.extend(match op.activation {
            Activation::ClampedSwiglu { alpha, limit } => variables![
                activation = "ClampedSwiglu",
                alpha = float(alpha),
                limit = float(limit),
            ],
            plain => variables![activation = format!("{plain:?}")],
        });
        variables.extend(variables![
            stride = op.stride,
            up_column = op.up_column,
            input_column = op.input_column,
            weight_column = op.weight_column,
            inputs_width = loader.inputs_width,
        ]);
        Ok(Self {
            kernel: loader.bind("activate", variables, &[])?,
            width: op.width,
        })
    }

    pub fn record(&self, pass: &mut Pass, rows: usize) {
        let workgroups = [input_workgroups(self.width, 128), rows];
        pass.recorder.run("activate", &self.kernel, &[], workgroups);
    }
}
