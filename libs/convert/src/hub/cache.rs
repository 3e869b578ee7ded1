//! The files that Hugging Face's own clients have already downloaded. They are only ever read.

use std::fs;
use std::path::PathBuf;

use super::HubSettings;
use super::listing::RemoteFile;

pub(super) struct Cache(Option<PathBuf>);

impl Cache {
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
