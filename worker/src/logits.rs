//! Biases, penalties and grammars: what a sequence does to its logits before it samples.

use std::collections::BTreeMap;

use jitllm_model::{FORBIDDEN_LOGIT, LogitsProcessor};
use llguidance::toktrie::SimpleVob;

use crate::cache::common_prefix;
use crate::grammar::Grammar;

#[derive(Clone, Copy, PartialEq)]
pub struct Penalties {
    /// These two count generated tokens.
    pub presence: f32,
    pub frequency: f32,
    /// This one counts the prompt too.
    pub repetition: f32,
}

impl Penalties {
    pub const NONE: Self = Self {
        presence: 0.0,
        frequency: 0.0,
        repetition: 1.0,
    };
}

/// Follows a sequence's tokens, forwards or back. Its state depends only on those tokens, so a
/// sequence that is computed again, or that takes tokens back, goes on as it would have.
pub struct LogitsTracker {
    adjustments: Adjustments,
    grammar: Option<Grammar>,
    /// The generated tokens that it has taken in.
    generated: Vec<u32>,
}

/// The part that sampling threads share.
struct Adjustments {
    penalties: Penalties,
    tokens: BTreeMap<u32, TokenState>,
    /// What the grammar allows next.
    allowed: Option<SimpleVob>,
}

#[derive(Default)]
struct TokenState {
    bias: f32,
    is_in_prompt: bool,
    times_generated: u32,
}

impl LogitsTracker {
    /// `None` if it would change nothing.
    pub fn new(
        prompt: &[u32],
        biases: impl IntoIterator<Item = (u32, f32)>,
        penalties: Penalties,
        grammar: Option<Grammar>,
    ) -> Option<Self> {
        let mut tokens: BTreeMap<u32, TokenState> = BTreeMap::new();
        for (id, bias) in biases {
            tokens.entry(id).or_default().bias = bias;
        }
        if tokens.is_empty() && penalties == Penalties::NONE && grammar.is_none() {
            return None;
        }
        if penalties.repetition != 1.0 {
            for id in prompt {
                tokens.entry(*id).or_default().is_in_prompt = true;
            }
        }
        let adjustments = Adjustments {
            penalties,
            tokens,
            allowed: None,
        };
        Some(Self {
            adjustments,
            grammar,
            generated: Vec::new(),
        })
    }

    /// Gets ready for the token after `generated`. Tokens that it took in before, and that are no
    /// longer there, are rewound. It fails if the grammar is too complex to follow.
    pub fn seek(&mut self, generated: &[u32]) -> Result<(), String> {
        let kept = common_prefix(&self.generated, generated);
        self.rewind_to(kept)?;
        for token in &generated[kept..] {
            self.push(*token)?;
        }
        if let Some(grammar) = &mut self.grammar
            && self.adjustments.allowed.is_none()
        {
            self.adjustments.allowed = Some(grammar.allowed()?);
        }
        Ok(())
    }

    pub fn processor(&self) -> &dyn LogitsProcessor {
        &self.adjustments
    }

    fn push(&mut self, token: u32) -> Result<(), String> {
        self.generated.push(token);
        self.adjustments.allowed = None;
        if self.adjustments.penalties != Penalties::NONE {
            self.adjustments
                .tokens
                .entry(token)
                .or_default()
                .times_generated += 1;
        }
        self.grammar
            .as_mut()
            .map_or(Ok(()), |grammar| grammar.consume(token))
    }

    fn rewind_to(&mut self, len: usize) -> Result<(), String> {
        let dropped = self.generated.split_off(len);
        if dropped.is_empty() {
            return Ok(());
        }
        self.adjustments.allowed = None;
        if self.adjustments.penalties != Penalties::NONE {
            for token in &dropped {
                self.adjustments
                    .tokens
                    .entry(*token)
                    .or_default()
                    .times_generated -= 1;
            }
        }
        self.grammar
            .as_mut()
            .map_or(Ok(()), |grammar| grammar.rewind(dropped.len()))
    }
}

impl LogitsProcessor for Adjustments {
    fn apply(&self, logits: &mut [f32]) {
        let Penalties {
            presence,
            frequency,
            repetition,
        } = self.penalties;
        for (id, token) in &self.tokens {
            let Some(logit) = logits.get_mut(*id as usize) else {
                continue;
            };
            let is_generated = token.times_generated > 0;
            if token.is_in_prompt || is_generated {
                *logit = if *logit > 0.0 {
                    *logit / repetition
                } else {
                    *logit * repetition
                };
            }
            let presence = if is_generated { presence } else { 0.0 };
            *logit += token.bias - presence - frequency * token.times_generated as f32;
        }
        let Some(allowed) = &self.allowed else { return };
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 {
                    *logit
                } else {
                    FORBIDDEN_LOGIT
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grammar::Compiler;

    const PENALTIES: Penalties = Penalties {
        presence: 0.5,
        frequency: 0.25,
        repetition: 2.0,
    };

    fn logits_after<const N: usize>(
        tracker: &mut LogitsTracker,
        generated: &[u32],
        mut logits: [f32; N],
    ) -> [f32; N] {
        tracker.seek(generated).unwrap();
        tracker.processor().apply(&mut logits);
        logits
    }

    #[test]
    fn each_penalty_counts_its_own_tokens() {
        let mut tracker = LogitsTracker::new(&[0, 1], [(3, 5.0)], PENALTIES, None).unwrap();
        tracker.seek(&[2]).unwrap();
        let logits = logits_after(&mut tracker, &[2, 2, 1], [4.0, -4.0, 4.0, 4.0, 4.0]);
        assert_eq!(logits, [2.0, -8.75, 1.0, 9.0, 4.0]);
        assert!(LogitsTracker::new(&[0], [], Penalties::NONE, None).is_none());
    }

    #[test]
    fn a_rewound_tracker_is_as_one_that_never_saw_the_tokens() {
        // Token 0 ends the reply, and the others are bytes.
        let vocabulary = (0..128).map(|byte| vec![byte]).collect();
        let mut compiler = Compiler::new(vocabulary, &[0]);
        let lark = r#"start: lead ("ab" | "ac" /[0-9]{1,2}/ "!")
lead[lazy]: /[x-z]*/ ":""#;
        let mut fresh =
            || LogitsTracker::new(&[98], [], PENALTIES, compiler.compile(lark).ok()).unwrap();
        let mut rewound = fresh();
        let texts = [
            "xy:ac12!", "xy:ab", "xy:ac1", "xy:ac12", "", "zz", "z:ab\0", "z:a", "zzx", "z:ac7!",
        ];
        for text in texts {
            let generated: Vec<_> = text.bytes().map(u32::from).collect();
            let logits = logits_after(&mut rewound, &generated, [4.0; 128]);
            assert_eq!(
                logits,
                logits_after(&mut fresh(), &generated, [4.0; 128]),
                "{text:?}"
            );
            assert!(logits.contains(&FORBIDDEN_LOGIT) && logits.iter().any(|logit| *logit > 0.0));
        }
    }
}
