//! Biases, penalties, grammars and budgets: what a sequence does to its logits before it samples.

use std::collections::BTreeMap;

use jitllm_model::{LogitEdit, LogitsProcessor};
use llguidance::toktrie::SimpleVob;

use crate::cache::common_prefix;
use crate::grammar::Grammar;
use crate::reasoning_budget::ReasoningBudget;

#[derive(Clone, Copy, PartialEq)]
pub struct Penalties {
    /// These two count generated tokens.
    pub presence: f32,
    pub frequency: f32,
    /// This one counts the prompt too.
    pub repetition: f32,
    /// It counts only so many of the last tokens.
    pub repetition_window: usize,
}

impl Penalties {
    pub const NONE: Self = Self {
        presence: 0.0,
        frequency: 0.0,
        repetition: 1.0,
        repetition_window: usize::MAX,
    };
}

/// Follows a sequence's tokens, forwards or back. Its state depends only on those tokens, so a
/// sequence that is computed again, or that takes tokens back, goes on as it would have.
pub struct LogitsTracker {
    adjustments: Adjustments,
    grammar: Option<Grammar>,
    budget: Option<ReasoningBudget>,
    /// The generated tokens that it has taken in.
    generated: Vec<u32>,
    prompt_len: usize,
    /// The grammar has failed on a draft, which must not cost the sequence anything.
    shuns_drafts: bool,
}

/// The part that sampling threads share.
struct Adjustments {
    penalties: Penalties,
    tokens: BTreeMap<u32, TokenState>,
    /// The position of the next token.
    position: usize,
    /// Guesses at the tokens from there on. The grammar has taken them in, and `tokens` has not.
    ahead: Vec<u32>,
    /// What the grammar allows next, and after each of those.
    allowed: Vec<SimpleVob>,
    /// The positions at which the reasoning budget leaves only one token.
    forced: BTreeMap<usize, SimpleVob>,
}

#[derive(Default)]
struct TokenState {
    bias: f32,
    last_in_prompt: Option<usize>,
    generated_at: Vec<usize>,
}

impl LogitsTracker {
    /// `None` if it would change nothing.
    pub fn new(
        prompt: &[u32],
        biases: impl IntoIterator<Item = (u32, f32)>,
        penalties: Penalties,
        grammar: Option<Grammar>,
        budget: Option<ReasoningBudget>,
    ) -> Option<Self> {
        let mut tokens: BTreeMap<u32, TokenState> = BTreeMap::new();
        for (id, bias) in biases {
            tokens.entry(id).or_default().bias = bias;
        }
        if tokens.is_empty()
            && penalties == Penalties::NONE
            && grammar.is_none()
            && budget.is_none()
        {
            return None;
        }
        if penalties.repetition != 1.0 {
            let first = prompt.len().saturating_sub(penalties.repetition_window);
            for (position, id) in prompt.iter().enumerate().skip(first) {
                tokens.entry(*id).or_default().last_in_prompt = Some(position);
            }
        }
        let adjustments = Adjustments {
            penalties,
            tokens,
            position: prompt.len(),
            ahead: Vec::new(),
            allowed: Vec::new(),
            forced: BTreeMap::new(),
        };
        Some(Self {
            adjustments,
            grammar,
            budget,
            generated: Vec::new(),
            prompt_len: prompt.len(),
            shuns_drafts: false,
        })
    }

    /// Gets ready for the token after `generated`. Tokens that it took in before, and that are no
    /// longer there, are rewound. It fails if the grammar is too complex to follow.
    pub fn seek(&mut self, generated: &[u32]) -> Result<(), String> {
        self.follow(&mut Vec::new())?;
        let kept = common_prefix(&self.generated, generated);
        self.rewind_to(kept)?;
        for token in &generated[kept..] {
            self.push(*token)?;
        }
        self.adjustments.position = self.prompt_len + generated.len();
        if let Some(grammar) = &mut self.grammar
            && self.adjustments.allowed.is_empty()
        {
            self.adjustments.allowed.push(grammar.allowed()?);
        }
        self.apply_budget();
        Ok(())
    }

    fn apply_budget(&mut self) {
        let Some(budget) = &self.budget else {
            return;
        };
        let adjustments = &mut self.adjustments;
        adjustments.forced.clear();
        for row in 0..=adjustments.ahead.len() {
            let forced = budget.forced_after(&self.generated, &adjustments.ahead[..row]);
            let by_grammar = adjustments.allowed.get(row);
            if let Some(token) = forced
                && by_grammar.is_none_or(|mask| mask.is_allowed(token))
            {
                let mut mask = SimpleVob::alloc(budget.vocabulary.len());
                mask.allow_token(token);
                adjustments.forced.insert(adjustments.position + row, mask);
            }
        }
    }

    /// After a seek: takes in up to `most` tokens whose text the grammar leaves no choice about.
    pub fn look_ahead(&mut self, most: usize) -> Result<(), String> {
        while self.ahead().len() < most
            && let Some((grammar, allowed)) =
                self.grammar.as_ref().zip(self.adjustments.allowed.last())
            && let Some(token) = grammar.forced_token(allowed)
            && self.push_guess(token)?
        {}
        Ok(())
    }

    pub fn ahead(&self) -> &[u32] {
        &self.adjustments.ahead
    }

    /// After a seek: gets ready for the token after each of a draft's too. It cuts the draft where
    /// the grammar forbids it.
    pub fn follow(&mut self, draft: &mut Vec<u32>) -> Result<(), String> {
        let kept = common_prefix(self.ahead(), draft);
        let dropped = self.adjustments.ahead.split_off(kept).len();
        self.adjustments.allowed.truncate(kept + 1);
        if let Some(grammar) = self.grammar.as_mut().filter(|_| dropped > 0)
            && grammar.rewind(dropped).is_err()
        {
            self.start_over()?;
        }
        while let Some(token) = draft.get(self.ahead().len())
            && self.push_guess(*token)?
        {}
        draft.truncate(self.ahead().len());
        self.apply_budget();
        Ok(())
    }

    /// False if the token cannot come next.
    fn push_guess(&mut self, token: u32) -> Result<bool, String> {
        let allowed = &mut self.adjustments.allowed;
        if let Some(grammar) = &mut self.grammar {
            let is_allowed =
                |mask: &SimpleVob| (token as usize) < mask.len() && mask.is_allowed(token);
            if self.shuns_drafts || !allowed.last().is_some_and(is_allowed) {
                return Ok(false);
            }
            match grammar.consume(token).and_then(|()| grammar.allowed()) {
                Ok(next) => allowed.push(next),
                Err(_) => return self.start_over().map(|()| false),
            }
        }
        if self.adjustments.penalties != Penalties::NONE {
            self.adjustments.tokens.entry(token).or_default();
        }
        self.adjustments.ahead.push(token);
        Ok(true)
    }

    /// A parser that has failed cannot be rewound, so a new one reads the generated tokens.
    fn start_over(&mut self) -> Result<(), String> {
        self.shuns_drafts = true;
        self.adjustments.ahead.clear();
        self.adjustments.allowed.truncate(1);
        let Some(grammar) = &mut self.grammar else {
            return Ok(());
        };
        *grammar = grammar.at_start();
        self.generated
            .iter()
            .try_for_each(|token| grammar.consume(*token))
    }

    pub fn processor(&self) -> &dyn LogitsProcessor {
        &self.adjustments
    }

    fn push(&mut self, token: u32) -> Result<(), String> {
        let position = self.prompt_len + self.generated.len();
        self.generated.push(token);
        self.adjustments.allowed.clear();
        if self.adjustments.penalties != Penalties::NONE {
            self.adjustments
                .tokens
                .entry(token)
                .or_default()
                .generated_at
                .push(position);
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
        self.adjustments.allowed.clear();
        if self.adjustments.penalties != Penalties::NONE {
            for token in &dropped {
                self.adjustments
                    .tokens
                    .entry(*token)
                    .or_default()
                    .generated_at
                    .pop();
            }
        }
        self.grammar
            .as_mut()
            .map_or(Ok(()), |grammar| grammar.rewind(dropped.len()))
    }
}

impl LogitsProcessor for Adjustments {
    fn edits(&self, position: usize, each: &mut dyn FnMut(LogitEdit)) {
        let guessed = &self.ahead[..position - self.position];
        let Penalties {
            presence,
            frequency,
            repetition,
            repetition_window,
        } = self.penalties;
        for (id, token) in &self.tokens {
            let guessed_at = (self.position..).zip(guessed);
            let guessed_at = guessed_at.filter_map(|(at, guess)| (guess == id).then_some(at));
            let times = token.generated_at.len() + guessed_at.clone().count();
            let is_generated = times > 0;
            let earlier = token.generated_at.last().copied().or(token.last_in_prompt);
            let last = guessed_at.last().or(earlier);
            let is_repeated = last.is_some_and(|last| position - last <= repetition_window);
            let presence = if is_generated { presence } else { 0.0 };
            each(LogitEdit {
                id: *id,
                repetition: if is_repeated { repetition } else { 1.0 },
                shift: token.bias - presence - frequency * times as f32,
            });
        }
    }

    fn allowed(&self, position: usize) -> Option<&[u32]> {
        let by_grammar = self.allowed.get(position - self.position);
        let mask = self.forced.get(&position).or(by_grammar);
        mask.map(SimpleVob::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use jitllm_model::FORBIDDEN_LOGIT;

    use super::*;
    use crate::grammar::Compiler;

    const PENALTIES: Penalties = Penalties {
        presence: 0.5,
        frequency: 0.25,
        repetition: 2.0,
        repetition_window: usize::MAX,
    };

    fn logits_after<const N: usize>(
        tracker: &mut LogitsTracker,
        generated: &[u32],
        mut logits: [f32; N],
    ) -> [f32; N] {
        tracker.seek(generated).unwrap();
        tracker
            .processor()
            .apply(tracker.adjustments.position, &mut logits);
        logits
    }

    #[test]
    fn each_penalty_counts_its_own_tokens() {
        let mut tracker = LogitsTracker::new(&[0, 1], [(3, 5.0)], PENALTIES, None, None).unwrap();
        tracker.seek(&[2]).unwrap();
        let logits = logits_after(&mut tracker, &[2, 2, 1], [4.0, -4.0, 4.0, 4.0, 4.0]);
        assert_eq!(logits, [2.0, -8.75, 1.0, 9.0, 4.0]);
        assert!(LogitsTracker::new(&[0], [], Penalties::NONE, None, None).is_none());
    }

    #[test]
    fn a_window_limits_the_repetition_penalty() {
        let penalties = Penalties {
            repetition: 2.0,
            repetition_window: 2,
            ..Penalties::NONE
        };
        let mut tracker = LogitsTracker::new(&[0, 1, 2], [], penalties, None, None).unwrap();
        assert_eq!(
            logits_after(&mut tracker, &[], [4.0; 4]),
            [4.0, 2.0, 2.0, 4.0]
        );
        assert_eq!(
            logits_after(&mut tracker, &[3, 0], [4.0; 4]),
            [2.0, 4.0, 4.0, 2.0]
        );
        assert_eq!(
            logits_after(&mut tracker, &[3], [4.0; 4]),
            [4.0, 4.0, 2.0, 2.0]
        );
    }

    fn text(tokens: &[u32]) -> String {
        tokens.iter().map(|token| *token as u8 as char).collect()
    }

    #[test]
    fn each_row_of_a_draft_gets_what_it_would_alone() {
        let mut compiler = Compiler::new((0..128).map(|byte| vec![byte]).collect(), &[0]);
        let lark = r#"start: /[ab]+/ ":key=" /[0-9]+/"#;
        let mut fresh =
            || LogitsTracker::new(&[98], [], PENALTIES, compiler.compile(lark).ok(), None).unwrap();
        let mut tracker = fresh();
        let tokens = |text: &str| Vec::from_iter(text.bytes().map(u32::from));
        for (generated, forced, guessed, kept) in [
            ("", "", "aba:kx", "aba:k"),
            ("ab", "", "?", ""),
            ("ab:", "key=", "ke", "ke"),
            ("ab:key", "=", "=77a", "=77"),
        ] {
            let generated = tokens(generated);
            tracker.seek(&generated).unwrap();
            tracker.look_ahead(8).unwrap();
            assert_eq!(text(tracker.ahead()), forced);
            let mut draft = tokens(guessed);
            tracker.follow(&mut draft).unwrap();
            assert_eq!(text(&draft), kept);
            for row in 0..=draft.len() {
                let mut logits = [4.0; 128];
                tracker
                    .processor()
                    .apply(1 + generated.len() + row, &mut logits);
                let alone = [&generated, &draft[..row]].concat();
                assert_eq!(logits, logits_after(&mut fresh(), &alone, [4.0; 128]));
            }
        }
    }

    #[test]
    fn a_rewound_tracker_is_as_one_that_never_saw_the_tokens() {
        // Token 0 ends the reply, and the others are bytes.
        let vocabulary = (0..128).map(|byte| vec![byte]).collect();
        let mut compiler = Compiler::new(vocabulary, &[0]);
        let lark = r#"start: lead ("ab" | "ac" /[0-9]{1,2}/ "!")
lead[lazy]: /[x-z]*/ ":""#;
        let mut fresh =
            || LogitsTracker::new(&[98], [], PENALTIES, compiler.compile(lark).ok(), None).unwrap();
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
