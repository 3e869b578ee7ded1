//! Runs work away from a request's own task.

use crate::error::ApiError;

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
