//! Counts one request's tokens against its key's `tokens-per-minute`.

use std::time::Instant;

use crate::access::token_rate::Allowance;
use crate::error::ApiError;

pub struct Spending {
    allowance: Option<Allowance>,
    /// Prompts that the worker never starts on cost nothing.
    unstarted_tokens: usize,
}

impl Spending {
    /// Refuses a key that is in debt, before its request costs any work.
    pub fn begin(allowance: Option<Allowance>) -> Result<Self, ApiError> {
        let mut spending = Self {
            allowance,
            unstarted_tokens: 0,
        };
        spending.take_prompts(0)?;
        Ok(spending)
    }

    pub fn take_prompts(&mut self, tokens: usize) -> Result<(), ApiError> {
        if let Some(allowance) = &self.allowance {
            allowance.take(tokens, Instant::now())?;
        }
        self.unstarted_tokens += tokens;
        Ok(())
    }

    pub fn note_started(&mut self, prompt_tokens: usize) {
        self.unstarted_tokens = self.unstarted_tokens.saturating_sub(prompt_tokens);
    }

    pub fn note_generated(&self, tokens: usize) {
        if let Some(allowance) = &self.allowance {
            allowance.spend(tokens, Instant::now());
        }
    }
}

impl Drop for Spending {
    fn drop(&mut self) {
        if let Some(allowance) = &self.allowance {
            allowance.refund(self.unstarted_tokens, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::keys::Key;
    use crate::access::token_rate::TokenRates;

    #[test]
    fn only_the_prompts_that_were_started_on_stay_spent() {
        let key = Key::parse("secret tokens-per-minute=10").unwrap();
        let allowance = TokenRates::default().allowance(&key).unwrap();
        let start = Instant::now();
        let mut spending = Spending::begin(Some(allowance.clone())).unwrap();
        spending.take_prompts(10).unwrap();
        spending.note_started(4);
        drop(spending);
        let regained = start.elapsed().as_secs() / 6 + 1;
        assert!((6..=6 + regained).contains(&allowance.balance(start).remaining));
    }
}
