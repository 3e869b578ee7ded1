//! The reply of `/history` holds the logs, which a client can also read from a state folder.

use std::io;
use std::path::Path;

use jiff::Timestamp;
use jitllm_journal::{CHANGES, Change, Record};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// This bounds the memory that one read of a long log takes.
const MAX_RECORDS: usize = 20_000;

/// The logged requests and changes are listed oldest first.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct History {
    #[schema(value_type = Vec<Object>)]
    pub requests: Vec<Record>,
    #[schema(value_type = Vec<Object>)]
    pub changes: Vec<Change>,
}

impl History {
    /// Reads the logs in a state folder. If there are very many requests, it takes a sample.
    pub fn read(folder: &Path, since: Timestamp, model: Option<&str>) -> io::Result<Self> {
        let is_recent = |change: &Change| change.at >= since;
        Ok(Self {
            requests: jitllm_journal::read_requests(folder, since, model, MAX_RECORDS)?,
            changes: CHANGES.read(folder, MAX_RECORDS, "", is_recent)?,
        })
    }
}
