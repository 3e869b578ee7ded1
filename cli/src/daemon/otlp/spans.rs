//! Turns the record of a finished request into one span for the request and one for each stage.

use std::time::{Duration, SystemTime};

use jitllm_journal::{Outcome, Record};
use opentelemetry::trace::{
    Span, SpanContext, SpanKind, Status, TraceContextExt, TraceState, Tracer,
};
use opentelemetry::{Context, KeyValue, SpanId, TraceFlags, TraceId};

const STAGES: usize = 7;
pub const MAX_SPANS_PER_REQUEST: usize = 1 + STAGES;

/// The spans join the caller's trace if `traceparent` is valid, and otherwise start a new trace.
pub fn emit(tracer: &impl Tracer, record: &Record, traceparent: Option<&str>) {
    let timings = &record.timings;
    let since_epoch = u64::try_from(timings.received_at.as_nanosecond()).unwrap_or(0);
    let received_at = SystemTime::UNIX_EPOCH + Duration::from_nanos(since_epoch);
    let time_at = |ms: f64| received_at + Duration::from_nanos((ms * 1e6) as u64);

    let caller = match traceparent.and_then(parse_traceparent) {
        Some(span) => Context::new().with_remote_span_context(span),
        None => Context::new(),
    };
    let mut request = tracer
        .span_builder(format!("POST {}", record.route))
        .with_kind(SpanKind::Server)
        .with_start_time(received_at)
        .with_attributes(attributes(record))
        .start_with_context(tracer, &caller);
    if record.outcome == Outcome::Failed {
        request.set_status(Status::error(record.code.clone().unwrap_or_default()));
    }
    request.end_with_timestamp(time_at(record.end_ms()));

    let stages: [_; STAGES] = [
        ("upload", timings.upload_ms),
        ("load", timings.load_ms),
        ("tokenize", timings.tokenize_ms),
        ("queued", timings.queued_ms),
        ("image", timings.image_ms),
        ("prefill", timings.prefill_ms),
        ("decode", timings.decode_ms),
    ];
    let parent = Context::new().with_remote_span_context(request.span_context().clone());
    let mut elapsed_ms = 0.0;
    for (name, ms) in stages {
        if ms > 0.0 {
            let mut stage = tracer
                .span_builder(name)
                .with_start_time(time_at(elapsed_ms))
                .start_with_context(tracer, &parent);
            elapsed_ms += ms;
            stage.end_with_timestamp(time_at(elapsed_ms));
        }
    }
}

fn attributes(record: &Record) -> [KeyValue; 6] {
    let timings = &record.timings;
    [
        KeyValue::new("gen_ai.request.model", record.model.clone()),
        KeyValue::new("jitllm.request_id", timings.request_id.clone()),
        KeyValue::new("jitllm.outcome", record.outcome.name()),
        KeyValue::new("gen_ai.usage.input_tokens", record.prompt_tokens as i64),
        KeyValue::new("gen_ai.usage.output_tokens", record.generated_tokens as i64),
        KeyValue::new("jitllm.restored_tokens", timings.restored_tokens as i64),
    ]
}

/// Reads a W3C `traceparent` header.
///
/// The SDK's propagator is not used, because it accepts ids that are too short, and refuses ids in
/// upper case.
fn parse_traceparent(header: &str) -> Option<SpanContext> {
    let is_hex = |id: &str, len| id.len() == len && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let fields: Vec<_> = header.trim().split('-').collect();
    let [version, trace_id, span_id, flags, ..] = fields[..] else {
        return None;
    };
    if version == "ff" || !is_hex(trace_id, 32) || !is_hex(span_id, 16) {
        return None;
    }
    let is_remote = true;
    let span = SpanContext::new(
        TraceId::from_hex(trace_id).ok()?,
        SpanId::from_hex(span_id).ok()?,
        TraceFlags::new(u8::from_str_radix(flags, 16).ok()?) & TraceFlags::SAMPLED,
        is_remote,
        TraceState::NONE,
    );
    span.is_valid().then_some(span)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_that_is_not_valid_counts_as_absent() {
        let valid = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
        assert!(parse_traceparent(valid).unwrap().is_sampled());
        assert_eq!(
            parse_traceparent(&valid.to_uppercase()),
            parse_traceparent(valid)
        );
        for (good, bad) in [
            ("00-4", "ff-4"),
            ("4bf9", "4bf"),
            ("4bf9", "+bf9"),
            ("00f067aa0ba902b7", "0000000000000000"),
            ("-01", "-xy"),
            ("-01", ""),
        ] {
            let header = valid.replace(good, bad);
            assert_eq!(parse_traceparent(&header), None, "{header}");
        }
    }
}
