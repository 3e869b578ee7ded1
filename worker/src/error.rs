//! Why a worker cannot start or go on.

use jitllm_cpu::StartError;
use jitllm_model::BackendError;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] jitllm_container::Error),
    #[error("{}", .0.message())]
    Pager(#[from] Status),
    #[error("{0}: {1}")]
    System(&'static str, std::io::Error),
    /// Weights did not arrive, or cannot be read.
    #[error(transparent)]
    Weights(#[from] BackendError),
    /// A GPU failed while it held `allocated` bytes.
    #[error("vulkan:{adapter} failed: {error}; use -devices cpu, or fewer -gpu-layers")]
    Device {
        adapter: usize,
        allocated: u64,
        error: BackendError,
    },
    /// Why layers would be on the host.
    #[error("-require-gpu is set, but {0}")]
    NoDevice(String),
    /// A setting that cannot work, and its fix.
    #[error("{0}")]
    Setting(String),
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Threads(error) => Self::System("cannot start -threads threads", error),
            StartError::KvPool(error) => Self::System("cannot map the KV pool", error),
            StartError::Weights(error) => Self::Weights(error),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Pager(status) => status.code(),
            Error::NoDevice(_) => Code::OutOfRange,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
