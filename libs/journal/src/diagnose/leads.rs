//! Searches a model's requests for the points at which something rose. Each is only a lead, which
//! a comparison of the requests around it has yet to bear out.

use std::ops::Range;

use super::causes::Cause;
use super::indicator::INDICATORS;
use super::load::membership;
use super::scope::Scope;
use super::series::{Rise, Series};
use super::signals::is_error;
use super::symptom::Latency;
use crate::record::Record;

/// A client has stopped when so many of its requests would have come by now.
const MISSED_REQUESTS: usize = 20;
/// A new key of this share can already be costly.
const LEAST_TRAFFIC_SHARE: f64 = 0.03;

/// What has risen.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Cause(Cause),
    /// One client's share of the requests.
    Traffic,
    /// Latency or errors.
    Symptom,
}

pub struct Lead {
    /// Its places are indexes of the model's requests.
    pub rise: Rise,
    pub subject: Subject,
}

impl Lead {
    pub fn cause(&self) -> Option<Cause> {
        match self.subject {
            Subject::Cause(cause) => Some(cause),
            Subject::Traffic | Subject::Symptom => None,
        }
    }
}

struct Search<'a> {
    records: &'a [&'a Record],
    /// Where operators changed something.
    changes: &'a [usize],
    leads: Vec<Lead>,
}

/// The clearest comes first.
pub fn find(records: &[&Record], changes: &[usize]) -> Vec<Lead> {
    let mut search = Search {
        records,
        changes,
        leads: Vec::new(),
    };
    let parts = Scope::default().parts(records);
    for scope in [&Scope::default()].into_iter().chain(&parts) {
        let places = search.places_in(scope);
        let own: Vec<_> = places.iter().map(|place| records[*place]).collect();
        for indicator in &INDICATORS {
            let values = places.iter().copied().zip(indicator.values(&own));
            search.follow(values, indicator.least, Subject::Cause(indicator.cause));
        }
    }
    for part in parts.iter().filter(|part| part.revision.is_none()) {
        search.follow_all(Subject::Traffic, LEAST_TRAFFIC_SHARE, |record| {
            membership(part, record)
        });
    }
    for latency in Latency::ALL {
        search.follow_all(Subject::Symptom, 0.2, |record| latency.logarithm(record));
    }
    search.follow_all(Subject::Symptom, 0.03, |record| {
        Some(f64::from(is_error(record)))
    });
    let mut leads = search.leads;
    leads.sort_by(|a, b| b.rise.significance.total_cmp(&a.rise.significance));
    leads
}

impl Search<'_> {
    /// A new revision takes the past of the others.
    fn places_in(&self, scope: &Scope) -> Vec<usize> {
        let clients = scope.without_revision();
        let first = self.records.iter().position(|one| scope.contains(one));
        let is_own = |(place, record): &(usize, &&Record)| {
            scope.contains(record) || Some(*place) < first && clients.contains(record)
        };
        let own = self.records.iter().enumerate().filter(is_own);
        own.map(|(place, _)| place).collect()
    }

    fn follow_all(&mut self, subject: Subject, least: f64, value: impl Fn(&Record) -> Option<f64>) {
        let values = self.records.iter().map(|record| value(record));
        self.follow(values.enumerate(), least, subject);
    }

    fn follow(
        &mut self,
        values: impl Iterator<Item = (usize, Option<f64>)>,
        least: f64,
        subject: Subject,
    ) {
        let present = values.filter_map(|(place, value)| Some((place, value?)));
        let (places, values): (Vec<_>, Vec<_>) = present.unzip();
        let series = Series::of(&values);
        let Some(rise) = series.rise(least) else {
            return;
        };
        let place = |index: usize| places.get(index).copied().unwrap_or(self.records.len());
        let placed = |range: &Range<usize>| place(range.start)..place(range.end);
        let mut found = Rise {
            baseline: placed(&rise.baseline),
            began: place(rise.began),
            raised: placed(&rise.raised),
            ..rise
        };
        if rise.baseline.start == 0 {
            found.baseline.start = 0;
        }
        let fits = |change: &&usize| {
            let index = places.partition_point(|place| place < change);
            !rise.is_gradual && series.could_begin_at(&rise, index)
        };
        let near = self.changes.iter().filter(fits);
        if let Some(&change) = near.min_by_key(|change| change.abs_diff(found.began)) {
            found.baseline.end = change;
            found.began = change;
            found.raised.start = change;
        }
        let last = places[rise.raised.end - 1];
        let spacing = (last + 1 - place(rise.raised.start)).div_ceil(rise.raised.len());
        if found.raised.end - last > MISSED_REQUESTS * spacing {
            found.raised.end = last + 1;
        }
        self.leads.push(Lead {
            rise: found,
            subject,
        });
    }
}
