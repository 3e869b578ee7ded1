//! Counts each key's requests in flight, over all models and across reloads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::keys::Key;
use super::owners::prune;
use crate::error::{ApiError, ErrorCode};

/// A key has as many requests in flight as there are clones of its permit.
pub type KeyPermit = Arc<()>;

#[derive(Default)]
pub struct KeyLimits(Mutex<HashMap<u64, Weak<()>>>);

impl KeyLimits {
    pub fn acquire(&self, key: &Key) -> Result<KeyPermit, ApiError> {
        let mut owners = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        prune(&mut owners, |permit| permit.strong_count() > 0);
        let in_flight = owners.entry(key.owner()).or_default();
        if let Some(limit) = key.max_requests
            && in_flight.strong_count() >= limit
        {
            let message = format!(
                "the key `{}` already has {limit} request(s) held; wait for one to end, or raise \
                 its max-requests",
                key.label
            );
            return Err(ApiError::new(ErrorCode::KeyLimit, message).retry_after(1));
        }
        let permit = in_flight.upgrade().unwrap_or_default();
        *in_flight = Arc::downgrade(&permit);
        Ok(permit)
    }
}
