//! Compares one window of requests with its baseline, and lists the evidence.

use serde_json::Value;

use super::account::{Account, Finding};
use super::causes::Cause;
use super::groups;
use super::report::{CauseShare, Diagnosis, Evidence, NONE, Onset, Role, TOO_FEW_REQUESTS};
use super::scope::Scope;
use super::signals::{SIGNALS, Signal, Window, is_error};
use super::symptom::{ERRORS, Latency, Symptom, Timing};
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

pub fn compare(before: Window, after: Window, timing: Timing, changes: Vec<Change>) -> Diagnosis {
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

    let account = Account::of(before, after, timing);
    if account.is_busy {
        diagnosis.next =
            "Latency is higher, but only with more traffic, as in its usual bursts or \
                          its daily swell. Look again in five minutes."
                .into();
    }
    diagnosis.groups = groups::compare(before, after);
    diagnosis.evidence = latency_evidence(before, after, &account.symptoms);
    diagnosis
        .evidence
        .extend(signal_evidence(before, after, &account.findings));
    if let (Some(worst), Some(first)) = (account.symptoms.first(), account.findings.first()) {
        let [early, late] = account.seen_in.sides(before, after);
        let advice = |finding| advice(finding, before, after, &diagnosis.changes);
        diagnosis.next = Vec::from_iter(account.findings.iter().map(advice)).join(" ");
        diagnosis.symptom = worst.name.into();
        diagnosis.severity = worst.factor;
        diagnosis.rise = describe_rise(worst, Window(&early), Window(&late));
        diagnosis.affected_keys = affected_keys(&account, before, after);
        diagnosis.moved = account.symptoms.iter().map(|one| one.name.into()).collect();
        diagnosis.cause = first.cause.name().into();
        diagnosis.scope = first.scope.clone();
        diagnosis.causes = account.findings.iter().map(share_of).collect();
        diagnosis.onset = Some(Onset::Step);
    }
    diagnosis
        .evidence
        .push(batch_evidence(&diagnosis.changes, &diagnosis.cause));
    diagnosis
}

/// Failures need no baseline. This finds a model that has failed for as long as the log goes back.
pub fn failing_throughout(records: Window, changes: Vec<Change>) -> Option<Diagnosis> {
    let latest = Window(
        records
            .0
            .get(records.0.len().checked_sub(MIN_REQUESTS)?..)?,
    );
    let share = |window: Window| window.measure(Signal::Failures);
    if share(records).min(share(latest)) < 0.5 {
        return None;
    }
    let cause = Cause::EngineFailures;
    Some(Diagnosis {
        symptom: ERRORS.into(),
        moved: vec![ERRORS.into()],
        severity: f64::INFINITY,
        rise: format!("{:.1}% of requests fail", 100.0 * share(records)),
        cause: cause.name().into(),
        causes: vec![CauseShare {
            cause: cause.name().into(),
            share: 1.0,
            scope: Scope::default(),
        }],
        onset: Some(Onset::Step),
        next: cause.advice(Window(&[]), records, &changes),
        ..compare(Window(&[]), records, Timing::InTurn, changes)
    })
}

fn share_of(finding: &Finding) -> CauseShare {
    CauseShare {
        cause: finding.cause.name().into(),
        share: (finding.weight * 1e3).round() / 1e3,
        scope: finding.scope.clone(),
    }
}

fn advice(finding: &Finding, before: Window, after: Window, changes: &[Change]) -> String {
    let Finding { cause, scope, .. } = finding;
    let [early, late] = scope.sides(before, after);
    let advice = cause.advice(Window(&early), Window(&late), changes);
    if scope.is_whole() || !cause.comes_with_load() {
        return advice;
    }
    let [old, new] =
        [(early, before), (late, after)].map(|(own, all)| all.arrival_rate_of(own.len()));
    format!(
        "Requests of {scope} went from {old:.2} to {new:.2} a second. Slow that client down, or \
         lower its key's limits. {advice}"
    )
}

fn describe_rise(symptom: &Symptom, before: Window, after: Window) -> String {
    let Some(latency) = Latency::named(symptom.name) else {
        let [old, new] =
            [before, after].map(|side| 100.0 * side.count(is_error) as f64 / side.0.len() as f64);
        return format!("{old:.1}% -> {new:.1}% of requests fail or are refused");
    };
    let is_hidden = symptom.factor < 1.05;
    let [early, late] = [before, after].map(|side| match is_hidden {
        true => latency.without_queueing(side),
        false => latency.distribution(side),
    });
    let figures = [("median", 50), ("p95", 95)].map(|(name, percent)| {
        let [old, new] = [&early, &late].map(|side| side.percentile(percent));
        let digits = usize::from(old < 100.0);
        let ratio = late.ratio_to(&early, percent);
        format!("{name} {old:.digits$} -> {new:.digits$} ms ({ratio:.1}x)")
    });
    figures.join(", ") + if is_hidden { " without queueing" } else { "" }
}

fn affected_keys(account: &Account, before: Window, after: Window) -> Vec<String> {
    let suffers = |key: &String, [early, late]: &[Vec<_>; 2]| {
        let [early, late] = [Window(early), Window(late)];
        let has = |symptom: &Symptom| match Latency::named(symptom.name) {
            Some(latency) => latency.has_grown(early, late, 2.5),
            None => late.count(is_error) * early.0.len() > early.count(is_error) * late.0.len(),
        };
        account.seen_in.key.as_ref() == Some(key) || account.symptoms.iter().any(has)
    };
    let by_key = groups::split(before, after, |record| record.key.clone());
    let keys = by_key.into_iter();
    keys.filter_map(|(key, sides)| key.filter(|key| suffers(key, &sides)))
        .collect()
}

fn latency_evidence(before: Window, after: Window, symptoms: &[Symptom]) -> Vec<Evidence> {
    let mut evidence = Vec::new();
    for latency in Latency::ALL {
        let name = latency.name();
        let [early, late] = [before, after].map(|side| latency.distribution(side));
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

/// Those of all requests. The groups show how the keys differ.
fn signal_evidence(before: Window, after: Window, findings: &[Finding]) -> Vec<Evidence> {
    let mut evidence = Vec::new();
    for (signal, name, _) in SIGNALS {
        let is_worse = after.is_worse_than(before, signal);
        let shows = |finding: &Finding| {
            let signals = finding.cause.signals();
            let defines = signals[0] == signal && signal != Signal::RefusedAsInvalid;
            let has_other = || signals.iter().any(|one| after.is_worse_than(before, *one));
            signals.contains(&signal) && is_worse || defines && !has_other()
        };
        let role = match findings.iter().any(shows) {
            true => Role::Cause,
            false if is_worse && !findings.is_empty() => Role::Symptom,
            false => Role::RuledOut,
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
