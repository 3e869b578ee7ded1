//! Decides whether latency or errors have become worse.

use super::series::{Shift, is_sustained, stands_out};
use super::signals::Signal::*;
use super::signals::{Window, is_busy, is_served, waited_ms};
use super::statistics::{Distribution, SIGNIFICANT_RANKS};
use crate::record::{Outcome, Record};

pub const ERRORS: &str = "errors";
/// With no cause to show for it, a median must grow by this factor, because latency drifts by less
/// on any machine.
const UNEXPLAINED_RATIO: f64 = 1.4;
/// Side by side, drift hits both alike.
const SIDE_BY_SIDE_RATIO: f64 = 1.1;
/// In standard errors of the traffic's own noise.
const LEAST_SIGNIFICANCE: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Latency {
    Ttft,
    Itl,
    E2e,
}

/// How the two windows lie in time.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    InTurn,
    /// At the two ends of a slow rise.
    FarApart,
    SideBySide,
}

/// A latency that has risen, or [`ERRORS`].
#[derive(Clone, Copy)]
pub struct Symptom {
    pub name: &'static str,
    /// How many times as high it is as in the baseline.
    pub factor: f64,
}

impl Timing {
    /// Whether a value's rise is beyond what bursts of traffic bring. Side by side, they hit both.
    fn is_news(
        self,
        before: Window,
        after: Window,
        value: &dyn Fn(&Record) -> Option<f64>,
    ) -> bool {
        let [early, late] = [before, after].map(|side| side.series(value));
        let is_significant = Shift::between(&early, &late)
            .is_none_or(|shift| shift.reaches(0.0, LEAST_SIGNIFICANCE));
        self == Self::SideBySide
            || is_significant && stands_out(&early, &late) && is_sustained(&early, &late)
    }
}

impl Latency {
    pub const ALL: [Self; 3] = [Self::Ttft, Self::Itl, Self::E2e];

    pub fn name(self) -> &'static str {
        ["ttft", "itl", "e2e"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|one| one.name() == name)
    }

    /// A rise of fewer milliseconds is felt by nobody.
    pub fn least_ms(self) -> f64 {
        [2.0, 0.2, 5.0][self as usize]
    }

    pub fn of(self, record: &Record) -> Option<f64> {
        match self {
            _ if !is_served(record) => None,
            Self::Ttft => Some(waited_ms(record)),
            Self::Itl => record.itl_ms(),
            Self::E2e => (record.outcome == Outcome::Completed).then(|| record.end_ms()),
        }
    }

    pub fn logarithm(self, record: &Record) -> Option<f64> {
        self.of(record).map(|ms| ms.max(1e-3).ln())
    }

    pub fn distribution(self, window: Window) -> Distribution {
        Distribution::of(window.records().filter_map(|record| self.of(record)))
    }

    /// Whether it has grown by a tenth or more, and by so many standard errors.
    pub fn has_grown(self, before: Window, after: Window, significance: f64) -> bool {
        let [early, late] = [before, after].map(|side| side.series(|one| self.logarithm(one)));
        Shift::between(&early, &late).is_some_and(|shift| shift.reaches(0.1, significance))
    }

    /// It shows more work even when the server is less busy than it was, or is saturated anyway.
    pub fn without_queueing(self, window: Window) -> Distribution {
        let unqueued = |record: &Record| match self {
            Self::Itl => self.of(record),
            Self::Ttft | Self::E2e => Some(self.of(record)? - record.timings.queued_ms),
        };
        Distribution::of(window.records().filter_map(unqueued))
    }

    /// Whether it agrees with a cause that has been found.
    pub fn has_moved(self, before: Window, after: Window) -> bool {
        let [early, late] = [before, after].map(|side| self.without_queueing(side));
        [25, 50, 95].into_iter().any(|percent| {
            let old = early.percentile(percent);
            late.percentile(percent) - old >= (0.03 * old).max(self.least_ms())
        })
    }

    pub fn symptom(self, before: Window, after: Window) -> Symptom {
        let [early, late] = [before, after].map(|side| self.distribution(side));
        Symptom {
            name: self.name(),
            factor: late.ratio_to(&early, 50).max(late.ratio_to(&early, 95)),
        }
    }

    fn has_risen(self, before: Window, after: Window, timing: Timing) -> bool {
        let [early, late] = [before, after].map(|side| self.distribution(side));
        let least_ratio = match timing {
            Timing::InTurn | Timing::FarApart => UNEXPLAINED_RATIO,
            Timing::SideBySide => SIDE_BY_SIDE_RATIO,
        };
        let is_news = |value: &dyn Fn(&Record) -> Option<f64>| timing.is_news(before, after, value);
        let has_higher_median = late.mann_whitney_z(&early) >= SIGNIFICANT_RANKS
            && late.ratio_to(&early, 50) >= least_ratio
            && late.percentile(50) - early.percentile(50) >= self.least_ms()
            && is_news(&|record| self.logarithm(record));
        let tail = early.tail_start(self.least_ms());
        has_higher_median
            || late.has_heavier_tail(&early, tail)
                && is_news(&|record| self.of(record).map(|ms| f64::from(ms > tail)))
    }
}

/// Errors come first, then TTFT and ITL by how much they rose, and end-to-end latency last.
pub fn symptoms(before: Window, after: Window, timing: Timing) -> Vec<Symptom> {
    let mut found: Vec<_> = Latency::ALL
        .into_iter()
        .filter(|latency| latency.has_risen(before, after, timing))
        .map(|latency| latency.symptom(before, after))
        .collect();
    let is_last = |one: &Symptom| one.name == Latency::E2e.name();
    found.sort_by(|a, b| (is_last(a).cmp(&is_last(b))).then(b.factor.total_cmp(&a.factor)));

    let worse = |signal| after.is_worse_than(before, signal);
    let is_busier = worse(RefusedAsBusy)
        && timing.is_news(before, after, &|record| Some(f64::from(is_busy(record))));
    let has_errors = worse(Failures) || is_busier || worse(RefusedAsInvalid);
    if has_errors || found.is_empty() && (worse(Abandoned) || worse(Restarts)) {
        let errors = Symptom {
            name: ERRORS,
            factor: f64::INFINITY,
        };
        found.insert(0, errors);
    }
    found
}
