//! Bounds the memory of all requests' fetched files and tiles, which a small body can make large.

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{ApiError, ErrorCode};

pub const MAX_BYTES: usize = 1 << 30;

static MEMORY: Semaphore = Semaphore::const_new(MAX_BYTES);

pub fn reserve(bytes: usize) -> Result<SemaphorePermit<'static>, ApiError> {
    let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
    MEMORY.try_acquire_many(bytes).map_err(|_| {
        let message = "the server holds too many requests' images; retry later";
        ApiError::new(ErrorCode::BodiesFull, message).retry_after(1)
    })
}
