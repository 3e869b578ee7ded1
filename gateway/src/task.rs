//! Runs work away from a request's own task.

use crate::error::ApiError;

pub const MOST_THREADS: usize = 8;

/// Runs work that reads files or computes for long, away from the threads that serve streams.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| ApiError::engine(error.to_string()))?
}

/// Runs work that must not stop halfway when its caller disconnects.
pub async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(work)
        .await
        .map_err(|error| ApiError::engine(error.to_string()))?
}

/// Shares many small pieces of work among threads, and returns the results in order.
pub fn map_in_parallel<T: Send, R: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> R + Sync,
) -> Vec<R> {
    const LEAST_PER_THREAD: usize = 16;
    let run = |share: &mut [T]| share.iter_mut().map(&work).collect::<Vec<_>>();
    if items.len() <= LEAST_PER_THREAD {
        return run(items);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share_len = items.len().div_ceil(threads.min(MOST_THREADS));
    std::thread::scope(|scope| {
        let shares = items.chunks_mut(share_len.max(LEAST_PER_THREAD));
        let running: Vec<_> = shares.map(|share| scope.spawn(|| run(share))).collect();
        let ended = running.into_iter().map(|thread| thread.join());
        ended
            .flat_map(|share| share.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
