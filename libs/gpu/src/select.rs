//! The kernels that make heads in `hidden` the input, and that multiply each by its own matrix.

use jitllm_model::ops::{HeadColumns, HeadProjections, weights_of};
use jitllm_model::{LANES, TensorId};

use crate::Error;
use crate::kernel::{BoundKernel, Variables, variables};
use crate::loader::{Loader, input_workgroups};
use crate::pass::Pass;
use crate::product::Product;

const THREADS: usize = 64;

pub struct SelectKernel {
    kernel: BoundKernel,
    /// For each token.
    workgroups: usize,
}

fn source_variables(heads: &HeadColumns) -> Variables {
    variables![
        column = heads.column,
        count = heads.count,
        step = heads.step,
        len = heads.len,
        stride = heads.stride,
    ]
}

impl SelectKernel {
    /// It makes one row of all heads.
    pub fn load(
        loader: &Loader,
        heads: &HeadColumns,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let width = heads.count * heads.len;
        let variables = [
            source_variables(heads),
            loader.input_variables(width, readers),
            variables![apart = false],
        ];
        Ok(Self {
            kernel: loader.bind("select", variables.concat(), &[])?,
            workgroups: input_workgroups(width, THREADS),
        })
    }

    pub fn record(&self, pass: &mut Pass) {
        let workgroups = [self.workgroups, pass.plan.tokens];
        pass.recorder.run("select", &self.kernel, &[], workgroups);
    }
}

pub struct HeadKernels {
    /// It makes a row for each head.
    select: SelectKernel,
    pub product: Product,
    heads: usize,
}

impl HeadKernels {
    pub fn load(loader: &Loader, op: &HeadProjections) -> Result<Self, Error> {
        let first = &op.heads[0].matrices[0];
        let results = first.rows.next_multiple_of(LANES);
        let variables = [
            source_variables(&op.from),
            loader.input_variables(op.from.len, weights_of(&op.heads)),
            variables![
                apart = true,
                carried = op.carried,
                carried_column = first.column + results,
                carried_room = op.step - results,
                carried_step = op.step,
            ],
        ];
        Ok(Self {
            select: SelectKernel {
                kernel: loader.bind("select", variables.concat(), &[])?,
                workgroups: op.from.count * input_workgroups(op.from.len, THREADS),
            },
            product: Product::load_heads(loader, &op.heads, op.step)?,
            heads: op.from.count,
        })
    }

    pub fn record(&self, pass: &mut Pass) {
        self.select.record(pass);
        let mut work = pass.work(pass.plan.tokens);
        work.jobs *= self.heads;
        self.product.record(&mut pass.recorder, work);
    }
}
