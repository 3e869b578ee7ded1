//! Every message is one line with the file, the cause and the fix. Text taken from a file is
//! printed with `{:?}`, which keeps it on that line.

use std::io;
use std::path::{Path, PathBuf};

use jitllm_sys::units::size;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{}: no such file or folder; give a GGUF file, a checkpoint folder, OWNER/REPO or OWNER/REPO/FILE.gguf",
        path.display()
    )]
    NoSuchFile { path: PathBuf },
    #[error("{}: cannot read it: {cause}; check the path and its permissions", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{}: cannot write it: {cause}; check the folder, its permissions and its free space", path.display())]
    Write { path: PathBuf, cause: io::Error },
    /// The file breaks its own format, or contradicts the rest of the model.
    #[error("{}: {cause}; download or export it again", path.display())]
    Damaged { path: PathBuf, cause: String },
    /// The file may be sound, but is not one that can be converted.
    #[error("{}: {cause}; {fix}", path.display())]
    Refused {
        path: PathBuf,
        cause: String,
        fix: String,
    },
    #[error(
        "{}: downloading and converting the model needs at least {} of disk space, and {} is free; \
         make room, or choose a smaller quant or a folder on another disk",
        folder.display(), size(*needed), size(*free)
    )]
    NoRoom {
        folder: PathBuf,
        needed: u64,
        free: u64,
    },
    #[error("{}: writing it would overwrite the source; choose another destination", path.display())]
    SameFile { path: PathBuf },
    #[error(
        "cannot quantise to {0:?}; use f16, q8_0, q4_0 or q4_k, or convert a GGUF of that type"
    )]
    UnknownQuant(String),
    /// `name` is the repository, or a file in it.
    #[error("{name}: {cause}; {fix}")]
    Hub {
        name: String,
        cause: String,
        fix: String,
    },
    #[error("{}: {cause}", path.display())]
    Tokenizer {
        path: PathBuf,
        cause: jitllm_text::Error,
    },
    #[error(transparent)]
    Container(#[from] jitllm_container::Error),
}

impl Error {
    pub(crate) fn read(path: &Path, cause: io::Error) -> Self {
        Self::Read {
            path: path.to_owned(),
            cause,
        }
    }

    pub(crate) fn write(path: &Path, cause: io::Error) -> Self {
        Self::Write {
            path: path.to_owned(),
            cause,
        }
    }

    pub(crate) fn damaged(path: &Path, cause: impl Into<String>) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            cause: cause.into(),
        }
    }

    pub(crate) fn invalid(path: &Path, why: &jitllm_model::InvalidSpec) -> Self {
        Self::damaged(path, why.to_string())
    }

    pub(crate) fn refused(path: &Path, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Refused {
            path: path.to_owned(),
            cause: cause.into(),
            fix: fix.into(),
        }
    }

    /// The model needs something that jitllm does not compute.
    pub(crate) fn unsupported(path: &Path, feature: impl AsRef<str>) -> Self {
        Self::refused(
            path,
            format!("{} is not supported", feature.as_ref()),
            "choose a model without it",
        )
    }

    /// Whether a read went past what has been downloaded of a file.
    pub(crate) fn is_early_end(&self) -> bool {
        matches!(self, Self::Read { cause, .. } if cause.kind() == io::ErrorKind::UnexpectedEof)
    }

    pub(crate) fn hub(name: &str, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Hub {
            name: name.to_owned(),
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}
