//! A [`Charge`] counts some bytes against an account, until it is dropped.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use jitllm_sys::units::size;

use super::account::Account;
use super::ledger::{Purpose, Refusal};
use crate::error::{ApiError, ErrorCode};

/// A request waits this long for others to free memory.
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub struct Charge {
    account: Account,
    purpose: Purpose,
    bytes: usize,
    /// It outlasts a wait that is cancelled, as for a keep-alive.
    waits_since: Option<Instant>,
}

pub fn memory_full() -> ApiError {
    let message = "other requests hold all of the gateway's memory; retry later, send the request \
        without pauses, or raise -gateway-mem";
    ApiError::new(ErrorCode::BodiesFull, message).retry_after(1)
}

impl Charge {
    /// It starts with no bytes.
    pub fn new(account: &Account, purpose: Purpose) -> Self {
        Self {
            account: account.clone(),
            purpose,
            bytes: 0,
            waits_since: None,
        }
    }

    pub async fn for_work(account: &Account, bytes: usize) -> Result<Self, ApiError> {
        let mut charge = Self::new(account, Purpose::Work);
        charge.grow_to(bytes).await?;
        Ok(charge)
    }

    /// For brief work whose worst case is far above its usual cost. To count all of a large one's
    /// would refuse requests that fit, so it gets a third of the limit at most.
    pub async fn for_scratch(account: &Account, worst_bytes: usize) -> Result<Self, ApiError> {
        let most = account.memory().usage().limit_bytes / 3;
        Self::for_work(account, worst_bytes.min(most)).await
    }

    /// Waits for the memory. It is safe to cancel.
    pub async fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.try_grow_to(bytes) {
                Ok(()) => {
                    self.waits_since = None;
                    return Ok(());
                }
                Err(Refusal::TooLarge(needed)) => return Err(self.too_large(needed)),
                Err(Refusal::Full) => {}
            }
            let began = *self.waits_since.get_or_insert_with(Instant::now);
            if jitllm_clock::awake_since(began) > PATIENCE {
                return Err(memory_full());
            }
            // In a queue, a small request would wait behind large ones.
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    pub fn try_grow_to(&mut self, bytes: usize) -> Result<(), Refusal> {
        if let Some(more @ 1..) = bytes.checked_sub(self.bytes) {
            let mut ledger = self.account.memory().ledger();
            ledger.take(self.account.id(), more, self.purpose, Instant::now())?;
            self.bytes = bytes;
        }
        Ok(())
    }

    /// For memory that is allocated already. If there is no room, a connection is closed.
    pub fn record_at_least(&mut self, bytes: usize) {
        if let Some(more @ 1..) = bytes.checked_sub(self.bytes) {
            let mut ledger = self.account.memory().ledger();
            ledger.record(self.account.id(), more, self.purpose);
            self.bytes = bytes;
        }
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        if let Some(less @ 1..) = self.bytes.checked_sub(bytes) {
            let mut ledger = self.account.memory().ledger();
            ledger.give_back(self.account.id(), less, self.purpose);
            self.bytes = bytes;
        }
    }

    fn too_large(&self, needed: usize) -> ApiError {
        let message = format!(
            "this request needs {} of the gateway's memory, more than -gateway-mem {} has for one; \
             send less, ask for fewer choices or log-probabilities, or raise the limit",
            size(needed as u64),
            size(self.account.memory().usage().limit_bytes as u64),
        );
        ApiError::new(ErrorCode::BodyTooLarge, message)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// A charge that lasts until the last of several holders drops it.
#[derive(Clone)]
pub struct SharedCharge(Arc<Mutex<Charge>>);

impl SharedCharge {
    pub fn new(charge: Charge) -> Self {
        Self(Arc::new(Mutex::new(charge)))
    }

    pub fn shrink_by(&self, bytes: usize) {
        let mut charge = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let rest = charge.bytes.saturating_sub(bytes);
        charge.shrink_to(rest);
    }
}
