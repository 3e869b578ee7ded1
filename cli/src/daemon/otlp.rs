//! Sends a span for each request and for each of its stages, as OTLP over HTTP in JSON.

use std::sync::mpsc;
use std::time::Duration;

use jitllm_gateway::Sink;
use jitllm_journal::{Outcome, Record};
use reqwest::Url;
use serde_json::{Value, json};

/// Requests beyond this are dropped while the collector is slow.
const BACKLOG: usize = 2048;
const BATCH_TIME: Duration = Duration::from_millis(200);

pub fn endpoint(text: &str) -> Result<Url, String> {
    let base = text.trim_end_matches('/').trim_end_matches("/v1/traces");
    let url = Url::parse(&format!("{base}/v1/traces"))
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| "write a URL such as http://127.0.0.1:4318".into())
}

/// The trace, the parent span, and whether it is sampled. A header that is not valid counts as absent.
fn parent(header: &str) -> Option<(&str, &str, bool)> {
    let is_id = |id: &str, len| {
        id.len() == len
            && id.bytes().all(|digit| digit.is_ascii_hexdigit())
            && id.bytes().any(|digit| digit != b'0')
    };
    match header.trim().split('-').collect::<Vec<_>>()[..] {
        [version, trace, span, flags, ..]
            if version != "ff" && is_id(trace, 32) && is_id(span, 16) =>
        {
            Some((trace, span, u8::from_str_radix(flags, 16).ok()? & 1 == 1))
        }
        _ => None,
    }
}

fn spans((record, header): (Record, Option<String>)) -> Vec<Value> {
    let own_trace = format!("{:032x}", fastrand::u128(1..));
    let timings = &record.timings;
    let (trace, parent, true) = header
        .as_deref()
        .and_then(parent)
        .unwrap_or((&own_trace, "", true))
    else {
        return Vec::new();
    };
    let time = |ms: f64| (timings.received_at.as_nanosecond() + (ms * 1e6) as i128).to_string();
    let span = |name: &str, parent: &str, start: f64, end: f64| {
        json!({
            "traceId": trace, "spanId": format!("{:016x}", fastrand::u64(1..)), "parentSpanId": parent, "name": name,
            "kind": 1, "startTimeUnixNano": time(start), "endTimeUnixNano": time(end),
        })
    };
    let texts = [
        ("gen_ai.request.model", &record.model[..]),
        ("jitllm.request_id", &timings.request_id),
        ("jitllm.outcome", record.outcome.name()),
    ];
    let counts = [
        ("gen_ai.usage.input_tokens", record.prompt_tokens),
        ("gen_ai.usage.output_tokens", record.generated_tokens),
        ("jitllm.restored_tokens", timings.restored_tokens),
    ];
    let texts = texts.map(|(key, text)| json!({"key": key, "value": {"stringValue": text}}));
    let counts =
        counts.map(|(key, count)| json!({"key": key, "value": {"intValue": count.to_string()}}));
    let mut whole = span(
        &format!("POST {}", record.route),
        parent,
        0.0,
        record.end_ms(),
    );
    whole["kind"] = 2.into();
    whole["attributes"] = [texts, counts].concat().into();
    whole["status"] = if record.outcome == Outcome::Failed {
        json!({"code": 2, "message": record.code})
    } else {
        json!({})
    };
    let stages = [
        ("load", timings.load_ms),
        ("tokenize", timings.tokenize_ms),
        ("queued", timings.queued_ms),
        ("prefill", timings.prefill_ms),
        ("decode", timings.decode_ms),
    ];
    let id = whole["spanId"].as_str().unwrap_or_default().to_owned();
    let mut end = 0.0;
    let stage = |(name, ms): (&str, f64)| {
        end += ms;
        span(name, &id, end - ms, end)
    };
    [whole]
        .into_iter()
        .chain(stages.into_iter().filter(|(_, ms)| *ms > 0.0).map(stage))
        .collect()
}

pub fn exporter(url: Url) -> anyhow::Result<Sink> {
    jitllm_convert::install_tls_provider();
    let builder = reqwest::blocking::Client::builder().timeout(Duration::from_secs(5));
    let client = if url.scheme() == "http" {
        builder.tls_certs_only([]).no_proxy()
    } else {
        builder
    }
    .build()?;
    let (sender, queue) = mpsc::sync_channel(BACKLOG);
    std::thread::Builder::new().name("otlp".into()).spawn(move || {
        let mut is_failing = false;
        for first in &queue {
            std::thread::sleep(BATCH_TIME);
            let spans: Vec<_> = [first].into_iter().chain(queue.try_iter().take(BACKLOG)).flat_map(spans).collect();
            if spans.is_empty() {
                continue;
            }
            let resource = json!({"attributes": [{"key": "service.name", "value": {"stringValue": "jitllm"}}]});
            let body = json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "jitllm"}, "spans": spans}]}]});
            let failure = client.post(url.clone()).json(&body).send().and_then(|reply| reply.error_for_status()).err();
            if let (false, Some(error)) = (std::mem::replace(&mut is_failing, failure.is_some()), failure) {
                tracing::warn!("cannot send spans to {url}: {}; they are dropped until -otlp answers", jitllm_convert::root_cause(&error));
            }
        }
    })?;
    Ok(Box::new(move |record, parent| {
        _ = sender.try_send((record.clone(), parent.map(str::to_owned)))
    }))
}
