//! Returns freed memory to the kernel, which the allocator does not do by itself.

use std::time::Duration;

use super::account::Memory;

const INTERVAL: Duration = Duration::from_millis(250);
/// Less is not worth a walk through the heap.
const LEAST_BYTES: u64 = 16 << 20;

/// Never returns.
pub async fn release_freed_memory(memory: Memory) {
    let mut released = 0;
    let mut was_due = false;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let freed = memory.usage().freed_bytes;
        let is_due = freed.wrapping_sub(released) >= LEAST_BYTES;
        // The second pass is for memory that outlived its charge by a moment.
        if is_due || was_due {
            released = freed;
            let _ = tokio::task::spawn_blocking(jitllm_sys::process::release_free_memory).await;
        }
        was_due = is_due;
    }
}
