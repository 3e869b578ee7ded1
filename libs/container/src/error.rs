//! Why a `.jlm` file cannot be read or written, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;

/// A failure to read or write one `.jlm` file.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}", path.display(), problem.explain(path))]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug)]
pub enum Problem {
    Read(io::Error),
    Write(io::Error),
    /// Another process is writing the same file.
    Busy,
    IsGguf,
    /// A `.jlm` that begins with another program's magic.
    Foreign,
    NotJlm,
    NewerVersion(u32),
    Truncated {
        expected: u64,
        actual: u64,
    },
    Damaged(String),
    /// The metadata describes a model that cannot be run.
    Invalid(String),
}

impl Problem {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error {
            path: path.to_owned(),
            problem: self,
        }
    }

    fn explain(&self, path: &Path) -> String {
        match self {
            Self::Read(e) => format!("cannot read it: {e}; check the path and its permissions"),
            Self::Write(e) => {
                format!(
                    "cannot write it: {e}; check the folder, its permissions and its free space"
                )
            }
            Self::Busy => "another conversion is writing it; wait for that one to finish".into(),
            Self::IsGguf => format!(
                "this is a GGUF file, and jitllm runs .jlm files; convert it first: jitllm convert {} {}",
                shell_word(path),
                shell_word(
                    &path.with_extension(if path.extension().is_some_and(|e| e == "jlm") {
                        "converted.jlm"
                    } else {
                        "jlm"
                    })
                )
            ),
            Self::Foreign => {
                "another program wrote this .jlm; convert again from the GGUF with `jitllm convert`"
                    .into()
            }
            Self::NotJlm => {
                "this is not a .jlm file; make one with `jitllm convert SRC DST.jlm`".into()
            }
            Self::NewerVersion(version) => {
                format!(
                    "its format version is {version}, and this jitllm reads up to {FORMAT_VERSION}; upgrade jitllm"
                )
            }
            Self::Truncated { expected, actual } => format!(
                "it is truncated: {actual} bytes where at least {expected} are needed; copy or convert it again"
            ),
            Self::Damaged(what) => format!("it is damaged: {what}; copy or convert it again"),
            Self::Invalid(what) => {
                format!("the model is inconsistent: {what}; check the source and convert it again")
            }
        }
    }
}

/// Quotes a path, if it needs it, so that a printed command can be pasted.
fn shell_word(path: &Path) -> String {
    let text = path.display().to_string();
    if text
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-+:@".contains(c))
    {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
