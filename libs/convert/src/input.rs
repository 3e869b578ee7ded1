//! An open source file, or a view of a tensor in one. It is read by position: a mapping would raise
//! SIGBUS if the file shrank.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::Error;
use crate::published::{Published, View};

/// The most that a header, a configuration or a tokenizer may take.
pub(crate) const MAX_METADATA_BYTES: u64 = 256 << 20;

pub(crate) struct Input {
    pub path: PathBuf,
    pub file: Rc<File>,
    pub len: u64,
    /// If there is one, it makes the `len` bytes that are read, in place of the file.
    pub view: Option<Box<dyn View>>,
}

/// Bytes of a file, from `offset` on.
#[derive(Clone)]
pub(crate) struct Region {
    pub input: Rc<Input>,
    pub offset: u64,
}

impl Region {
    /// Reads `count` items of `item_bytes` each, which are known to lie within the file.
    pub fn read_items(
        &self,
        first: u64,
        count: usize,
        item_bytes: usize,
    ) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; count * item_bytes];
        self.input
            .read_into(self.offset + first * item_bytes as u64, &mut bytes)?;
        Ok(bytes)
    }
}

impl Input {
    /// Refuses what failed downloads commonly leave in a model file's place.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let input = Self::open_unchecked(path)?;
        let head = input.head()?.to_ascii_lowercase();
        let text = head
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&head)
            .trim_ascii_start();
        if input.len == 0 {
            Err(Error::damaged(path, "it is empty"))
        } else if text.starts_with(b"version https://git-lfs") {
            Err(Error::refused(
                path,
                "it is a Git LFS pointer, not the file itself",
                "run `git lfs pull` in its repository",
            ))
        } else if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") {
            let fix =
                "download the file itself (on the hub, a link with /resolve/ in place of /blob/)";
            Err(Error::refused(path, "it is an HTML page", fix))
        } else {
            Ok(input)
        }
    }

    fn open_unchecked(path: &Path) -> Result<Self, Error> {
        let unreadable = |e| Error::read(path, e);
        // Opening a pipe would block, so look first.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::refused(
                path,
                "it is not a regular file",
                "save the model to a file first",
            ));
        }
        let file = File::open(path).map_err(unreadable)?;
        let len = file.metadata().map_err(unreadable)?.len();
        Ok(Self {
            path: path.to_owned(),
            file: Rc::new(file),
            len,
            view: None,
        })
    }

    /// The start of a file that is being downloaded, and whose whole length is `len`.
    pub fn open_partial(path: &Path, len: u64) -> Result<Self, Error> {
        Ok(Self {
            len,
            ..Self::open(path)?
        })
    }

    /// An input that holds only the `blocks` blocks that `view` makes from this file.
    pub fn viewed(&self, view: impl View + 'static, blocks: u64) -> Rc<Self> {
        Rc::new(Self {
            path: self.path.clone(),
            file: self.file.clone(),
            len: blocks.saturating_mul(view.ty().block_bytes() as u64),
            view: Some(Box::new(view)),
        })
    }

    /// The type that the weights have in the file, if they are read as another.
    pub fn published(&self) -> Option<Published> {
        self.view.as_ref()?.published()
    }

    /// The first bytes, enough to recognise a format.
    pub fn head(&self) -> Result<Vec<u8>, Error> {
        self.read_metadata(0, self.len.min(256))
    }

    pub fn check_holds(&self, offset: u64, len: u64) -> Result<(), Error> {
        let cause = match offset.checked_add(len) {
            Some(end) if end <= self.len => return Ok(()),
            Some(end) => format!(
                "it is truncated: {} bytes where at least {end} are needed",
                self.len
            ),
            None => "a size in it overflows".into(),
        };
        Err(Error::damaged(&self.path, cause))
    }

    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        match &self.view {
            Some(view) => {
                self.check_holds(offset, out.len() as u64)?;
                view.read_into(offset, out)
            }
            None => self
                .file
                .read_exact_at(out, offset)
                .map_err(|e| Error::read(&self.path, e)),
        }
    }

    pub fn read_metadata(&self, offset: u64, len: u64) -> Result<Vec<u8>, Error> {
        if len > MAX_METADATA_BYTES {
            return Err(Error::damaged(
                &self.path,
                format!("{len} bytes of metadata is impossibly large"),
            ));
        }
        self.check_holds(offset, len)?;
        let mut bytes = vec![0; len as usize];
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
    }
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, Error> {
    let input = Input::open(path)?;
    input.read_metadata(0, input.len)
}

/// Reads UTF-8, without its byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let text = String::from_utf8(read_bytes(path)?)
        .map_err(|_| Error::damaged(path, "it is not UTF-8 text"))?;
    Ok(text
        .strip_prefix('\u{feff}')
        .map(str::to_owned)
        .unwrap_or(text))
}

/// Undoes what a Windows editor does to a template.
pub(crate) fn clean_template(template: &str) -> String {
    template
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
}
