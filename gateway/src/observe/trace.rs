//! One request's record, which is stored when the last holder lets go, however the request ended.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use jitllm_journal::{Outcome, Record};

use super::writer::Entry;
use super::{Observer, lock};
use crate::{ApiError, Arrival};

struct Open {
    observer: Arc<Observer>,
    record: Mutex<Record>,
    began: Instant,
    parent: Option<String>,
}

/// The default records nothing.
#[derive(Clone, Default)]
pub struct Trace(Option<Arc<Open>>);

impl Trace {
    pub fn begin(
        observer: Arc<Observer>,
        arrival: &Arrival,
        route: &str,
        parent: Option<String>,
    ) -> Self {
        let mut record = Record {
            route: route.into(),
            ..Record::default()
        };
        record.timings.request_id = arrival.id.clone();
        record.timings.received_at = arrival.time;
        Self(Some(Arc::new(Open {
            observer,
            record: Mutex::new(record),
            began: arrival.at,
            parent,
        })))
    }

    /// `change` also gets the milliseconds since the arrival.
    pub fn note(&self, change: impl FnOnce(&mut Record, f64)) {
        if let Some(open) = &self.0 {
            change(
                &mut lock(&open.record),
                open.began.elapsed().as_micros() as f64 / 1e3,
            );
        }
    }

    pub fn flushed(&self) {
        self.note(|record, now| {
            record.last_flush_ms = now;
            record.first_flush_ms = if record.first_flush_ms == 0.0 {
                now
            } else {
                record.first_flush_ms
            };
        });
    }

    pub fn fail(&self, error: &ApiError) {
        self.note(|record, _| {
            record.outcome = match error.code() {
                "cancelled" | "client_stalled" => Outcome::Cancelled,
                "draining" | "bodies_full" => Outcome::Refused,
                _ if error.is_the_servers() => Outcome::Failed,
                _ => Outcome::Refused,
            };
            record.code = Some(error.code().into());
        });
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut record = std::mem::take(&mut *lock(&self.record));
        let timings = &mut record.timings;
        if record.generated_tokens == 0 && record.outcome != Outcome::Completed {
            // The stage that it was in gets the rest of its time.
            timings.total_ms = self.began.elapsed().as_micros() as f64 / 1e3;
            let rest = timings.total_ms
                - timings.load_ms
                - timings.tokenize_ms
                - timings.queued_ms
                - timings.prefill_ms;
            *match (record.choices, record.prompt_tokens) {
                (1.., _) => &mut timings.prefill_ms,
                (0, 1..) => &mut timings.queued_ms,
                _ if timings.load_ms > 0.0 => &mut timings.tokenize_ms,
                _ => &mut timings.load_ms,
            } += rest.max(0.0);
            timings.ttft_ms = 0.0;
        }
        // A warning may quote the request.
        timings.warnings.clear();
        self.observer.meters.count(&record);
        self.observer
            .sink
            .iter()
            .for_each(|sink| sink(&record, self.parent.as_deref()));
        self.observer.write(Entry::Request(Box::new(record)));
    }
}
