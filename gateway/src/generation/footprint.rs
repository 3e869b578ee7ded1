//! Estimates the gateway's memory for a request that runs.

use jitllm_proto::worker::{Alternative, Token};

use crate::model::events::Job;
use crate::model::queue::in_flight::PAUSE_BACKLOG;
use crate::model::ready::ReadyModel;
use crate::request::{Prompt, Request};

/// For its detokenizer, the text that its stops hold back, and its places in the queue's tables.
const CHOICE_BYTES: usize = 4096;
/// For each byte of a stop string, which all choices share.
const STOP_TABLE_BYTES: usize = 16;
/// The job has one, the reply has one, and one is on its way to the worker.
const PROMPT_COPIES: usize = 3;
const BIAS_BYTES: usize = 24;

/// The request's settings that its job does not show.
pub struct Footprint {
    stop_bytes: usize,
    alternatives: usize,
}

/// A `suffix` is copied for each prompt, so these may be far larger than the body.
pub fn infill_bytes(request: &Request) -> usize {
    let bytes = |prompt: &Prompt| match prompt {
        Prompt::Infill(infill) => infill.suffix.len(),
        _ => 0,
    };
    request.prompts.iter().map(bytes).sum()
}

impl Footprint {
    pub fn of(request: &Request) -> Self {
        Self {
            stop_bytes: request.stop.iter().map(String::len).sum(),
            alternatives: request.logprobs.unwrap_or(0) as usize,
        }
    }

    /// Returns what the job takes from its start, with as many events as may wait for its client.
    pub fn bytes(&self, job: &Job, loaded: &ReadyModel) -> usize {
        let per_prompt = job.choices as usize;
        let choices = job.prompts.len() * per_prompt;
        let prompt_tokens: usize = job.prompts.iter().map(|one| one.tokens.len()).sum();
        let reply_tokens: usize = job.prompts.iter().map(|one| one.max_tokens as usize).sum();

        let logits = job.submit.logits.as_ref();
        let settings_bytes = logits.map_or(0, |logits| {
            logits.grammar.as_ref().map_or(0, String::len) + logits.bias.len() * BIAS_BYTES
        });
        let copied_bytes = (PROMPT_COPIES + per_prompt) * prompt_tokens * size_of::<u32>()
            + choices * settings_bytes;

        let mut token_bytes = size_of::<(u32, Token)>();
        token_bytes += self.alternatives.next_power_of_two() * size_of::<Alternative>();
        // The worker runs on for a while before it hears of a pause, and a step may have drafts.
        let unread = 2 * PAUSE_BACKLOG * choices.min(loaded.ready.width as usize);
        let mut events = (per_prompt * reply_tokens).min(unread.max(choices));
        if job.submit.score_prompt {
            events += per_prompt * prompt_tokens;
        }
        if loaded.model.embeds() {
            token_bytes += loaded.model.spec.embedding_size() * size_of::<f32>();
        }

        self.stop_bytes * STOP_TABLE_BYTES
            + choices * CHOICE_BYTES
            + copied_bytes
            + events * token_bytes
    }
}
