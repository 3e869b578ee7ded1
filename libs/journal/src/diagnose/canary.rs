//! Judges a canary by the stable model or revision, since it has no past of its own.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::causes::Cause;
use super::compare::{MIN_REQUESTS, compare};
use super::report::{CauseShare, Diagnosis, Evidence, TOO_FEW_REQUESTS};
use super::scope::Scope;
use super::signals::Window;
use super::symptom::Timing;
use super::timeline::Timeline;
use crate::code::ALIAS_CHANGE;
use crate::record::{Change, Record};

/// A change that came longer before a model's first request did not bring it in.
const LONGEST_WAIT: SignedDuration = SignedDuration::from_mins(10);

/// What `jitllm-cli compare -json` prints.
#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub stable: Scope,
    pub canary: Scope,
    /// Those of each, in the period in which both had traffic.
    pub requests: [usize; 2],
    /// `None` if either has too few requests.
    pub worse: Option<bool>,
    pub symptom: String,
    pub rise: String,
    pub causes: Vec<CauseShare>,
    /// `before` is the stable one's value, and `after` the canary's.
    pub evidence: Vec<Evidence>,
    pub next: String,
}

/// Each name is a model's id, or else a revision's label.
pub fn compare_canary(mut records: Vec<Record>, stable: &str, canary: &str) -> Comparison {
    records.sort_by_key(|record| record.timings.received_at);
    let has_revision = |name: &str| {
        let mut revisions = records.iter().map(|one| one.timings.revision.as_deref());
        revisions.any(|revision| revision == Some(name))
    };
    let scopes = [stable, canary].map(|name| {
        match has_revision(name) && records.iter().all(|record| record.model != name) {
            true => Scope {
                revision: Some(name.into()),
                ..Scope::default()
            },
            false => Scope::of_model(name),
        }
    });
    let mut sides = scopes
        .each_ref()
        .map(|scope| Vec::from_iter(records.iter().filter(|record| scope.contains(record))));
    keep_common_period(&mut sides);
    let found = compare(
        Window(&sides[0]),
        Window(&sides[1]),
        Timing::SideBySide,
        Vec::new(),
    );
    let [stable, canary] = scopes;
    let [of_stable, of_canary] = found.requests;
    let worse = (found.cause != TOO_FEW_REQUESTS).then(|| found.is_incident());
    Comparison {
        next: match worse {
            None => format!(
                "While both had traffic, {stable} had {of_stable} requests and {canary} had \
                 {of_canary}. Each needs {MIN_REQUESTS}; check the names, wait, or use a longer \
                 -since."
            ),
            Some(false) => "The canary is no slower, and has no more errors.".into(),
            Some(true) => found.next,
        },
        stable,
        canary,
        requests: found.requests,
        worse,
        symptom: found.symptom,
        rise: found.rise,
        causes: found.causes,
        evidence: found.evidence,
    }
}

fn keep_common_period(sides: &mut [Vec<&Record>; 2]) {
    let time = |record: &&Record| record.timings.received_at;
    let start = sides.iter().filter_map(|side| side.first().map(time)).max();
    let end = sides.iter().filter_map(|side| side.last().map(time)).min();
    for side in sides {
        // One neighbour at each end is no other period, and keeps requests that took turns.
        let first = side.partition_point(|record| Some(time(record)) < start);
        let last = side.partition_point(|record| Some(time(record)) <= end);
        side.truncate(last + 1);
        side.drain(..first.saturating_sub(1).min(side.len()));
    }
}

/// Diagnoses a model that has joined an `elder` and taken some of its clients, as if it went on
/// from the elder's earlier requests. Models differ in speed, so only its own faults count.
pub(super) fn diagnose_newcomer(
    elder: &[&Record],
    newcomer: &[&Record],
    changes: &[Change],
) -> Option<Diagnosis> {
    let first = newcomer.first()?;
    let first_used = first.timings.received_at;
    let added = changes.iter().rfind(|one| {
        let waited = first_used.duration_since(one.at);
        (one.model == first.model || one.kind == ALIAS_CHANGE)
            && (SignedDuration::ZERO..LONGEST_WAIT).contains(&waited)
    });
    let joined = added.map_or(first_used, |change| change.at);
    let past = &elder[..elder.partition_point(|record| record.timings.received_at < joined)];
    let clients: BTreeSet<_> = past.iter().map(|one| (&one.key, &one.route)).collect();
    let is_known = |one: &Record| clients.contains(&(&one.key, &one.route));
    if past.len() < MIN_REQUESTS || 5 * Window(newcomer).count(is_known) < 4 * newcomer.len() {
        return None;
    }
    let weight_bytes = |side: &[&Record]| side.iter().map(|one| one.timings.bytes_per_token).max();
    let is_same_file = weight_bytes(past) == weight_bytes(newcomer);
    let mut faults = vec![Cause::PrefixCacheBroken, Cause::EngineFailures];
    if is_same_file {
        faults.extend([Cause::LongerPrompts, Cause::LongerOutputs]);
    }
    let records = [past, newcomer].concat();
    let timeline = Timeline::new(&records, changes, &first.model);
    let mut found = timeline.diagnose(None);
    let is_fault = faults.iter().any(|fault| fault.name() == found.cause);
    let near_start = past[past.len() - MIN_REQUESTS / 2].timings.received_at;
    for cause in &mut found.causes {
        cause.scope.model = Some(first.model.clone());
    }
    (is_fault && found.split >= Some(near_start)).then_some(found)
}
