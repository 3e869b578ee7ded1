//! Records the outcome of a step. Until then, the step has changed no sequence.

use jitllm_model::{Output, SampledToken};

use super::Scheduler;
use super::event::{EventKind, Failure, Finish};
use super::plan::{ScheduledSeq, StepPlan};
use crate::cache::BlockStore;

impl Scheduler {
    /// `outputs` answer the requests of the plan's [`Self::batch`].
    pub fn commit(
        &mut self,
        plan: &StepPlan,
        mut outputs: Vec<Output>,
        store: &mut impl BlockStore,
    ) {
        self.totals.steps += 1;
        self.totals.joint_steps += u64::from(plan.sequences.len() > 1);
        // Backwards, so that a removal moves no sequence that is still to come.
        for &ScheduledSeq { id, index, len } in plan.sequences.iter().rev() {
            let sequence = &mut self.running[index];
            let next = if len == sequence.remaining() {
                outputs.pop()
            } else {
                None
            };
            let scores = outputs.split_off(outputs.len() - sequence.scored_tokens(len));
            let first_scored = sequence.computed + 1;
            if !sequence.is_decoding() {
                self.totals.tokens_prefilled += len as u64;
            }
            sequence.computed += len;
            self.cache
                .commit(id, sequence.prefix(sequence.computed), store);

            let kind = match next {
                None => EventKind::Prefilled(sequence.computed),
                Some(Output::Token(token)) => self.append(index, token),
                Some(Output::Embedding(embedding)) => EventKind::Embedding(embedding),
                Some(Output::NotFinite) => EventKind::Failed(Failure::NotFinite),
            };
            if !matches!(
                kind,
                EventKind::Prefilled(_) | EventKind::Token { finish: None, .. }
            ) {
                self.retire(index, store);
            }
            if !scores.is_empty() {
                let tokens = scores.into_iter().map(score).collect();
                self.emit(
                    id,
                    EventKind::Scored {
                        position: first_scored,
                        tokens,
                    },
                );
            }
            self.emit(id, kind);
        }
    }

    fn append(&mut self, index: usize, token: SampledToken) -> EventKind {
        self.totals.tokens_generated += 1;
        let request = &mut self.running[index].request;
        request.tokens.push(token.id);
        let finish = if !request.ignore_eos && self.limits.end_tokens.contains(&token.id) {
            Some(Finish::EndToken)
        } else if request.tokens.len() >= request.prompt_len + request.max_tokens {
            Some(Finish::Length)
        } else {
            None
        };
        EventKind::Token { token, finish }
    }
}

fn score(output: Output) -> SampledToken {
    match output {
        Output::Token(token) => token,
        Output::Embedding(_) | Output::NotFinite => SampledToken {
            logprob: f32::NAN,
            ..SampledToken::default()
        },
    }
}
