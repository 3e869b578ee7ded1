//! The file in memory through which a model's workers hand KV to each other.
//!
//! It is sparse, and each worker writes to a vast part of its own. The gateway never reads it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use jitllm_sys::mapping::{memory_file, punch_hole};

use crate::error::ApiError;

const PART_BYTES: u64 = 1 << 53;
/// More than can exist at once, counting the workers that drain.
const PARTS: u64 = 512;

pub struct Exchange(OwnedFd);

/// Whatever its worker has left there is freed when this is dropped.
pub struct ExchangePart {
    exchange: Arc<Exchange>,
    pub offset: u64,
}

impl Exchange {
    pub fn create() -> Result<Self, ApiError> {
        let file = memory_file("jitllm-exchange");
        file.map(Self).map_err(|error| {
            ApiError::engine(format!(
                "cannot create shared memory: {error}; check the limit on open files"
            ))
        })
    }

    pub fn part_of(self: Arc<Self>, worker: u32) -> ExchangePart {
        ExchangePart {
            exchange: self,
            offset: u64::from(worker) % PARTS * PART_BYTES,
        }
    }
}

impl ExchangePart {
    pub fn file(&self) -> &OwnedFd {
        &self.exchange.0
    }
}

impl Drop for ExchangePart {
    fn drop(&mut self) {
        let _ = punch_hole(self.file(), self.offset..self.offset + PART_BYTES);
    }
}
