//! Checks of the output path that are worth making before any slow work.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Error;

pub(crate) fn check_writable(destination: &Path) -> Result<(), Error> {
    if destination.is_dir() || destination.file_name().is_none() {
        return Err(Error::refused(
            destination,
            "the destination is a folder",
            "name a file, such as models/NAME.jlm",
        ));
    }
    match destination
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .map(Path::metadata)
    {
        Some(Err(e)) if e.kind() == ErrorKind::NotFound => Err(Error::refused(
            destination,
            "its folder does not exist",
            "create the folder first",
        )),
        _ => Ok(()),
    }
}

/// Compares inodes, so that links and other spellings of a path are caught too.
pub(crate) fn check_distinct(destination: &Path, sources: &[PathBuf]) -> Result<(), Error> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    // The container's writer truncates its draft, so that must not be a source either.
    let written = [
        identity(destination),
        identity(&destination.with_added_extension("part")),
    ];
    if sources
        .iter()
        .filter_map(|source| identity(source))
        .any(|source| written.contains(&Some(source)))
    {
        return Err(Error::SameFile {
            path: destination.to_owned(),
        });
    }
    Ok(())
}
