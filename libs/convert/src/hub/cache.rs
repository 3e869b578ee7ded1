//! Finds files that Hugging Face's own clients have already downloaded, and never writes there.

use std::fs;
use std::path::PathBuf;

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

    /// The folder of the commit that was last seen as `main`.
    pub fn latest(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.0.as_ref()?.join("refs/main")).ok()?;
        Some(self.0.as_ref()?.join("snapshots").join(commit.trim()))
            .filter(|folder| folder.is_dir())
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
