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
    /// A setting that cannot work, and its fix.
    #[error("{0}")]
    Setting(String),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = if let Error::Pager(status) = &error { status.code() } else { Code::Internal };
        Self::new(code, error.to_string())
    }
}
