//! Downloads one file, resuming where an earlier try stopped. The file gets its real name only once
//! it has been verified.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use reqwest::blocking::Response;
use reqwest::{StatusCode, Url};
use sha2::{Digest, Sha256};

use super::client::{Client, Failure, Reply, header, root_cause};
use super::listing::RemoteFile;
use crate::{Error, Progress};

const BUFFER_BYTES: usize = 1 << 20;

struct Download<'a> {
    /// The repository and the file, for messages.
    name: String,
    file_name: &'a str,
    url: Url,
    partial: PathBuf,
    size: Option<u64>,
    sha256: Option<String>,
    /// The most bytes that any attempt has left on disk.
    furthest: u64,
    limit: u64,
    progress: &'a dyn Progress,
}

/// The start of a file whose download was stopped early on purpose.
pub(super) struct PartialFile {
    pub path: PathBuf,
    pub full_size: u64,
}

/// Downloads `file` into `folder`. With a `limit`, it may stop once it has that many bytes, and
/// then returns the partial file.
pub(super) fn download(
    client: &Client,
    repository: &str,
    commit: &str,
    file: &RemoteFile,
    folder: &Path,
    limit: Option<u64>,
    progress: &dyn Progress,
) -> Result<Option<PartialFile>, Error> {
    let path = folder.join(&file.name);
    if path.exists() {
        return Ok(None);
    }
    let parent = path.parent().unwrap_or(folder);
    fs::create_dir_all(parent).map_err(|e| Error::write(parent, e))?;
    let name = format!("{repository}/{}", file.name);
    let mut download = Download {
        name: name.clone(),
        file_name: &file.name,
        url: client.url(&format!("{repository}/resolve/{commit}/{}", file.name)),
        partial: path.with_added_extension("part"),
        size: file.size,
        sha256: file.lfs.as_ref().and_then(|lfs| lfs.sha256.clone()),
        furthest: 0,
        limit: u64::MAX,
        progress,
    };
    if download.size.is_none() {
        client.with_retries(&name, || download.fetch_metadata(client))?;
    }
    if let Some(limit) = limit
        && let Some(full_size) = download.size
        && limit < full_size
    {
        download.limit = limit;
        client.with_retries(&name, || download.resume(client))?;
        return Ok(Some(PartialFile {
            path: download.partial,
            full_size,
        }));
    }
    client.with_retries(&name, || download.resume(client))?;

    download.verify()?;
    fs::rename(&download.partial, &path)
        .map(|()| None)
        .map_err(|e| Error::write(&path, e))
}

impl Download<'_> {
    fn resume(&mut self, client: &Client) -> Result<(), Failure> {
        let partial = self.partial.clone();
        let unwritable = |e| Error::write(&partial, e);
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(&partial)
            .map_err(unwritable)?;
        let mut have = file.metadata().map_err(unwritable)?.len();
        if self.size == Some(have) || have >= self.limit {
            return Ok(());
        }
        let mut response = client.get(&self.name, self.url.clone(), have)?.response;
        let start = self.read_range(&response);
        if start != Some(have) {
            file.set_len(0).map_err(unwritable)?;
            have = 0;
        }
        if start != Some(have) {
            return Err(Failure::transient("the hub cannot resume it"));
        }
        self.progress.start(
            &format!("downloading {}", self.file_name),
            self.size.unwrap_or(0),
        );
        self.progress.advance(have);

        self.furthest = self.furthest.max(have);
        let mut buffer = vec![0; BUFFER_BYTES];
        let cause = loop {
            match response.read(&mut buffer) {
                Ok(0) if self.size.is_some_and(|size| have < size) => {
                    break "the transfer ended early".into();
                }
                Ok(0) => return Ok(file.sync_all().map_err(unwritable)?),
                Ok(len) => {
                    file.write_all(&buffer[..len]).map_err(unwritable)?;
                    have += len as u64;
                    self.progress.advance(len as u64);
                    if self.size.is_some_and(|size| have > size) {
                        return Err(self
                            .discard("the hub sent more bytes than it had announced")
                            .into());
                    } else if have >= self.limit {
                        return Ok(());
                    }
                }
                Err(e) => break root_cause(&e),
            }
        };
        let made_progress = have > self.furthest;
        self.furthest = self.furthest.max(have);
        Err(Failure::Transient {
            cause,
            made_progress,
        })
    }

    /// Fills in what the listing left out. Some mirrors state it only in answer to HEAD.
    fn fetch_metadata(&mut self, client: &Client) -> Result<(), Failure> {
        let Reply {
            response,
            hub_headers,
        } = &client.head(&self.name, self.url.clone())?;
        // Storage hosts and proxies have ETags of the same length that are not the file's SHA-256.
        let own_tag = header(hub_headers, "x-repo-commit").and(header(hub_headers, "etag"));
        let tag = header(hub_headers, "x-linked-etag")
            .or(own_tag)
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let sha256 =
            tag.filter(|tag| tag.len() == 64 && tag.bytes().all(|b| b.is_ascii_hexdigit()));
        self.sha256 = self.sha256.take().or(sha256.map(str::to_owned));

        let own_size =
            header(hub_headers, "content-length").filter(|_| response.status().is_success());
        self.size = header(hub_headers, "x-linked-size")
            .or(own_size)
            .and_then(|size| size.parse().ok())
            .filter(|size| *size > 0);
        Ok(())
    }

    /// Returns the offset at which the body starts, and takes the file's size if it is not yet
    /// known.
    fn read_range(&mut self, response: &Response) -> Option<u64> {
        match response.status() {
            StatusCode::OK => {
                self.size = self.size.or(response.content_length());
                Some(0)
            }
            StatusCode::PARTIAL_CONTENT => {
                let content_range = header(response.headers(), "content-range")?;
                let (range, size) = content_range.strip_prefix("bytes ")?.split_once('/')?;
                let start = range.split_once('-')?.0.parse().ok()?;
                self.size = self.size.or(size.parse().ok());
                Some(start)
            }
            _ => None,
        }
    }

    /// Hashes what is on disk, which may have come from several runs.
    fn verify(&self) -> Result<(), Error> {
        let Some(expected) = &self.sha256 else {
            return Ok(());
        };
        self.progress.start(
            &format!("checking {}", self.file_name),
            self.size.unwrap_or(0),
        );
        let unreadable = |e| Error::read(&self.partial, e);
        let mut file = File::open(&self.partial).map_err(unreadable)?;
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; BUFFER_BYTES];
        while let len @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
            hasher.update(&buffer[..len]);
            self.progress.advance(len as u64);
        }
        let actual: String = hasher
            .finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        if actual.eq_ignore_ascii_case(expected) {
            Ok(())
        } else {
            Err(self.discard("the download fails its SHA-256 checksum"))
        }
    }

    fn discard(&self, cause: &str) -> Error {
        match fs::remove_file(&self.partial) {
            Ok(()) => Error::hub(&self.name, cause, "it was discarded, so run this again"),
            Err(e) => Error::write(&self.partial, e),
        }
    }
}
