//! Opens the folder of `-kv-cache`. The gateway does so too, to refuse a bad one before any load.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

/// Creates the folder if need be, and returns the file in which workers count the bytes in use.
pub fn open_usage_file(folder: &Path) -> io::Result<File> {
    let open = || {
        // Entries reveal their prompts.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let path = folder.join("jitllm-kv.usage");
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)
    };
    open().map_err(|error| {
        let folder = folder.display();
        io::Error::other(format!(
            "cannot use -kv-cache {folder}: {error}; name a writable folder"
        ))
    })
}
