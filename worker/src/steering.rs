//! Biases, penalties and grammars: what a sequence does to its logits before it samples.

use std::collections::BTreeMap;

use jitllm_proto::worker;
use llguidance::toktrie::SimpleVob;

use crate::grammar::Grammar;

/// The logit of a token that may not be chosen.
pub const BARRED: f32 = -1e30;

#[derive(Default)]
struct Mark {
    bias: f32,
    is_seen: bool,
    times_generated: u32,
}

/// It depends only on the sequence's tokens, so a sequence that is computed again goes on as it would have.
pub struct Steering {
    settings: worker::LogitsSettings,
    marks: BTreeMap<u32, Mark>,
    grammar: Option<Grammar>,
    allowed: Option<SimpleVob>,
    /// How many of the sequence's tokens it has taken in.
    known: usize,
}

impl Steering {
    /// `None` if it would change nothing.
    pub fn new(mut settings: worker::LogitsSettings, grammar: Option<Grammar>) -> Option<Self> {
        settings.repetition_penalty = settings
            .repetition_penalty
            .filter(|penalty| *penalty != 1.0);
        let marks = |settings: &worker::LogitsSettings| {
            settings
                .bias
                .iter()
                .map(|(id, &bias)| {
                    (
                        *id,
                        Mark {
                            bias,
                            ..Mark::default()
                        },
                    )
                })
                .collect()
        };
        (settings != worker::LogitsSettings::default()).then(|| Self {
            marks: marks(&settings),
            settings,
            grammar,
            allowed: None,
            known: 0,
        })
    }

    /// Gets ready for the token after `tokens`. It fails if the grammar is too complex to follow.
    pub fn follow(&mut self, tokens: &[u32], prompt_len: usize) -> Result<(), String> {
        let counts =
            self.settings.presence_penalty != 0.0 || self.settings.frequency_penalty != 0.0;
        for (position, &token) in tokens.iter().enumerate().skip(self.known) {
            let is_generated = position >= prompt_len;
            if self.settings.repetition_penalty.is_some() || counts && is_generated {
                let mark = self.marks.entry(token).or_default();
                mark.is_seen = true;
                mark.times_generated = mark.times_generated + u32::from(is_generated);
            }
            if let Some(grammar) = self.grammar.as_mut().filter(|_| position + 1 >= prompt_len) {
                self.allowed = Some(grammar.advance(is_generated.then_some(token))?);
            }
        }
        self.known = tokens.len();
        Ok(())
    }

    pub fn steer(&self) -> Steer<'_> {
        Steer {
            settings: &self.settings,
            marks: &self.marks,
            allowed: self.allowed.as_ref().map(SimpleVob::as_slice),
        }
    }
}

/// The part of a [`Steering`] that sampling threads share.
#[derive(Clone, Copy)]
pub struct Steer<'a> {
    settings: &'a worker::LogitsSettings,
    marks: &'a BTreeMap<u32, Mark>,
    allowed: Option<&'a [u32]>,
}

impl Steer<'_> {
    pub fn apply(&self, logits: &mut [f32]) {
        let worker::LogitsSettings {
            presence_penalty,
            frequency_penalty,
            repetition_penalty,
            ..
        } = *self.settings;
        for (
            id,
            Mark {
                bias,
                is_seen,
                times_generated,
            },
        ) in self.marks
        {
            let Some(logit) = logits.get_mut(*id as usize) else {
                continue;
            };
            if let Some(penalty) = repetition_penalty.filter(|_| *is_seen) {
                *logit = if *logit > 0.0 {
                    *logit / penalty
                } else {
                    *logit * penalty
                };
            }
            let presence = if *times_generated > 0 {
                presence_penalty
            } else {
                0.0
            };
            *logit += bias - presence - frequency_penalty * *times_generated as f32;
        }
        let Some(allowed) = self.allowed else { return };
        for (logits, word) in logits
            .chunks_mut(32)
            .zip(allowed.iter().chain(std::iter::repeat(&0)))
        {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { BARRED };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_penalty_counts_its_own_tokens() {
        let settings = worker::LogitsSettings {
            bias: [(3, 5.0)].into(),
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            repetition_penalty: Some(2.0),
            grammar: None,
        };
        let mut steering = Steering::new(settings, None).unwrap();
        let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0];
        steering.follow(&[0, 1, 2], 2).unwrap();
        steering.follow(&[0, 1, 2, 2, 1], 2).unwrap();
        steering.steer().apply(&mut logits);
        assert_eq!(logits, [2.0, -8.75, 1.0, 9.0, 4.0]);
        assert!(
            Steering::new(
                worker::LogitsSettings {
                    repetition_penalty: Some(1.0),
                    ..Default::default()
                },
                None
            )
            .is_none()
        );
    }
}
