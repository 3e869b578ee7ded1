//! The reply of `/history` holds a part of the logs.

use jitllm_journal::{Change, Record};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The logged requests and changes are listed oldest first.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct History {
    #[schema(value_type = Vec<Object>)]
    pub requests: Vec<Record>,
    #[schema(value_type = Vec<Object>)]
    pub changes: Vec<Change>,
    /// About how many requests the period has. `requests` may hold only some of them.
    #[serde(default)]
    pub total: usize,
}
