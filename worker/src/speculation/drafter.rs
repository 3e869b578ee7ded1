//! The interface of everything that guesses a sequence's next tokens.

use jitllm_model::{SampleRequest, SampledToken, SamplingParams};

use super::acceptance::Evidence;
use crate::Error;
use crate::cache::CacheManager;
use crate::pager::Frames;
use crate::runner::ModelRunner;
use crate::scheduler::Request;

#[derive(Clone, Copy)]
pub struct Guess {
    pub token: u32,
    pub evidence: Evidence,
}

/// One drafter's guesses for one sequence.
pub struct Draft<'a> {
    pub request: &'a Request,
    pub guesses: Vec<Guess>,
    /// The most guesses that the step could verify.
    pub room: usize,
}

/// What a drafter may use of the model that it drafts for.
pub struct Target<'a> {
    pub runner: &'a mut ModelRunner<Frames>,
    pub cache: &'a mut CacheManager,
    /// How long the drafter may take to catch up with tokens that it has not seen.
    pub spare_seconds: f64,
}

pub trait Drafter {
    /// One round: it adds guesses to those of the drafts for which it has any.
    fn extend(&mut self, drafts: &mut [&mut Draft], target: &mut Target) -> Result<(), Error>;

    /// What a round for so many sequences takes.
    fn round_seconds(&self, sequences: usize) -> f64;

    /// The request has ended.
    fn forget(&mut self, request: &Request);
}

impl Guess {
    /// From the answer to a [`guess_request`].
    pub fn of_model(token: &SampledToken) -> Self {
        Self {
            token: token.id,
            evidence: Evidence::Confidence(token.logprob.exp()),
        }
    }
}

/// A drafter that draws the model's own random number for a position agrees with it more often.
pub fn guess_request(params: SamplingParams, position: usize) -> SampleRequest<'static> {
    SampleRequest {
        params: SamplingParams {
            logprobs: Some(0),
            ..params
        },
        position,
        ..SampleRequest::GREEDY
    }
}
