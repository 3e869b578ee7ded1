//! Runs a plan on the make-believe model of `cache::testing`.

use jitllm_model::{Output, SampledToken};

use super::{Scheduler, StepPlan};
use crate::cache::testing::{FakeStore, hashes};
use crate::cache::{Piece, Prefix};

/// What that model answers, which is one of eight tokens.
pub fn next_token(tokens: &[u32]) -> u32 {
    (hashes(tokens)[tokens.len() - 1] >> 61) as u32
}

impl Scheduler {
    /// A quarter of the guesses are wrong.
    pub fn pretend_to_draft(&mut self, plan: &StepPlan, most_tokens: usize) {
        let mut spare_rows = self.limits.step_tokens - plan.decode_tokens;
        let mut drafts = Vec::new();
        for slot in self.draft_slots(plan, most_tokens).0 {
            let mut tokens = slot.request.tokens.clone();
            let len = slot.room.min(spare_rows);
            spare_rows -= len;
            for _ in 0..len {
                let is_wrong = hashes(&tokens)[tokens.len() - 1].is_multiple_of(4);
                tokens.push(next_token(&tokens) + u32::from(is_wrong));
            }
            drafts.push(tokens.split_off(tokens.len() - len));
        }
        self.set_drafts(plan, drafts);
    }

    /// Returns the offsets of the pieces, each with its sequence.
    pub fn pretend_to_export(
        &mut self,
        plan: &StepPlan,
        store: &FakeStore,
        next_offset: &mut u64,
    ) -> Vec<(u64, u64)> {
        let mut written = Vec::new();
        for mut outgoing in self.outgoing(plan) {
            for (index, block) in outgoing.blocks {
                *next_offset += 1;
                store
                    .exchange
                    .borrow_mut()
                    .insert(*next_offset, store.memory[&block.block]);
                written.push((outgoing.id, *next_offset));
                outgoing.parcel.pieces.push(Piece {
                    group: block.group,
                    index,
                    offset: *next_offset,
                    checksum: 0,
                });
            }
            self.note_exported(outgoing.id, outgoing.parcel, 0.0);
        }
        written
    }

    /// Panics if the plan is too large, or a sequence reads state that is not its own.
    pub fn pretend_to_run(&self, plan: &StepPlan, store: &mut FakeStore) -> Vec<Output> {
        assert!(plan.sequences.len() <= self.limits.max_batch);
        let mut outputs = Vec::new();
        for scheduled in &plan.sequences {
            let sequence = &self.running[scheduled.index];
            let known = sequence.prefix(sequence.computed + scheduled.len);
            let prefix = Prefix {
                owner: sequence.request.owner,
                tokens: &[known.tokens, &sequence.draft].concat(),
            };
            store.compute(&self.cache, scheduled.id, prefix, sequence.computed);
            for row in 0..sequence.samples(scheduled.len) {
                outputs.push(Output::Token(SampledToken {
                    id: next_token(&prefix.tokens[..sequence.len() + row]),
                    ..SampledToken::default()
                }));
            }
        }
        outputs
    }
}
