//! Gives sequences room for drafts, and finds how much of each a step has accepted.

use jitllm_model::{Batch, BlockTable, Output};

use super::plan::{ScheduledSeq, StepPlan};
use super::sequence::Sequence;
use super::{Request, Scheduler};
use crate::cache::CacheManager;

/// A recurrent state is not left further behind than this many tokens. A reply's checkpoint may be
/// there, and the next turn then computes them again.
const MAX_UNCOMMITTED: usize = 16;

/// A sequence that decodes, and what a draft for it may be.
pub struct DraftSlot<'a> {
    pub request: &'a Request,
    /// The most tokens of the draft. Their positions are reserved.
    pub room: usize,
    /// Its rows without a draft.
    pub known_rows: usize,
    pub row_work: f64,
}

/// The rows of a sequence that a step has shown to be its own.
pub struct AcceptedRows<'a> {
    pub request: &'a Request,
    /// Of the first, in the batch and in the sequence.
    pub first_row: usize,
    pub position: usize,
    /// The token that follows each.
    pub next_tokens: Vec<u32>,
    pub tables: &'a [BlockTable],
}

impl Sequence {
    /// How many tokens of its draft the samples agree with. There is one before each, and one more.
    pub(super) fn accepted(&self, samples: &[Output]) -> usize {
        let agrees = |(guess, sample): &(&u32, &Output)| matches!(sample, Output::Token(token) if token.id == **guess);
        self.draft.iter().zip(samples).take_while(agrees).count()
    }
}

impl Scheduler {
    /// One for each sequence of a plan that only decodes. No sequence is preempted for a draft.
    pub fn draft_slots(
        &mut self,
        plan: &StepPlan,
        most_tokens: usize,
    ) -> (Vec<DraftSlot<'_>>, &mut CacheManager) {
        let most_rows = match self.cache.can_cut_steps() {
            true => self.limits.chunk_tokens,
            false => self.limits.chunk_tokens.min(MAX_UNCOMMITTED),
        };
        let mut slots = Vec::new();
        for &ScheduledSeq { id, index, len } in &plan.sequences {
            let sequence = &self.running[index];
            let request = &sequence.request;
            let to_go = request.prompt_len + request.max_tokens - sequence.len();
            let wanted = most_tokens
                .min(to_go.saturating_sub(1))
                .min(most_rows.saturating_sub(len));
            slots.push(DraftSlot {
                request,
                room: self.cache.reserve_spare(id, sequence.len(), wanted),
                known_rows: len,
                row_work: self.limits.token_work(sequence.len()),
            });
        }
        (slots, &mut self.cache)
    }

    /// `drafts` has one for each slot. A draft stops before an end token, whose row has no use,
    /// and before a fork token, where a step has to end. One that was copied from the prompt stops
    /// before an image.
    pub fn set_drafts(&mut self, plan: &StepPlan, drafts: Vec<Vec<u32>>) {
        for (scheduled, mut draft) in plan.sequences.iter().zip(drafts) {
            let end = draft.iter().position(|token| {
                *token >= Batch::IMAGE_TOKEN
                    || self.limits.end_tokens.contains(token)
                    || self.limits.fork_tokens.contains(token)
            });
            draft.truncate(end.unwrap_or(usize::MAX));
            self.running[scheduled.index].draft = draft;
        }
    }

    /// In passes of one token through the weights.
    pub fn draft_work(&self) -> f64 {
        let work = |each: &Sequence| each.draft.len() as f64 * self.limits.token_work(each.len());
        self.running.iter().map(work).sum()
    }

    /// What [`Self::commit`] is about to accept.
    pub fn accepted_rows(&self, plan: &StepPlan, mut outputs: &[Output]) -> Vec<AcceptedRows<'_>> {
        let mut all = Vec::new();
        let mut first_row = 0;
        for &ScheduledSeq { id, index, len } in &plan.sequences {
            let sequence = &self.running[index];
            let (samples, rest) =
                outputs[sequence.scored_tokens(len)..].split_at(sequence.samples(len));
            outputs = rest;
            let known = sequence.request.tokens[sequence.computed + 1..]
                .iter()
                .take(len);
            let new = samples.iter().take(sequence.accepted(samples) + 1);
            let new = new.filter_map(|sample| match sample {
                Output::Token(token) => Some(&token.id),
                Output::Embedding(_) | Output::NotFinite => None,
            });
            all.push(AcceptedRows {
                request: &sequence.request,
                first_row,
                position: sequence.computed,
                next_tokens: known.chain(new).copied().collect(),
                tables: self.cache.tables(id),
            });
            first_row += len + sequence.draft.len();
        }
        all.retain(|rows| !rows.next_tokens.is_empty());
        all
    }

    /// For a draft model, whose sequences follow another model's: puts `tokens` in place of those
    /// from `kept` on, which must not have been computed. The sequence then runs like a prompt.
    pub fn replace_tokens(&mut self, id: u64, kept: usize, tokens: impl Iterator<Item = u32>) {
        if let Some(sequence) = self.find(id) {
            sequence.request.tokens.truncate(kept);
            sequence.request.tokens.extend(tokens);
            sequence.request.prompt_len = sequence.len();
            sequence.is_paused = false;
        }
    }
}
