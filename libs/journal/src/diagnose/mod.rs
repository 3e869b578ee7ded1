//! Compares a window of requests with its baseline, and says why latency changed.

mod cause;
mod groups;
mod history;
mod sample;
mod signals;

use std::collections::BTreeMap;

pub use groups::Group;
use history::History;
use jiff::Timestamp;
pub use sample::Sample;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use signals::{SIGNALS, Window};

use crate::{Change, Record};

/// On each side.
const LEAST_REQUESTS: usize = 20;
const BATCH_FLAGS: [&str; 3] = ["-max-batch", "-max-batch-tokens", "-itl-target"];

#[derive(Default)]
pub struct Question {
    pub model: Option<String>,
    pub split: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Cause,
    Symptom,
    RuledOut,
}

#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub signal: String,
    pub before: Value,
    pub after: Value,
    pub role: Role,
}

/// How an earlier incident stands now.
#[derive(Serialize, Deserialize)]
pub struct Recovery {
    pub cause: String,
    pub began_at: Timestamp,
    pub signals: Vec<Recovered>,
}

#[derive(Serialize, Deserialize)]
pub struct Recovered {
    pub signal: String,
    pub baseline: Value,
    pub incident: Value,
    pub now: Value,
    pub recovered: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Diagnosis {
    pub symptom: String,
    pub cause: String,
    pub evidence: Vec<Evidence>,
    pub changes: Vec<Change>,
    pub next: String,
    pub model: String,
    pub split: Option<Timestamp>,
    /// Before the split, and after it.
    pub requests: [usize; 2],
    /// Every symptom, the worst first.
    pub moved: Vec<String>,
    pub groups: Vec<Group>,
    pub recovery: Option<Recovery>,
    /// The factor of the worst symptom.
    #[serde(skip)]
    severity: f64,
}

fn rounded(value: f64) -> Value {
    // Adding zero turns a negative one into a plain one.
    ((value * 1e3).round() / 1e3 + 0.0).into()
}

fn compare(before: Window, after: Window, changes: Vec<Change>) -> Diagnosis {
    let requests = [before, after].map(|window| window.0.len());
    let split = after.0.first().map(|first| first.timings.received_at);
    let answer = |symptom: &str, cause: &str, next: String| Diagnosis {
        symptom: symptom.into(),
        cause: cause.into(),
        next,
        requests,
        split,
        ..Diagnosis::default()
    };
    if requests.iter().any(|count| *count < LEAST_REQUESTS) {
        let [early, late] = requests;
        let next = format!(
            "There are {early} requests before the split and {late} after it, and each side needs {LEAST_REQUESTS}. Wait, or use a longer -since or another -split."
        );
        return Diagnosis {
            changes,
            ..answer("none", "too_few_requests", next)
        };
    }
    let symptoms = cause::symptoms(before, after);
    let verdict = (!symptoms.is_empty()).then(|| cause::judge(before, after, &symptoms, &changes));
    let role = |is_cause: bool, has_moved: bool| match (is_cause, has_moved && verdict.is_some()) {
        (true, _) => Role::Cause,
        (_, true) => Role::Symptom,
        _ => Role::RuledOut,
    };
    let mut evidence = Vec::new();
    for (name, [early, late]) in [
        ("ttft", [before.ttft(), after.ttft()]),
        ("itl", [before.itl(), after.itl()]),
        ("e2e", [before.e2e(), after.e2e()]),
    ] {
        evidence.extend([50, 95].map(|percent| Evidence {
            signal: format!("{name} ms, p{percent}"),
            before: rounded(early.percentile(percent)),
            after: rounded(late.percentile(percent)),
            role: role(false, symptoms.iter().any(|(symptom, _)| *symptom == name)),
        }));
    }
    evidence.extend(SIGNALS.map(|(signal, name, _)| {
        Evidence {
            signal: name.into(),
            before: rounded(before.measure(signal)),
            after: rounded(after.measure(signal)),
            role: role(
                verdict
                    .as_ref()
                    .is_some_and(|verdict| verdict.signals.contains(&signal)),
                after.is_worse_than(before, signal),
            ),
        }
    }));
    let batching: Vec<_> = changes
        .iter()
        .filter(|change| BATCH_FLAGS.contains(&change.setting.as_str()))
        .collect();
    let spell = |value: fn(&Change) -> &str| match batching.is_empty() {
        true => "unchanged".into(),
        false => batching
            .iter()
            .map(|change| format!("{} {}", change.setting, value(change)))
            .collect::<Vec<_>>()
            .join(", ")
            .into(),
    };
    let blames_batching = verdict.as_ref().is_some_and(|verdict| {
        [
            "queueing",
            "decode_contention",
            "prefill_interference",
            "unknown",
        ]
        .contains(&verdict.cause)
    });
    let role = role(blames_batching && !batching.is_empty(), false);
    evidence.push(Evidence {
        signal: "batch settings".into(),
        before: spell(|change| &change.before),
        after: spell(|change| &change.after),
        role,
    });
    let moved = symptoms.iter().map(|(name, _)| name.to_string()).collect();
    let groups = groups::of(before, after);
    let answer = match verdict {
        Some(verdict) => Diagnosis {
            severity: symptoms[0].1,
            ..answer(symptoms[0].0, verdict.cause, verdict.next)
        },
        None => answer(
            "none",
            "none",
            "Neither latency nor errors have risen.".into(),
        ),
    };
    Diagnosis {
        evidence,
        changes,
        moved,
        groups,
        ..answer
    }
}

/// Without a model in the question, it answers for the one that has fared worst, or else for the busiest.
pub fn diagnose(mut records: Vec<Record>, changes: &[Change], question: &Question) -> Diagnosis {
    records.retain(|record| {
        !record.model.is_empty()
            && question
                .model
                .as_ref()
                .is_none_or(|model| *model == record.model)
    });
    records.sort_by_key(|record| record.timings.received_at);
    let mut by_model = BTreeMap::<String, Vec<Record>>::new();
    records.into_iter().for_each(|record| {
        by_model
            .entry(record.model.clone())
            .or_default()
            .push(record)
    });
    let of_model = |(model, records): (&String, &Vec<Record>)| {
        let changes = changes
            .iter()
            .filter(|change| change.model.is_empty() || change.model == *model)
            .collect();
        Diagnosis {
            model: model.clone(),
            ..History { records, changes }.diagnose(question.split)
        }
    };
    let mut all: Vec<_> = by_model.iter().map(of_model).collect();
    all.sort_by_key(|one| {
        (
            (100.0 * one.severity) as u64,
            one.recovery.is_some(),
            one.cause != "too_few_requests",
            one.requests[0] + one.requests[1],
        )
    });
    let mut worst = all.pop().unwrap_or_else(|| Diagnosis {
        next: "The log has no such request. Check the name after -model, or use a longer -since."
            .into(),
        ..compare(Window(&[]), Window(&[]), Vec::new())
    });
    worst.groups.extend(
        all.into_iter()
            .flat_map(|other| other.groups)
            .filter(|group| group.by == "model"),
    );
    worst.groups.sort_by(|a, b| a.by.cmp(&b.by));
    worst
}
