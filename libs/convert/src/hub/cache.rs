//! Finds files that Hugging Face's own clients have already downloaded, and never writes there.

use std::fs;
use std::path::{Path, PathBuf};

use super::listing::RemoteFile;
use super::settings::HubSettings;

/// One repository's folder in that cache, if a cache is configured.
pub(super) struct HubCache(Option<PathBuf>);

impl HubCache {
    pub fn of(repository: &str, settings: &HubSettings) -> Self {
        Self(
            settings
                .cache
                .as_ref()
                .map(|root| root.join(format!("models--{}", repository.replace('/', "--")))),
        )
    }

    /// The folder of a commit, or of the one at which a branch or tag was last seen.
    pub fn snapshot(&self, revision: &str) -> Option<PathBuf> {
        let root = self.0.as_ref()?;
        let commit = fs::read_to_string(root.join("refs").join(revision));
        let commit = commit.as_deref().map_or(revision, str::trim);
        Some(root.join("snapshots").join(commit)).filter(|folder| folder.is_dir())
    }

    pub fn find(&self, commit: &str, file: &RemoteFile) -> Option<PathBuf> {
        let path = self
            .0
            .as_ref()?
            .join("snapshots")
            .join(commit)
            .join(&file.name)
            .canonicalize()
            .ok()?;
        let len = path.metadata().ok()?.len();
        file.size.is_none_or(|size| size == len).then_some(path)
    }
}

/// The files in and below a folder, named as a listing names them.
pub(super) fn file_names(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let inner = file_names(&entry.path());
            names.extend(inner.iter().map(|file| format!("{name}/{file}")));
        } else {
            names.push(name);
        }
    }
    names
}
