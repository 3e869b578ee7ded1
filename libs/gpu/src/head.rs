//! The kernels that turn the residual stream into logits, and logits into tokens.

use std::ops::Range;

use jitllm_model::FORBIDDEN_LOGIT;
use jitllm_model::ops::{LogitScaling, Norm, Projection, weights_of};
use jitllm_planner::gpu::{LOGIT_ROWS, MAX_ALTERNATIVES, REQUEST_WORDS};
use wgpu::Buffer;

use crate::Error;
use crate::kernel::{BoundKernel, float, variables};
use crate::loader::Loader;
use crate::norm::NormKernel;
use crate::pass::Pass;
use crate::product::Product;

pub struct Head {
    norm: NormKernel,
    logits: Product,
    sample: BoundKernel,
}

impl Head {
    pub fn load(
        loader: &Loader,
        norm: Option<&Norm>,
        logits: &Projection,
        scaling: LogitScaling,
    ) -> Result<Self, Error> {
        Ok(Self {
            logits: Product::load(loader, logits)?,
            norm: NormKernel::load(loader, norm, weights_of(std::slice::from_ref(logits)))?,
            sample: bind_sample(loader, scaling)?,
        })
    }

    /// Answers these of the plan's output rows, whose requests are the first in their buffer.
    pub fn record(&self, pass: &mut Pass, outputs: Range<usize>) {
        for first in outputs.clone().step_by(LOGIT_ROWS) {
            let rows = LOGIT_ROWS.min(outputs.end - first);
            let work = pass.work(rows);
            self.norm.record(pass, pass.plan.output_rows + first, rows);
            self.logits.record(&mut pass.recorder, work);
            let arguments = [(first - outputs.start) * REQUEST_WORDS, first];
            pass.recorder
                .run("sample", &self.sample, &arguments, [rows, 1]);
        }
    }

    pub fn weights(&self) -> impl Iterator<Item = &Buffer> {
        self.logits.weights().chain(&self.norm.weights)
    }
}

pub fn bind_sample(loader: &Loader, scaling: LogitScaling) -> Result<BoundKernel, Error> {
    let variables = variables![
        // It has a thread for each of 256 buckets.
        threads = loader.row_threads(loader.program.vocab_size).max(256),
        vocabulary = loader.program.vocab_size,
        logit_scale = float(scaling.scale),
        logit_cap = scaling.cap.map(float),
        forbidden_logit = float(FORBIDDEN_LOGIT),
        request_words = REQUEST_WORDS,
        result_pairs = 1 + MAX_ALTERNATIVES,
    ];
    loader.bind("sample", variables, &[])
}
