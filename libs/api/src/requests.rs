//! The reply of `/requests` lists the requests that are in flight.

use jitllm_journal::Record;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Requests {
    pub requests: Vec<InFlightRequest>,
    /// These come from the log, and only when one id is asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>)]
    pub ended: Vec<Record>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct InFlightRequest {
    pub id: String,
    pub model: String,
    /// This is the label of its API key.
    pub key: Option<String>,
    /// This is `load`, `tokenize`, `queued`, `prefill`, `decode`, `preempted`, `resuming`, `paused`
    /// or `sending`.
    pub stage: String,
    pub priority: i32,
    pub age_ms: f64,
    pub prompt_tokens: usize,
    /// This counts the prompt's tokens that have been computed or restored.
    pub prefilled_tokens: usize,
    /// This and `max_tokens` count all choices together.
    pub generated_tokens: usize,
    pub max_tokens: usize,
}
