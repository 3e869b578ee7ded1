//! Sends one streamed request, and times it as its client sees it.

use std::time::{Duration, Instant};

use jitllm_api::Timings;
use reqwest::{RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use crate::client::connection::{Connection, error_message};
use crate::client::events::{self, EventReader};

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
        let mut reader = EventReader::default();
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
            for event in reader.push(&bytes) {
                exchange.add_event(&event, at)?;
            }
        }
        exchange.total = began.elapsed();
        if !exchange.finished {
            return Err(Failure::Error(events::UNFINISHED.into()));
        }
        Ok(exchange)
    }

    /// The time before each chunk but the first. Drafted tokens arrive together with another, after
    /// the shortest gaps, and such a group shares its time evenly.
    pub fn gaps(&self) -> Vec<Duration> {
        let mut gaps: Vec<_> = self
            .arrivals
            .array_windows()
            .map(|[a, b]| *b - *a)
            .collect();
        let tokens = self.output_tokens.unwrap_or(0).max(1) as usize;
        let accepted = self
            .timings
            .as_ref()
            .map_or(0, |timings| timings.accepted_tokens);
        let mut by_length: Vec<_> = (0..gaps.len()).collect();
        by_length.sort_by_key(|index| gaps[*index]);
        let mut joins_group = vec![false; gaps.len()];
        // A token that ends within a character has no chunk.
        for index in by_length
            .into_iter()
            .take(accepted * self.arrivals.len() / tokens)
        {
            joins_group[index] = true;
        }
        let mut rest = &mut gaps[..];
        for group in joins_group.chunk_by(|_, next| *next) {
            let group = rest.split_off_mut(..group.len()).unwrap_or_default();
            group.fill(group.iter().sum::<Duration>() / group.len() as u32);
        }
        gaps
    }

    fn add_event(&mut self, event: &Value, at: Duration) -> Result<(), Failure> {
        if let Some(message) = events::error_in(event) {
            return Err(Failure::Error(message));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_that_arrive_together_share_their_gap() {
        let gaps = |accepted_tokens| {
            let exchange = Exchange {
                arrivals: [5, 45, 104, 105, 105, 145]
                    .map(Duration::from_millis)
                    .into(),
                output_tokens: Some(6),
                timings: Some(Timings {
                    accepted_tokens,
                    ..Timings::default()
                }),
                ..Exchange::default()
            };
            Vec::from_iter(exchange.gaps().iter().map(Duration::as_millis))
        };
        assert_eq!(gaps(0), [40, 59, 1, 0, 40]);
        assert_eq!(gaps(2), [40, 20, 20, 20, 40]);
    }
}
