//! Parts of the traffic, and the search for the smallest one in which something has changed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::series::{LEAST_VALUES, SIGNIFICANT, Shift};
use super::signals::Window;
use crate::record::Record;

/// Only the busiest values of a dimension are searched, which bounds the time.
const MOST_VALUES: usize = 24;

/// The requests that have all of these values. Without any, it is the whole server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    /// It computed their prompts, or their replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
}

/// A model's requests are searched along these. Where two select the same, the first is named.
#[derive(Clone, Copy, PartialEq)]
enum Dimension {
    Key,
    Revision,
    Route,
}

impl Dimension {
    const ALL: [Self; 3] = [Self::Key, Self::Revision, Self::Route];

    fn of(self, record: &Record) -> Option<&str> {
        match self {
            Self::Key => record.key.as_deref(),
            Self::Revision => record.timings.revision.as_deref(),
            Self::Route => Some(&record.route),
        }
    }
}

impl Scope {
    pub fn of_model(model: &str) -> Self {
        Self {
            model: Some(model.into()),
            ..Self::default()
        }
    }

    pub fn of_worker(worker: &str) -> Self {
        Self {
            worker: Some(worker.into()),
            ..Self::default()
        }
    }

    /// Those that it has, each with its name.
    pub fn values(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            ("key", &self.key),
            ("model", &self.model),
            ("revision", &self.revision),
            ("route", &self.route),
            ("worker", &self.worker),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, value.as_deref()?)))
    }

    /// Text that all of its lines in the log hold, which spares parsing the others. Only a value
    /// without escapes is sure to stand there as it is.
    pub fn needle(&self) -> &str {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./ ".contains(&byte);
        let mut values = self.values().map(|(_, value)| value);
        values
            .find(|value| value.bytes().all(is_plain))
            .unwrap_or("")
    }

    pub fn is_whole(&self) -> bool {
        self.values().next().is_none()
    }

    pub fn contains(&self, record: &Record) -> bool {
        let has = |wanted: &Option<String>, own| wanted.is_none() || wanted.as_deref() == own;
        let was_on = |worker: &String| record.timings.workers().any(|own| own == worker);
        has(&self.key, record.key.as_deref())
            && has(&self.model, Some(&record.model))
            && has(&self.revision, record.timings.revision.as_deref())
            && has(&self.route, Some(&record.route))
            && self.worker.as_ref().is_none_or(was_on)
    }

    fn with(&self, dimension: Dimension, value: &str) -> Self {
        let mut narrower = self.clone();
        *match dimension {
            Dimension::Key => &mut narrower.key,
            Dimension::Revision => &mut narrower.revision,
            Dimension::Route => &mut narrower.route,
        } = Some(value.into());
        narrower
    }

    /// The parts of this scope that have one more value, and enough of these requests.
    pub(super) fn parts(&self, records: &[&Record]) -> Vec<Self> {
        let mut parts = Vec::new();
        for dimension in Dimension::ALL {
            let mut counts = BTreeMap::<_, usize>::new();
            for record in records.iter().filter(|record| self.contains(record)) {
                *counts.entry(dimension.of(record)).or_default() += 1;
            }
            if counts.len() < 2 {
                continue;
            }
            let mut busiest = Vec::from_iter(counts);
            busiest.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
            let values = busiest.into_iter().take(MOST_VALUES);
            parts.extend(values.filter_map(|(value, count)| {
                Some(self.with(dimension, value.filter(|_| count >= LEAST_VALUES)?))
            }));
        }
        parts
    }

    /// The same clients, whatever served them.
    pub(super) fn without_revision(&self) -> Self {
        Self {
            revision: None,
            ..self.clone()
        }
    }

    /// Its requests on both sides. A new revision has no past, so it takes that of the others.
    pub(super) fn sides<'a>(&self, before: Window<'a>, after: Window<'a>) -> [Vec<&'a Record>; 2] {
        let mut own = before.select(|record| self.contains(record));
        if own.len() < LEAST_VALUES {
            let clients = self.without_revision();
            own = before.select(|record| clients.contains(record));
        }
        [own, after.select(|record| self.contains(record))]
    }

    /// The smallest scope in which a value has risen by `least`, if it has in any.
    pub(super) fn of_rise(
        before: Window,
        after: Window,
        least: f64,
        shift: impl Fn(Window, Window) -> Option<Shift>,
    ) -> Option<Self> {
        let shift_in = |scope: &Self| {
            let [before, after] = scope.sides(before, after);
            shift(Window(&before), Window(&after))
        };
        let shift_beside = |scope: &Self, part: &Self| {
            let is_rest = |record: &Record| scope.contains(record) && !part.contains(record);
            shift(
                Window(&before.select(is_rest)),
                Window(&after.select(is_rest)),
            )
        };
        let mut scope = Self::default();
        let mut has_risen = shift_in(&scope).is_some_and(|all| all.reaches(least, SIGNIFICANT));
        loop {
            let mut best: Option<(f64, Self)> = None;
            for part in scope.parts(after.0) {
                let bar = if has_risen { 3.5 } else { SIGNIFICANT };
                let Some(own) = shift_in(&part).filter(|own| own.reaches(least, bar)) else {
                    continue;
                };
                let rest = shift_beside(&scope, &part);
                let is_alone = rest.is_some_and(|rest| is_confined(own, rest, least));
                let is_clearer = |(other, _): &(f64, Self)| own.significance() > 1.05 * other;
                if (is_alone || !has_risen) && best.as_ref().is_none_or(is_clearer) {
                    best = Some((own.significance(), part));
                }
            }
            match best {
                Some((_, part)) => scope = part,
                None => return has_risen.then_some(scope),
            }
            has_risen = true;
        }
    }

    /// The part that brings nearly all of the rise in some amount each second, if one does.
    pub(super) fn of_excess(before: Window, after: Window, amount: fn(&Record) -> f64) -> Self {
        let rates = |scope: &Self| {
            [before, after].map(|side| {
                let own = side.records().filter(|record| scope.contains(record));
                own.map(amount).sum::<f64>() / side.0.len().max(1) as f64 * side.arrival_rate()
            })
        };
        let [all_before, all_after] = rates(&Self::default());
        let brings_it = |part: &Self| {
            let [own_before, own_after] = rates(part);
            let gain = own_after / all_after.max(1e-9) - own_before / all_before.max(1e-9);
            let has_others = after.count(|record| !part.contains(record)) >= LEAST_VALUES;
            let is_most = own_after - own_before >= 0.8 * (all_after - all_before);
            has_others && is_most && (gain >= 0.2 || all_before == 0.0) && all_after > all_before
        };
        let mut parts = Self::default().parts(after.0).into_iter();
        parts.find(brings_it).unwrap_or_default()
    }
}

/// Whether a rise in one part is clearly absent from the rest.
fn is_confined(own: Shift, rest: Shift, least: f64) -> bool {
    rest.size < 0.35 * own.size
        && !rest.reaches(least / 2.0, 3.0)
        && own.beyond(rest).significance() >= 2.5
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let values: Vec<_> = self
            .values()
            .map(|(name, value)| format!("{name} {value}"))
            .collect();
        match values.is_empty() {
            true => f.write_str("the whole server"),
            false => f.write_str(&values.join(", ")),
        }
    }
}
