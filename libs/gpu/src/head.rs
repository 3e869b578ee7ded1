//! The kernels that turn the residual stream into logits, and logits into tokens.

use std::ops::Range;

use jitllm_model::ops::{LogitScaling, Norm, Projection, weights_of};
use jitllm_model::{Alternative, Output, SampleRequest, SampledToken};
use jitllm_planner::gpu::{LOGIT_ROWS, MAX_ALTERNATIVES, REQUEST_WORDS};
use wgpu::Buffer;

use crate::Error;
use crate::kernel::{BoundKernel, float, variables};
use crate::loader::Loader;
use crate::norm::NormKernel;
use crate::pass::Pass;
use crate::product::{Product, Work};

const NONE: u32 = u32::MAX;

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

    /// Computes the logits of these of the plan's output rows.
    pub fn record_logits(&self, pass: &mut Pass, outputs: Range<usize>) {
        self.norm
            .record(pass, pass.plan.output_rows + outputs.start, outputs.len());
        self.logits.record(
            &mut pass.recorder,
            Work::new(outputs.len(), 1, pass.forced_kernel),
        );
    }

    /// Answers the plan's first `count` requests.
    pub fn record_samples(&self, pass: &mut Pass, count: usize) {
        for first in (0..count).step_by(LOGIT_ROWS) {
            let rows = LOGIT_ROWS.min(count - first);
            self.record_logits(pass, first..first + rows);
            let arguments = [pass.plan.requests + first * REQUEST_WORDS, first];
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
        vocabulary = loader.program.vocab_size,
        logit_scale = float(scaling.scale),
        logit_cap = scaling.cap.map(float),
        result_pairs = 1 + MAX_ALTERNATIVES,
    ];
    loader.bind("sample", variables, &[])
}

fn alternatives(request: &SampleRequest, vocab_size: usize) -> Option<usize> {
    let count = request.params.logprobs? as usize;
    Some(count.min(MAX_ALTERNATIVES).min(vocab_size))
}

/// A request as `shaders/sample.wgsl` reads it. `uniform` is its random number.
pub fn encode_request(
    request: &SampleRequest,
    uniform: f64,
    vocab_size: usize,
) -> [u32; REQUEST_WORDS] {
    let params = request.params;
    let temperature = if params.is_greedy() {
        0.0
    } else {
        params.temperature
    };
    [
        temperature.to_bits(),
        params.top_k,
        params.top_p.to_bits(),
        params.min_p.to_bits(),
        (uniform as f32).min(1f32.next_down()).to_bits(),
        alternatives(request, vocab_size).map_or(NONE, |count| count as u32),
        request.given.unwrap_or(NONE),
        0,
    ]
}

/// A result is the token and then its alternatives. An id outside the vocabulary ends it.
pub fn decode_result(request: &SampleRequest, vocab_size: usize, result: &[u8]) -> Output {
    let words = result.as_chunks::<4>().0;
    let pairs = words.as_chunks().0.iter().map(|[id, logprob]| Alternative {
        id: u32::from_le_bytes(*id),
        logprob: f32::from_le_bytes(*logprob),
    });
    let mut pairs = pairs.take_while(|pair| (pair.id as usize) < vocab_size);
    let Some(Alternative { id, logprob }) = pairs.next() else {
        return Output::NotFinite;
    };
    let alternatives = pairs
        .take(alternatives(request, vocab_size).unwrap_or(0))
        .collect();
    Output::Token(SampledToken {
        id,
        logprob,
        alternatives,
    })
}
