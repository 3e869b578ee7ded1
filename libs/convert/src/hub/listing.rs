//! Lists a repository's files at one commit, so that a push during the download cannot mix two
//! versions.

use std::io::Read;

use serde::Deserialize;

use super::client::{Client, Failure, root_cause};
use super::name::{HubName, stays_inside};
use crate::Error;

const MAX_LISTING_BYTES: u64 = 64 << 20;

#[derive(Deserialize)]
pub(super) struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(rename = "siblings")]
    pub files: Vec<RemoteFile>,
}

/// Mirrors may give nothing but the name.
#[derive(Deserialize)]
pub(super) struct RemoteFile {
    #[serde(rename = "rfilename")]
    pub name: String,
    pub size: Option<u64>,
    pub lfs: Option<Lfs>,
}

#[derive(Deserialize)]
pub(super) struct Lfs {
    pub sha256: Option<String>,
}

impl Listing {
    pub fn fetch(client: &Client, name: &HubName) -> Result<Self, Error> {
        let repository = &name.repository;
        let mut url = client.url(&format!("api/models/{repository}/revision"));
        // A revision is one segment, even with slashes in it.
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.push(&name.revision);
        }
        url.set_query(Some("blobs=true"));
        let body = client.with_retries(repository, || {
            let response = client.get(&name.to_string(), url.clone(), 0)?.response;
            let mut body = Vec::new();
            response
                .take(MAX_LISTING_BYTES)
                .read_to_end(&mut body)
                .map_err(|e| Failure::transient(root_cause(&e)))?;
            Ok(body)
        })?;
        Self::parse(&body).ok_or_else(|| {
            Error::hub(
                repository,
                "the hub's answer is not a list of files",
                "check HF_ENDPOINT and the proxy",
            )
        })
    }

    /// The commit and the names become paths, so only harmless ones get through.
    fn parse(body: &[u8]) -> Option<Self> {
        let mut listing: Self = serde_json::from_slice(body).ok()?;
        listing.files.retain(|file| stays_inside(&file.name));
        (!listing.commit.is_empty() && listing.commit.bytes().all(|b| b.is_ascii_hexdigit()))
            .then_some(listing)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| &*file.name)
    }

    pub fn find(&self, name: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_would_leave_the_folder_are_dropped() {
        let files = ["../a.gguf", "/b.gguf", "c/../../d.gguf", "e/f.gguf"]
            .map(|name| serde_json::json!({"rfilename": name}));
        let parse = |commit| {
            Listing::parse(
                serde_json::json!({"sha": commit, "siblings": files})
                    .to_string()
                    .as_bytes(),
            )
        };
        assert!(
            parse("0a")
                .unwrap()
                .files
                .iter()
                .map(|file| &file.name)
                .eq(["e/f.gguf"])
        );
        assert!(parse("../0a").is_none());
    }
}
