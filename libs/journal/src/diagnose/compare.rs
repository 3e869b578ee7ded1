//! Compares one window of requests with its baseline, and lists the evidence.

use serde_json::Value;

use super::cause::{self, Symptom, Verdict};
use super::groups;
use super::report::{Diagnosis, Evidence, NONE, Role, TOO_FEW_REQUESTS};
use super::signals::{SIGNALS, Window};
use crate::record::Change;

/// Each side of a comparison needs this many requests.
pub const MIN_REQUESTS: usize = 20;
const BATCH_FLAGS: [&str; 3] = ["-max-batch", "-max-batch-tokens", "-itl-target"];
/// The causes that a change of those flags can bring about.
const BATCH_CAUSES: [&str; 4] = [
    "queueing",
    "decode_contention",
    "prefill_interference",
    "unknown",
];

pub fn compare(before: Window, after: Window, changes: Vec<Change>) -> Diagnosis {
    let early = before.0.len();
    let late = after.0.len();
    let mut diagnosis = Diagnosis {
        symptom: NONE.into(),
        cause: NONE.into(),
        next: "Neither latency nor errors have risen.".into(),
        requests: [early, late],
        split: after.0.first().map(|first| first.timings.received_at),
        changes,
        ..Diagnosis::default()
    };
    if early < MIN_REQUESTS || late < MIN_REQUESTS {
        diagnosis.cause = TOO_FEW_REQUESTS.into();
        diagnosis.next = format!(
            "There are {early} requests before the split and {late} after it, and each side needs \
             {MIN_REQUESTS}. Wait, or use a longer -since or another -split."
        );
        return diagnosis;
    }

    let symptoms = cause::symptoms(before, after);
    let mut verdict = None;
    if let Some(worst) = symptoms.first() {
        let found = verdict.insert(cause::find(before, after, &symptoms, &diagnosis.changes));
        diagnosis.symptom = worst.name.into();
        diagnosis.severity = worst.factor;
        diagnosis.cause = found.cause.into();
        diagnosis.next = found.advice.clone();
    }
    diagnosis.evidence = latency_evidence(before, after, &symptoms);
    diagnosis
        .evidence
        .extend(signal_evidence(before, after, verdict.as_ref()));
    diagnosis
        .evidence
        .push(batch_evidence(&diagnosis.changes, &diagnosis.cause));
    diagnosis.moved = symptoms.iter().map(|symptom| symptom.name.into()).collect();
    diagnosis.groups = groups::compare(before, after);
    diagnosis
}

fn latency_evidence(before: Window, after: Window, symptoms: &[Symptom]) -> Vec<Evidence> {
    let latencies = [
        ("ttft", before.ttft(), after.ttft()),
        ("itl", before.itl(), after.itl()),
        ("e2e", before.e2e(), after.e2e()),
    ];
    let mut evidence = Vec::new();
    for (name, early, late) in latencies {
        let has_risen = symptoms.iter().any(|symptom| symptom.name == name);
        for percent in [50, 95] {
            evidence.push(Evidence {
                signal: format!("{name} ms, p{percent}"),
                before: rounded(early.percentile(percent)),
                after: rounded(late.percentile(percent)),
                role: if has_risen {
                    Role::Symptom
                } else {
                    Role::RuledOut
                },
            });
        }
    }
    evidence
}

fn signal_evidence(before: Window, after: Window, verdict: Option<&Verdict>) -> Vec<Evidence> {
    let mut evidence = Vec::new();
    for (signal, name, _) in SIGNALS {
        let role = match verdict {
            Some(verdict) if verdict.signals.contains(&signal) => Role::Cause,
            Some(_) if after.is_worse_than(before, signal) => Role::Symptom,
            _ => Role::RuledOut,
        };
        evidence.push(Evidence {
            signal: name.into(),
            before: rounded(before.measure(signal)),
            after: rounded(after.measure(signal)),
            role,
        });
    }
    evidence
}

fn batch_evidence(changes: &[Change], cause: &str) -> Evidence {
    let changed: Vec<_> = changes
        .iter()
        .filter(|change| BATCH_FLAGS.contains(&change.setting.as_str()))
        .collect();
    let describe = |value: fn(&Change) -> &str| {
        if changed.is_empty() {
            return "unchanged".into();
        }
        let flags: Vec<_> = changed
            .iter()
            .map(|change| format!("{} {}", change.setting, value(change)))
            .collect();
        flags.join(", ").into()
    };
    let is_cause = !changed.is_empty() && BATCH_CAUSES.contains(&cause);
    Evidence {
        signal: "batch settings".into(),
        before: describe(|change| &change.before),
        after: describe(|change| &change.after),
        role: if is_cause {
            Role::Cause
        } else {
            Role::RuledOut
        },
    }
}

fn rounded(value: f64) -> Value {
    // Adding zero turns -0.0 into 0.0.
    ((value * 1e3).round() / 1e3 + 0.0).into()
}
