//! Decides whether a source names a path or something on the hub.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::hub::HubName;

pub(crate) enum Location {
    Gguf(PathBuf),
    Checkpoint(PathBuf),
    Hub(HubName),
}

impl Location {
    pub fn resolve(source: &str, endpoint: &str) -> Result<Self, Error> {
        let path = PathBuf::from(source);
        match path.metadata() {
            Ok(found) if found.is_dir() => Ok(Self::Checkpoint(path)),
            Ok(_) => Ok(Self::Gguf(path)),
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                let name =
                    HubName::parse(source, endpoint).filter(|_| !starts_in_a_local_folder(source));
                name.map(Self::Hub).ok_or(Error::NoSuchFile { path })
            }
            Err(e) => Err(Error::read(&path, e)),
        }
    }
}

/// A typo in `models/llama` should not be sent to the hub.
fn starts_in_a_local_folder(source: &str) -> bool {
    source
        .split_once('/')
        .is_some_and(|(first, _)| Path::new(first).is_dir())
}
