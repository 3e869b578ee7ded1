//! Refuses a `-kv-cache` that names no folder, when it is first given.

use std::collections::BTreeSet;
use std::path::Path;

use super::directory::Directory;
use crate::error::ApiError;

fn folders(directory: &Directory) -> BTreeSet<&Path> {
    let named = directory.config.models.values();
    let entries = named.chain(directory.added.values());
    entries
        .map(|entry| &entry.settings)
        .chain([&directory.config.defaults])
        .filter_map(|settings| Some(settings.worker.disk_cache.as_ref()?.folder.as_path()))
        .collect()
}

/// A folder that exists, or that was in use `before`, holds up nothing: if it is full or
/// read-only, its workers warn and go on.
pub fn check_new_cache_folders(
    before: Option<&Directory>,
    next: &Directory,
) -> Result<(), ApiError> {
    let known = before.map(folders).unwrap_or_default();
    for folder in folders(next).difference(&known) {
        if let Err(error) = jitllm_sys::cache_folder::open_usage_file(folder)
            && !folder.is_dir()
        {
            return Err(ApiError::engine(error.to_string()));
        }
    }
    Ok(())
}
