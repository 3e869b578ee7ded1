//! Reads how long a hub that refuses a request wants its client to wait.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

use super::client::header;

pub(super) fn wait_in(headers: &HeaderMap) -> Option<Duration> {
    let text = header(headers, "retry-after")?.trim();
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let time = httpdate::parse_http_date(text).ok()?;
    Some(time.duration_since(SystemTime::now()).unwrap_or_default())
}

/// Hugging Face's own limiter says `RateLimit: "api";r=0;t=55`, where `t` is the seconds left.
pub(super) fn reset_in(headers: &HeaderMap) -> Option<Duration> {
    let mut fields = header(headers, "ratelimit")?.split([';', ',']);
    let seconds = fields.find_map(|field| field.trim().strip_prefix("t=")?.parse().ok())?;
    Some(Duration::from_secs(seconds))
}
