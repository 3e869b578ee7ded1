//! How many requests each key has held, over all models. The counts outlast a reload.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::Key;
use crate::ApiError;

/// A key has as many requests as there are clones of this.
pub type Slot = Arc<()>;

#[derive(Default)]
pub struct Slots(Mutex<HashMap<u64, Weak<()>>>);

impl Slots {
    pub fn take(&self, key: &Key) -> Result<Slot, ApiError> {
        let mut owners = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let held = owners.entry(key.owner()).or_default();
        if let Some(most) = key
            .most_requests
            .filter(|most| held.strong_count() >= *most)
        {
            let message = format!(
                "the key `{}` already has {most} request(s) held; wait for one to end, or raise its max-requests",
                key.label
            );
            return Err(ApiError::busy("key_limit", message, 1));
        }
        let slot = held.upgrade().unwrap_or_default();
        *held = Arc::downgrade(&slot);
        Ok(slot)
    }
}
