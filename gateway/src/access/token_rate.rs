//! Keeps each key within its `tokens-per-minute`, over all models and across reloads.
//!
//! A key may spend a minute's tokens at once, and they come back evenly. A reply is never cut, so
//! it may leave its key in debt.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::keys::Key;
use super::owners::prune;
use crate::error::{ApiError, ErrorCode};

const MINUTE_SECONDS: f64 = 60.0;

struct Bucket {
    limit: u64,
    /// The tokens that had not come back at the time `at`.
    spent: f64,
    at: Instant,
}

impl Bucket {
    fn refill(&mut self, now: Instant) {
        let minutes = (now - self.at).as_secs_f64() / MINUTE_SECONDS;
        self.spent = (self.spent - minutes * self.limit as f64).max(0.0);
        self.at = self.at.max(now);
    }

    fn seconds_to_regain(&self, tokens: f64) -> f64 {
        tokens * MINUTE_SECONDS / self.limit as f64
    }
}

pub struct Balance {
    pub limit: u64,
    pub remaining: u64,
    pub full_after: Duration,
}

/// All requests of a key share one.
#[derive(Clone)]
pub struct Allowance(Arc<Mutex<Bucket>>);

impl Allowance {
    fn new(limit: u64, at: Instant) -> Self {
        let spent = 0.0;
        Self(Arc::new(Mutex::new(Bucket { limit, spent, at })))
    }

    fn bucket(&self, now: Instant) -> MutexGuard<'_, Bucket> {
        let mut bucket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        bucket.refill(now);
        bucket
    }

    pub fn balance(&self, now: Instant) -> Balance {
        let bucket = self.bucket(now);
        Balance {
            limit: bucket.limit,
            remaining: (bucket.limit as f64 - bucket.spent) as u64,
            full_after: Duration::from_secs_f64(bucket.seconds_to_regain(bucket.spent)),
        }
    }

    /// Spends a prompt's tokens if the key has them. With none, it checks that there is no debt.
    pub fn take(&self, tokens: usize, now: Instant) -> Result<(), ApiError> {
        let mut bucket = self.bucket(now);
        let limit = bucket.limit;
        if tokens as u64 > limit {
            let message = format!(
                "the request has {tokens} prompt tokens, and this key may use {limit} a minute; \
                 send less at once, or raise its tokens-per-minute"
            );
            return Err(ApiError::new(ErrorCode::TokenLimit, message).never_retry());
        }
        let lacking = bucket.spent + tokens as f64 - limit as f64;
        if lacking > 0.0 {
            let seconds = bucket.seconds_to_regain(lacking).ceil() as u64;
            let message = format!(
                "this key has used too many of its {limit} tokens a minute; retry in {seconds} s, \
                 or raise its tokens-per-minute"
            );
            return Err(ApiError::new(ErrorCode::TokenLimit, message).retry_after(seconds));
        }
        bucket.spent += tokens as f64;
        Ok(())
    }

    pub fn spend(&self, tokens: usize, now: Instant) {
        self.bucket(now).spent += tokens as f64;
    }

    pub fn refund(&self, tokens: usize, now: Instant) {
        let mut bucket = self.bucket(now);
        bucket.spent = (bucket.spent - tokens as f64).max(0.0);
    }
}

#[derive(Default)]
pub struct TokenRates(Mutex<HashMap<u64, Allowance>>);

impl TokenRates {
    /// `None` if the key has no limit.
    pub fn allowance(&self, key: &Key) -> Option<Allowance> {
        let limit = key.tokens_per_minute?;
        let now = Instant::now();
        let mut owners = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        prune(&mut owners, |one| {
            Arc::strong_count(&one.0) > 1 || one.bucket(now).spent > 0.0
        });
        let entry = owners.entry(key.owner());
        let allowance = entry.or_insert_with(|| Allowance::new(limit, now));
        // A reload may have changed it.
        allowance.bucket(now).limit = limit;
        Some(allowance.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_back_evenly_and_a_debt_is_paid_first() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let allowance = Allowance::new(600, start);
        allowance.take(500, start).unwrap();
        allowance.spend(200, start);
        let refusal = allowance.take(50, start).unwrap_err().to_string();
        assert!(refusal.contains("retry in 15 s"), "{refusal}");
        assert!(allowance.take(50, after(14)).is_err());
        allowance.take(50, after(15)).unwrap();
        assert_eq!(allowance.balance(after(45)).remaining, 300);
        assert_eq!(allowance.balance(after(3600)).remaining, 600);
    }
}
