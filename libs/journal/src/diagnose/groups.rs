//! Breaks a comparison down by model, route, revision, API key, length of prompt and worker.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::scope::Scope;
use super::signals::{Window, is_error};
use super::symptom::Latency;
use crate::record::Record;

/// The requests that have one `value` of the property `by`. Each pair holds the figure before the
/// split and the figure after it.
#[derive(Serialize, Deserialize)]
pub struct Group {
    pub by: String,
    pub value: String,
    pub requests: [usize; 2],
    pub errors: [usize; 2],
    pub ttft_p95_ms: [f64; 2],
    pub itl_p95_ms: [f64; 2],
}

/// Gives a request's group as a sort key and a name.
type Key = fn(&Record) -> (usize, String);

const KEYS: [(&str, Key); 5] = [
    ("model", |record| (0, record.model.clone())),
    ("route", |record| (0, record.route.clone())),
    ("revision", |record| {
        (0, record.timings.revision.clone().unwrap_or("none".into()))
    }),
    ("key", |record| {
        (0, record.key.clone().unwrap_or("none".into()))
    }),
    ("prompt tokens", |record| {
        let most = (3..20)
            .map(|power| 4usize.pow(power))
            .find(|most| record.prompt_tokens <= *most)
            .unwrap_or(usize::MAX);
        if record.prompt_tokens == 0 {
            (0, "not counted".into())
        } else {
            (most, format!("up to {most}"))
        }
    }),
];

/// The requests of both windows, by some property.
pub(super) fn split<'a, K: Ord>(
    before: Window<'a>,
    after: Window<'a>,
    key: impl Fn(&Record) -> K,
) -> BTreeMap<K, [Vec<&'a Record>; 2]> {
    let mut members = BTreeMap::<_, [Vec<_>; 2]>::new();
    for (side, window) in [before, after].into_iter().enumerate() {
        for record in window.records() {
            members.entry(key(record)).or_default()[side].push(record);
        }
    }
    members
}

pub(super) fn compare(before: Window, after: Window) -> Vec<Group> {
    let mut groups = Vec::new();
    for (by, key) in KEYS {
        let members = split(before, after, key).into_iter();
        groups.extend(members.map(|((_, value), sides)| group(by, value, &sides)));
    }
    let records = before.records().chain(after.records());
    let workers = BTreeSet::from_iter(records.flat_map(|record| record.timings.workers()));
    if workers.len() > 1 {
        // A request that was handed over counts for both of its workers.
        groups.extend(workers.into_iter().map(|worker| {
            let sides = Scope::of_worker(worker).sides(before, after);
            group("worker", worker.into(), &sides)
        }));
    }
    groups
}

fn group(by: &str, value: String, sides: &[Vec<&Record>; 2]) -> Group {
    let sides = sides.each_ref().map(|side| Window(side));
    Group {
        by: by.into(),
        value,
        requests: sides.map(|side| side.0.len()),
        errors: sides.map(|side| side.count(is_error)),
        ttft_p95_ms: sides.map(|side| Latency::Ttft.distribution(side).percentile(95)),
        itl_p95_ms: sides.map(|side| side.itl().percentile(95)),
    }
}
