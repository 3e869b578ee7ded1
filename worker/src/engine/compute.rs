//! From a step's plan to its tokens.

use jitllm_proto::worker::{Scores, Token, event::Kind};

use super::Engine;
use crate::Error;
use crate::model::Batch;
use crate::sampler::Pick;
use crate::scheduler::Plan;

impl Engine {
    /// False if a sequence had to be ended, which spoils the step's plan.
    pub(super) fn prepare_steering(&mut self) -> bool {
        let mut work: Vec<_> = self
            .scheduler
            .steered()
            .map(|sequence| (sequence, Ok(())))
            .collect();
        self.model
            .pool()
            .for_each(work.iter_mut(), |(sequence, result), _| {
                if let Some(steering) = &mut sequence.steering {
                    *result = steering.follow(&sequence.tokens, sequence.prompt_len);
                }
            });
        let failures: Vec<_> = work
            .into_iter()
            .filter_map(|(sequence, result)| Some((sequence.id, result.err()?)))
            .collect();
        for (id, why) in &failures {
            self.scheduler.cancel(*id, &mut self.store);
            self.scheduler.tell(*id, Kind::Refused(why.clone()));
        }
        failures.is_empty()
    }

    /// After a page could not be read, this finds the sequences that need it, and gives the disk a second try.
    pub(super) fn compute_one_by_one(&mut self, plan: &Plan) -> Result<(), Error> {
        // Backwards, so that a removal moves no sequence that is still to come.
        for &share in plan.shares.iter().rev() {
            let alone = Plan {
                shares: vec![share],
                ..Plan::default()
            };
            let id = self.scheduler.sequence(share).id;
            match self.compute(&alone) {
                Ok(sampled) => self.scheduler.commit(&alone, sampled, &mut self.store),
                Err(Error::Unreadable(why)) => {
                    self.scheduler.cancel(id, &mut self.store);
                    self.scheduler.tell(id, Kind::Unreadable(why));
                }
                Err(error) => return self.fall_back(error),
            }
        }
        Ok(())
    }

    /// Returns an entry for each share that reaches its sequence's end, and reports the scores of prompts.
    pub(super) fn compute(&mut self, plan: &Plan) -> Result<Vec<Option<Token>>, Error> {
        let mut batch = Batch::default();
        let mut wanted = Vec::new();
        for &share in &plan.shares {
            let sequence = self.scheduler.sequence(share);
            let first_row = batch.tokens.len();
            let start = sequence.computed;
            let pick = Pick {
                settings: sequence.sampling,
                ..Pick::GREEDY
            };
            batch.push(
                &sequence.tokens[start..][..share.len],
                start,
                &sequence.pages,
                None,
            );
            let scored = if sequence.is_scoring() {
                share.len.min(sequence.remaining() - 1)
            } else {
                0
            };
            for (row, next) in (first_row..).zip(&sequence.tokens[start + 1..][..scored]) {
                batch.pick(
                    row,
                    Pick {
                        given: Some(*next),
                        ..pick
                    },
                );
            }
            let samples = share.len == sequence.remaining();
            if samples {
                let steer = sequence.steering.as_ref().map(|steering| steering.steer());
                batch.pick(
                    first_row + share.len - 1,
                    Pick {
                        position: sequence.tokens.len(),
                        steer,
                        ..pick
                    },
                );
            }
            wanted.push((sequence.id, start as u32 + 1, scored, samples));
        }
        let mut tokens = self
            .model
            .forward(&batch, &mut self.store.site)?
            .into_iter();
        let mut sampled = Vec::new();
        for (id, position, scored, samples) in wanted {
            if scored > 0 {
                let score = |token: Option<Token>| {
                    token.unwrap_or(Token {
                        logprob: f32::NAN,
                        ..Token::default()
                    })
                };
                let tokens = tokens.by_ref().take(scored).map(score).collect();
                self.scheduler
                    .tell(id, Kind::Scored(Scores { position, tokens }));
            }
            sampled.extend(tokens.by_ref().take(samples.into()));
        }
        Ok(sampled)
    }
}
