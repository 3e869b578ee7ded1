//! Prints the tables that follow a verdict.

use jitllm_journal::{Evidence, Group, Recovery, Role};
use serde_json::Value;

use crate::output;

fn cell(value: &Value) -> String {
    let Some(number) = value.as_f64() else {
        return value.as_str().unwrap_or_default().into();
    };
    let digits = match number {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{number:.digits$}")
}

fn print_table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    output::table("  ", [titles.map(String::from)].into_iter().chain(rows));
}

/// The causes come first. `sides` are the titles of the two columns of values.
pub fn print_signals(evidence: &[Evidence], [before, after]: [&str; 2]) {
    let mut evidence: Vec<_> = evidence.iter().collect();
    evidence.sort_by_key(|one| one.role);
    let rows = evidence.iter().map(|one| {
        let role = match one.role {
            Role::Cause => "CAUSE",
            Role::Symptom => "symptom",
            Role::RuledOut => "ruled out",
        };
        let signal = one.signal.clone();
        [signal, cell(&one.before), cell(&one.after), role.into()]
    });
    print_table(["signal", before, after, ""], rows);
}

pub fn print_recovery(recovery: &Recovery) {
    let rows = recovery.signals.iter().map(|one| {
        let state = match one.recovered {
            true => "recovered",
            false => "NOT recovered",
        };
        [
            one.signal.clone(),
            cell(&one.baseline),
            cell(&one.incident),
            cell(&one.now),
            state.into(),
        ]
    });
    print_table(["signal", "baseline", "incident", "now", ""], rows);
}

pub fn print_groups(groups: &[Group]) {
    let counts = |[before, after]: [usize; 2]| format!("{before} -> {after}");
    let times =
        |[before, after]: [f64; 2]| format!("{} -> {}", cell(&before.into()), cell(&after.into()));
    let rows = groups.iter().map(|group| {
        [
            format!("{} {}", group.by, group.value),
            counts(group.requests),
            counts(group.errors),
            times(group.ttft_p95_ms),
            times(group.itl_p95_ms),
        ]
    });
    let titles = ["by", "requests", "errors", "ttft ms, p95", "itl ms, p95"];
    print_table(titles, rows);
}
