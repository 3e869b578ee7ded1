//! Explains why latency or errors have risen, as a pure function of the two logs.
//!
//! `timeline` chooses a baseline and a later window of requests, and `compare` measures both.
//! `cause` then decides which of the signals that became worse is the cause of the others.

mod cause;
mod compare;
mod groups;
mod report;
mod signals;
mod statistics;
mod timeline;

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::record::{Change, Record};
pub use groups::Group;
use report::TOO_FEW_REQUESTS;
pub use report::{Diagnosis, Evidence, Recovery, Role};
use signals::Window;
pub use statistics::Distribution;
use timeline::Timeline;

#[derive(Default)]
pub struct DiagnosisQuery {
    /// Without one, the answer is about the model that has fared worst, or else the busiest.
    pub model: Option<String>,
    /// Where the baseline ends. Without one, it is found from the changes and the requests.
    pub split: Option<Timestamp>,
}

pub fn diagnose(mut records: Vec<Record>, changes: &[Change], query: &DiagnosisQuery) -> Diagnosis {
    records.sort_by_key(|record| record.timings.received_at);
    let mut by_model = BTreeMap::<String, Vec<Record>>::new();
    for record in records {
        let is_asked_for = query
            .model
            .as_ref()
            .is_none_or(|model| *model == record.model);
        if is_asked_for && !record.model.is_empty() {
            by_model
                .entry(record.model.clone())
                .or_default()
                .push(record);
        }
    }

    let mut all = Vec::new();
    for (model, records) in by_model {
        let changes = changes
            .iter()
            .filter(|change| change.model.is_empty() || change.model == model)
            .collect();
        let timeline = Timeline {
            records: &records,
            changes,
        };
        all.push(Diagnosis {
            model,
            ..timeline.diagnose(query.split)
        });
    }
    all.sort_by_key(|one| {
        (
            (100.0 * one.severity) as u64,
            one.recovery.is_some(),
            one.cause != TOO_FEW_REQUESTS,
            one.requests[0] + one.requests[1],
        )
    });
    let mut worst = all.pop().unwrap_or_else(|| Diagnosis {
        next: "The log has no such request. Check the name after -model, or use a longer -since."
            .into(),
        ..compare::compare(Window(&[]), Window(&[]), Vec::new())
    });
    let other_models = all
        .into_iter()
        .flat_map(|other| other.groups)
        .filter(|group| group.by == "model");
    worst.groups.extend(other_models);
    worst.groups.sort_by(|a, b| a.by.cmp(&b.by));
    worst
}
