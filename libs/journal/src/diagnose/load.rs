//! Tells a surge of traffic from its usual bursts and its daily cycle, and finds who sends it.

use jiff::SignedDuration;

use super::scope::Scope;
use super::series::{SIGNIFICANT, Shift, is_clustered, is_sudden, is_sustained, stands_out};
use super::signals::{Window, is_busy, work_ms};
use super::statistics::Distribution;
use super::symptom::Latency;
use crate::record::Record;

/// The least rise in one client's share of the requests that can be a flood.
const LEAST_FLOOD_SHARE: f64 = 0.1;

/// A lower ratio of two arrival rates is the same traffic.
const MORE_TRAFFIC: f64 = 1.15;
/// In traffic that has bursts, a shorter overload may be one of them.
const LONGEST_BURST: SignedDuration = SignedDuration::from_mins(5);
const SPARSE_REQUESTS: usize = 200;

pub fn membership(scope: &Scope, record: &Record) -> Option<f64> {
    Some(f64::from(scope.contains(record)))
}

/// Whether a series has stepped up to where it has not been before.
fn is_surge(before: &[f64], after: &[f64], least: f64) -> Option<f64> {
    let shift = Shift::between(before, after).filter(|one| one.reaches(least, SIGNIFICANT))?;
    let tests = [is_sudden, is_sustained, stands_out];
    let is_surge = tests.iter().all(|test| test(before, after));
    is_surge.then(|| shift.significance())
}

/// It is the higher, the sooner each request follows the last.
fn pace(window: Window) -> Vec<f64> {
    let pairs = window.0.array_windows();
    let gaps = pairs.map(|[a, b]| b.timings.received_at.duration_since(a.timings.received_at));
    gaps.map(|gap| -(gap.as_secs_f64() + 1e-3).ln()).collect()
}

pub fn rate_ratio(before: Window, after: Window) -> f64 {
    after.arrival_rate() / before.arrival_rate().max(1e-9)
}

/// Whether a part's requests come at least twice as fast right after the split as right before it.
/// The start of a client's working day is slower than that.
fn leaps(part: &Scope, before: Window, after: Window) -> bool {
    let near = ((before.0.len() + after.0.len()) / 16).max(SPARSE_REQUESTS);
    let last = Window(&before.0[before.0.len().saturating_sub(near)..]);
    let first = Window(&after.0[..after.0.len().min(near)]);
    let [old, new] =
        [last, first].map(|side| side.arrival_rate_of(side.count(|one| part.contains(one))));
    new >= 2.0 * old
}

/// The key or route whose requests have surged, if that has made anyone wait.
pub fn flood(before: Window, after: Window, is_slower: bool) -> Option<Scope> {
    let ratio = rate_ratio(before, after);
    if ratio < MORE_TRAFFIC || may_be_a_burst(before, after) {
        return None;
    }
    let mut best: Option<(f64, Scope)> = None;
    let parts = Scope::default().parts(after.0).into_iter();
    for part in parts.filter(|part| part.revision.is_none()) {
        let [early, late] = [before, after].map(|side| side.series(|one| membership(&part, one)));
        let Some(significance) = is_surge(&early, &late, LEAST_FLOOD_SHARE) else {
            continue;
        };
        let [old, new] = [early, late].map(|side| side.iter().sum::<f64>() / side.len() as f64);
        let brings_most = new * ratio - old >= 0.6 * (ratio - 1.0);
        let is_flood = brings_most && leaps(&part, before, after);
        if is_flood && best.as_ref().is_none_or(|one| significance > 1.05 * one.0) {
            best = Some((significance, part));
        }
    }
    let (_, scope) = best?;
    let [early, late] = [before, after].map(|side| side.select(|one| !scope.contains(one)));
    let hurts = |latency: Latency| latency.has_grown(Window(&early), Window(&late), 3.0);
    (is_slower || Latency::ALL.into_iter().any(hurts)).then_some(scope)
}

/// Whether all traffic together has surged.
pub fn has_surged(before: Window, after: Window) -> bool {
    rate_ratio(before, after) >= 1.4
        && !may_be_a_burst(before, after)
        && is_surge(&pace(before), &pace(after), 0.3).is_some()
}

fn duration(window: Window) -> SignedDuration {
    let ends = window.0.first().zip(window.0.last());
    ends.map_or(SignedDuration::ZERO, |(first, last)| {
        let arrival = last.timings.received_at;
        arrival.duration_since(first.timings.received_at)
    })
}

fn is_long(window: Window) -> bool {
    duration(window) > 2 * LONGEST_BURST
}

/// Whether arrivals or waits come in spells. Sparse traffic may have bursts that it does not show.
fn has_bursts(window: Window) -> bool {
    let has_slow_spells = || is_clustered(&window.series(|one| Latency::Ttft.logarithm(one)));
    is_clustered(&pace(window))
        || is_long(window) && (window.0.len() < SPARSE_REQUESTS || has_slow_spells())
}

/// Even steady traffic may have its first burst. One that is refused for minutes on end is worth a
/// page all the same.
fn may_be_a_burst(before: Window, after: Window) -> bool {
    let is_severe = 4 * after.count(is_busy) >= after.0.len();
    match has_bursts(before) {
        true if !is_severe => duration(after) < LONGEST_BURST,
        is_bursty => (is_bursty || is_long(before)) && duration(after) < LONGEST_BURST / 2,
    }
}

/// Whether waits were back to normal for a quarter of the time, or are by now. Bursts have most of
/// the requests, so this goes by the clock.
fn has_lulls(before: Window, after: Window) -> bool {
    const SLICES: i32 = 8;
    let usual = [Latency::Ttft, Latency::Itl].map(|one| one.distribution(before).percentile(85));
    let Some(start) = after.0.first().map(|first| first.timings.received_at) else {
        return false;
    };
    let slice = duration(after) / SLICES;
    let is_lull = |index: i32| {
        let own = after.select(|record| {
            let at = record.timings.received_at.duration_since(start);
            (slice * index..=slice * (index + 1)).contains(&at)
        });
        let now = [Latency::Ttft, Latency::Itl].map(|one| one.distribution(Window(&own)));
        let is_usual = |(now, usual): (&Distribution, f64)| now.percentile(50) <= usual;
        Window(&own).count(is_busy) == 0 && now.iter().zip(usual).all(is_usual)
    };
    is_lull(SLICES - 1) || (0..SLICES).filter(|index| is_lull(*index)).count() >= 2
}

/// Whether an overload is just one burst, or a few that came close together.
pub fn is_only_bursts(before: Window, after: Window) -> bool {
    let is_bad_luck = has_bursts(before)
        && rate_ratio(before, after) >= MORE_TRAFFIC
        && !has_surged(before, after)
        && after.count(is_busy) == 0;
    is_bad_luck || may_be_a_burst(before, after) || is_long(before) && has_lulls(before, after)
}

/// Whether traffic has only swelled, as it does each day, and the server keeps up with it.
pub fn is_daily_swell(before: Window, after: Window, may_be_sudden: bool) -> bool {
    let median = |side: Window, value: fn(&Record) -> f64| {
        Distribution::of(side.served().map(value)).percentile(50)
    };
    let ratio = rate_ratio(before, after);
    let slowdown = median(after, work_ms) / median(before, work_ms).max(1e-9);
    let is_slow = may_be_sudden || !is_sudden(&pace(before), &pace(after));
    let keeps_up = median(after, |record| record.timings.queued_ms) < median(after, work_ms);
    // More streams make each slower, but not without bound.
    is_slow && keeps_up && ratio >= MORE_TRAFFIC && slowdown <= 1.2 * ratio * ratio
}
