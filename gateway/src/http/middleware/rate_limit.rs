//! Gives a request its key's allowance of tokens, and tells the client what is left of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use jiff::Timestamp;

use crate::access::token_rate::Balance;
use crate::http::state::AppState;
use crate::request::Arrival;

/// OpenAI's names and then Anthropic's, each for the limit, what remains, and when all is back.
pub const HEADERS: [&str; 6] = [
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset-tokens",
    "anthropic-ratelimit-tokens-limit",
    "anthropic-ratelimit-tokens-remaining",
    "anthropic-ratelimit-tokens-reset",
];

/// As OpenAI writes it: `20ms`, `7.5s` or `6m0s`.
fn go_duration(time: Duration) -> String {
    let ms = time.as_millis();
    let seconds = (ms % 60_000) as f64 / 1e3;
    match ms {
        1..1000 => format!("{ms}ms"),
        60_000.. => format!("{}m{seconds}s", ms / 60_000),
        _ => format!("{seconds}s"),
    }
}

/// Anthropic gives a time in whole seconds.
fn time_after(wait: Duration) -> String {
    let seconds = Timestamp::now().as_second() + wait.as_secs_f64().ceil() as i64 + 1;
    let time = Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
    time.to_string()
}

fn header_values(balance: Balance) -> [String; 6] {
    [
        balance.limit.to_string(),
        balance.remaining.to_string(),
        go_duration(balance.full_after),
        balance.limit.to_string(),
        balance.remaining.to_string(),
        time_after(balance.full_after),
    ]
}

pub async fn limit_tokens(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let allowance = request
        .extensions_mut()
        .get_mut::<Arrival>()
        .and_then(|arrival| {
            arrival.allowance = app.token_rates.allowance(arrival.key.as_ref()?);
            arrival.allowance.clone()
        });
    let mut response = next.run(request).await;
    if let Some(allowance) = allowance {
        let values = header_values(allowance.balance(Instant::now()));
        for (name, value) in HEADERS.into_iter().zip(values) {
            if let Ok(value) = HeaderValue::try_from(value) {
                response.headers_mut().insert(name, value);
            }
        }
    }
    response
}

#[test]
fn durations_are_written_as_go_writes_them() {
    let written = [0, 20, 7500, 360_000, 61_001].map(|ms| go_duration(Duration::from_millis(ms)));
    assert_eq!(written, ["0s", "20ms", "7.5s", "6m0s", "1m1.001s"]);
}
