//! The output path: the checks that are worth making before any slow work, and the files beside it.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Error;

pub(crate) fn download_folder(destination: &Path) -> PathBuf {
    let name = [
        ".".as_ref(),
        destination.file_name().unwrap_or_default(),
        ".download".as_ref(),
    ];
    destination.with_file_name(OsString::from_iter(name))
}

/// Where the container's writer puts the model until it is whole.
pub(crate) fn draft(destination: &Path) -> PathBuf {
    destination.with_added_extension("part")
}

/// What a conversion may leave if it is killed. One that runs holds a lock on each.
pub fn work_paths(destination: &Path) -> [PathBuf; 2] {
    [download_folder(destination), draft(destination)]
}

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
    let written = [identity(destination), identity(&draft(destination))];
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
