use tonic::{Code, Status};

/// Why a worker cannot start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] jitllm_container::Error),
    #[error("{}", .0.message())]
    Pager(#[from] Status),
    #[error("{0}: {1}")]
    System(&'static str, std::io::Error),
    /// Why weights did not arrive.
    #[error("{0}")]
    Paging(String),
    /// Why some of them cannot be read, though others can.
    #[error("{0}")]
    Unreadable(String),
    /// A GPU failed while it held so many bytes.
    #[error("vulkan:{adapter} failed: {error}; use -devices cpu, or fewer -gpu-layers")]
    Device {
        adapter: usize,
        allocated: u64,
        error: jitllm_gpu::Error,
    },
    /// Why blocks would be on the host.
    #[error("-require-gpu is set, but {0}")]
    NoDevice(String),
    /// A setting that cannot work, and its fix.
    #[error("{0}")]
    Setting(String),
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
