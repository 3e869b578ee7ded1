//! Explains why latency or errors have risen, as a pure function of the two logs.
//!
//! Each model has a `timeline`. `leads` finds the points in it at which some `series` rose, and
//! `follow` has `compare` measure the requests before and after such a point. `account` then names
//! the causes of the rise, the `scope` of each, and its share. Last, `workers` asks whether
//! it all lies in one of the model's workers.

mod account;
mod canary;
mod causes;
mod compare;
mod follow;
mod groups;
mod indicator;
mod leads;
mod load;
mod pace;
mod report;
mod rules;
mod scope;
mod series;
mod signals;
mod slow_worker;
mod statistics;
mod symptom;
mod timeline;
mod verdict;
mod workers;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::record::{Change, Record};
pub use canary::{Comparison, compare_canary};
pub use causes::CAUSE_NAMES;
pub use groups::Group;
pub use report::{CauseShare, Diagnosis, Evidence, Onset, Recovery, Role, SlowWorker};
use report::{NONE, TOO_FEW_REQUESTS};
pub use scope::Scope;
use signals::Window;
pub use statistics::Distribution;
use symptom::Timing;
use timeline::Timeline;

/// A model is out of use after so long without a request, or after 20 of its usual gaps.
const LEAST_SILENCE: SignedDuration = SignedDuration::from_mins(5);

type Requests<'a> = BTreeMap<&'a str, Vec<&'a Record>>;

/// The answer is about the model that has fared worst, or else the busiest. `split` is where the
/// baseline ends. Without one, that is found from the changes and the requests.
pub fn diagnose(records: Vec<Record>, changes: &[Change], split: Option<Timestamp>) -> Diagnosis {
    let now = records.iter().map(|one| one.timings.received_at).max();
    diagnose_until(records, changes, split, None, now.unwrap_or_default())
}

/// With `model`, the others' requests serve only as the past of a new one.
pub(crate) fn diagnose_until(
    mut records: Vec<Record>,
    changes: &[Change],
    split: Option<Timestamp>,
    model: Option<&str>,
    now: Timestamp,
) -> Diagnosis {
    records.sort_by_key(|record| record.timings.received_at);
    let mut by_model = Requests::new();
    for record in records.iter().filter(|record| !record.model.is_empty()) {
        by_model.entry(&record.model).or_default().push(record);
    }
    let mut all: Vec<_> = by_model
        .iter()
        .filter(|(id, _)| model.is_none_or(|model| model == **id))
        .map(|(id, own)| {
            let found = diagnose_model(id, &by_model, changes, split);
            Diagnosis {
                model: (*id).into(),
                ongoing: found.is_incident() && is_in_use(own, now),
                ..found
            }
        })
        .collect();
    all.sort_by_key(|one| {
        (
            one.ongoing,
            one.has_own_cause(),
            (100.0 * one.severity) as u64,
            one.recovery.is_some(),
            one.cause != TOO_FEW_REQUESTS,
            one.requests[0] + one.requests[1],
        )
    });
    let slow_workers = all.iter().flat_map(|one| one.slow_workers.clone());
    let slow_workers = slow_workers.collect();
    let mut worst = all.pop().unwrap_or_else(|| Diagnosis {
        next: "The log has no such request. Check the names after -model, -key, -route, \
               -revision and -worker, or use a longer -since."
            .into(),
        ..compare::compare(Window(&[]), Window(&[]), Timing::InTurn, Vec::new())
    });
    worst.slow_workers = slow_workers;
    name_model_if_alone(&mut worst, &all, &by_model);
    let other_models = all.into_iter().flat_map(|other| other.groups);
    for group in other_models.filter(|group| group.by == "model") {
        worst
            .groups
            .retain(|own| (&own.by, &own.value) != (&group.by, &group.value));
        worst.groups.push(group);
    }
    worst.groups.sort_by(|a, b| a.by.cmp(&b.by));
    worst.write_verdict();
    worst
}

fn diagnose_model(
    id: &str,
    by_model: &Requests,
    changes: &[Change],
    split: Option<Timestamp>,
) -> Diagnosis {
    let timeline = Timeline::new(&by_model[id], changes, id);
    let found = timeline.name_worker(timeline.diagnose(split), split);
    if found.has_own_cause() {
        return found;
    }
    let own_changes = timeline.changes.into_iter().take(50).cloned().collect();
    if let Some(failing) = compare::failing_throughout(Window(&by_model[id]), own_changes) {
        return failing;
    }
    let mut elders: Vec<_> = by_model.values().collect();
    elders.sort_by_key(|records| std::cmp::Reverse(records.len()));
    // A canary stands beside a busy model, and each try costs a diagnosis.
    elders
        .into_iter()
        .take(3)
        .find_map(|elder| canary::diagnose_newcomer(elder, &by_model[id], changes))
        .unwrap_or(found)
}

fn is_in_use(records: &[&Record], now: Timestamp) -> bool {
    let recent = &records[records.len().saturating_sub(21)..];
    let [first, last] = [0, recent.len() - 1].map(|index| recent[index].timings.received_at);
    now.duration_since(last) <= last.duration_since(first).max(LEAST_SILENCE)
}

/// A cause's scope includes the model if the same clients use another one, which is spared.
fn name_model_if_alone(worst: &mut Diagnosis, others: &[Diagnosis], by_model: &Requests) {
    for found in &mut worst.causes {
        let is_spared = |other: &Diagnosis| {
            let is_used =
                Window(&by_model[&other.model[..]]).count(|one| found.scope.contains(one));
            let is_judged = other.cause == NONE || other.is_incident();
            is_judged
                && is_used >= compare::MIN_REQUESTS
                && other.causes.iter().all(|one| one.cause != found.cause)
        };
        if others.iter().any(is_spared) {
            found.scope.model = Some(worst.model.clone());
        }
    }
    if let Some(first) = worst.causes.first() {
        worst.scope = first.scope.clone();
    }
}
