//! Sends one streamed request, and times it as its client sees it.

use std::time::{Duration, Instant};

use jitllm_api::Timings;
use reqwest::{RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use crate::client::connection::{Connection, error_message};

pub enum Failure {
    /// The server answered 429 after this long.
    Refused(Duration),
    Error(String),
}

#[derive(Default)]
pub struct Exchange {
    /// These say when each chunk with output came, from the time of sending.
    pub arrivals: Vec<Duration>,
    pub total: Duration,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cached_tokens: u64,
    /// Only jitllm sends this.
    pub timings: Option<Timings>,
    finished: bool,
}

impl Exchange {
    pub async fn run(connection: &Connection, request: RequestBuilder) -> Result<Self, Failure> {
        let began = Instant::now();
        let mut exchange = Self::default();
        let mut buffer = Vec::new();
        let broken = |error| Failure::Error(connection.unreachable(&error).to_string());
        let mut response = request.send().await.map_err(broken)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::TOO_MANY_REQUESTS => {
                let waited = began.elapsed();
                // Read to its end, the connection can be used again.
                let _ = response.bytes().await;
                return Err(Failure::Refused(waited));
            }
            _ => return Err(Failure::Error(error_message(response).await)),
        }
        while let Some(bytes) = response.chunk().await.map_err(broken)? {
            let at = began.elapsed();
            buffer.extend_from_slice(&bytes);
            let whole = buffer
                .iter()
                .rposition(|byte| *byte == b'\n')
                .map_or(0, |end| end + 1);
            for data in buffer[..whole]
                .split(|byte| *byte == b'\n')
                .filter_map(|line| line.strip_prefix(b"data:"))
            {
                if let Ok(event) = serde_json::from_slice(data) {
                    exchange.add_event(&event, at)?;
                }
            }
            buffer.drain(..whole);
        }
        exchange.total = began.elapsed();
        if !exchange.finished {
            return Err(Failure::Error(
                "a stream ended with no finish reason; see the server's log".into(),
            ));
        }
        Ok(exchange)
    }

    fn add_event(&mut self, event: &Value, at: Duration) -> Result<(), Failure> {
        if let error @ (Value::Object(_) | Value::String(_)) = &event["error"] {
            return Err(Failure::Error(
                error["message"]
                    .as_str()
                    .map_or_else(|| error.to_string(), str::to_owned),
            ));
        }
        let choice = &event["choices"][0];
        let usage = &event["usage"];
        self.finished |= choice["finish_reason"].is_string();
        let texts = [
            &choice["text"],
            &choice["delta"]["content"],
            &choice["delta"]["reasoning_content"],
        ];
        if texts
            .iter()
            .any(|text| text.as_str().is_some_and(|text| !text.is_empty()))
            || self.finished && self.arrivals.is_empty()
        {
            self.arrivals.push(at);
        }
        if usage.is_object() {
            self.prompt_tokens = usage["prompt_tokens"].as_u64();
            self.output_tokens = usage["completion_tokens"].as_u64();
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                .as_u64()
                .unwrap_or(0);
        }
        if event["jitllm"].is_object() {
            self.timings = Timings::deserialize(&event["jitllm"]).ok();
        }
        Ok(())
    }
}
