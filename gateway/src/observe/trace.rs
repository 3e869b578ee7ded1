//! A request's record is logged when its last holder drops it, so no ending is missed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use jitllm_journal::{Outcome, Record};

use super::writer::LogEntry;
use super::{Observer, lock};
use crate::error::{ApiError, ErrorCode};

struct PendingRecord {
    observer: Arc<Observer>,
    record: Mutex<Record>,
    began: Instant,
    parent: Option<String>,
    is_discarded: AtomicBool,
}

/// The default records nothing.
#[derive(Clone, Default)]
pub struct Trace(Option<Arc<PendingRecord>>);

impl Trace {
    /// `record` names the request and its route, and `began` is when it arrived.
    pub fn begin(
        observer: Arc<Observer>,
        record: Record,
        began: Instant,
        parent: Option<String>,
    ) -> Self {
        Self(Some(Arc::new(PendingRecord {
            observer,
            record: Mutex::new(record),
            began,
            parent,
            is_discarded: AtomicBool::new(false),
        })))
    }

    /// `change` also gets the milliseconds since the arrival.
    pub fn note(&self, change: impl FnOnce(&mut Record, f64)) {
        if let Some(pending) = &self.0 {
            change(
                &mut lock(&pending.record),
                pending.began.elapsed().as_micros() as f64 / 1e3,
            );
        }
    }

    /// The request turned out to ask for no generation.
    pub fn discard(&self) {
        if let Some(pending) = &self.0 {
            pending.is_discarded.store(true, Ordering::Relaxed);
        }
    }

    /// Notes that a part of the reply has been handed to the connection.
    pub fn flushed(&self) {
        self.note(|record, now| {
            record.last_flush_ms = now;
            if record.first_flush_ms == 0.0 {
                record.first_flush_ms = now;
            }
        });
    }

    pub fn fail(&self, error: &ApiError) {
        self.note(|record, _| {
            record.outcome = match error.code() {
                ErrorCode::Cancelled | ErrorCode::ClientStalled => Outcome::Cancelled,
                ErrorCode::Draining | ErrorCode::BodiesFull => Outcome::Refused,
                code if code.status().is_server_error() => Outcome::Failed,
                _ => Outcome::Refused,
            };
            record.code = Some(error.code().name().into());
        });
    }
}

impl Drop for PendingRecord {
    fn drop(&mut self) {
        if *self.is_discarded.get_mut() {
            return;
        }
        let mut record = std::mem::take(&mut *lock(&self.record));
        let timings = &mut record.timings;
        if record.generated_tokens == 0 && record.outcome != Outcome::Completed {
            // The stage that it was in gets the rest of its time.
            timings.total_ms = self.began.elapsed().as_micros() as f64 / 1e3;
            let rest = timings.total_ms
                - timings.upload_ms
                - timings.load_ms
                - timings.tokenize_ms
                - timings.queued_ms
                - timings.prompt_ms();
            let stage_ms = if record.choices > 0 {
                &mut timings.prefill_ms
            } else if record.prompt_tokens > 0 {
                &mut timings.queued_ms
            } else if timings.load_ms > 0.0 {
                &mut timings.tokenize_ms
            } else {
                &mut timings.load_ms
            };
            *stage_ms += rest.max(0.0);
            timings.ttft_ms = 0.0;
        }
        // A warning may quote the request.
        timings.warnings.clear();
        self.observer.metrics.count(&record);
        self.observer.incident.note_request();
        if let Some(sink) = &self.observer.sink {
            sink(&record, self.parent.as_deref());
        }
        self.observer.write(LogEntry::Request(Box::new(record)));
    }
}
