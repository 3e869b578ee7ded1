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
        for &scheduled in plan.sequences.iter().rev() {
            let sequence = &self.running[scheduled.index];
            let samples = outputs.split_off(outputs.len() - sequence.samples(scheduled.len));
            let scores = outputs.split_off(outputs.len() - sequence.scored_tokens(scheduled.len));
            if !scores.is_empty() {
                let position = sequence.computed + 1;
                let tokens = scores.into_iter().map(score).collect();
                self.emit(scheduled.id, EventKind::Scored { position, tokens });
            }
            self.commit_one(scheduled, samples, store);
        }
    }

    fn commit_one(
        &mut self,
        ScheduledSeq { id, index, len }: ScheduledSeq,
        mut samples: Vec<Output>,
        store: &mut impl BlockStore,
    ) {
        let sequence = &mut self.running[index];
        if !sequence.is_decoding() {
            self.totals.tokens_prefilled += len as u64;
        }
        let accepted = sequence.accepted(&samples);
        let drafted = std::mem::take(&mut sequence.draft).len();
        let valid = sequence.computed + len + accepted;
        // What a preemption makes it compute again is no gain to its key.
        let new_tokens = valid.saturating_sub(sequence.computed.max(sequence.charged));
        self.shares.charge(sequence, new_tokens);
        sequence.charged = sequence.charged.max(valid);
        sequence.last_step = self.totals.steps;
        self.totals.tokens_drafted += drafted as u64;
        self.totals.tokens_accepted += accepted as u64;
        if samples.is_empty() {
            self.emit(id, EventKind::Prefilled(valid));
        }

        // The samples after a wrong guess follow a text that never was.
        samples.truncate(accepted + 1);
        let sequence = &self.running[index];
        let mut has_ended = sequence.request.exports() && valid == sequence.len();
        for (rank, sample) in samples.into_iter().enumerate() {
            let kind = match sample {
                Output::Token(token) => EventKind::Token {
                    finish: self.append(index, &token),
                    token,
                    drafted: if rank == 0 { drafted } else { 0 },
                    was_drafted: rank < accepted,
                },
                Output::Embedding(embedding) => EventKind::Embedding(embedding),
                Output::NotFinite => EventKind::Failed(Failure::NotFinite),
            };
            has_ended = !matches!(kind, EventKind::Token { finish: None, .. });
            self.emit(id, kind);
        }

        let sequence = &mut self.running[index];
        if accepted == drafted || self.cache.can_cut_steps() {
            sequence.computed = valid;
            self.cache.commit(id, sequence.prefix(valid), store);
        }
        self.limits.tiles.release_computed(sequence);
        sequence.replayed = valid - sequence.computed;
        let is_fork = |token: &u32| self.limits.fork_tokens.contains(token);
        if has_ended {
            self.end(index, store);
        } else if sequence.is_decoding() && sequence.request.tokens.last().is_some_and(is_fork) {
            self.cache
                .mark_fork(id, sequence.prefix(sequence.computed), store);
        }
    }

    fn append(&mut self, index: usize, token: &SampledToken) -> Option<Finish> {
        self.totals.tokens_generated += 1;
        let request = &mut self.running[index].request;
        request.tokens.push(token.id);
        if !request.ignore_eos && self.limits.end_tokens.contains(&token.id) {
            Some(Finish::EndToken)
        } else if request.tokens.len() >= request.prompt_len + request.max_tokens {
            Some(Finish::Length)
        } else {
            None
        }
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
