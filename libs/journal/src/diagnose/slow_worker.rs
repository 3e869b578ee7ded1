//! Finds a worker that is slower than the others of its role, or else than it used to be.
//!
//! Routing sends less to such a worker, so the model's latency may hardly show it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::is_in_use;
use super::pace::{Pace, Standard, Work, paces};
use super::series::{Series, Shift, is_sustained, mean};
use super::signals::Window;
use crate::record::Record;

/// Two equal workers drift apart by less.
const LEAST_FACTOR: f64 = 1.5;
/// In standard errors.
const LEAST_SIGNIFICANCE: f64 = 4.0;
/// If the other workers have slowed by this much too, it is the machine.
const SHARED_FACTOR: f64 = 1.25;
/// After a fix, it has recovered within so many of its requests.
const LATEST: usize = 40;

pub struct Slowness<'a> {
    pub worker: &'a str,
    pub work: Work,
    pub factor: f64,
    pub began: Timestamp,
    /// Otherwise it is compared with its own past.
    pub has_peers: bool,
    /// Its slow requests, and those that they were compared with.
    pub own: Vec<&'a Record>,
    pub usual: Vec<&'a Record>,
}

type Paces<'a> = BTreeMap<(&'a str, Work), Vec<Pace<'a>>>;

/// The slowest comes first. `split` is where to look, in place of where a worker's pace changed.
pub fn find<'a>(window: Window<'a>, split: Option<Timestamp>) -> Vec<Slowness<'a>> {
    let Some(last) = window.0.last() else {
        return Vec::new();
    };
    let all = paces(window);
    let mut found = Vec::from_iter(all.keys().filter_map(|key| judge(&all, *key, split)));
    found.retain(|one| is_in_use(&one.own, last.timings.received_at));
    found.sort_by(|a, b| b.factor.total_cmp(&a.factor));
    found
}

/// A name is a role and a number, as in `decode-1`.
fn role(worker: &str) -> &str {
    worker.rsplit_once('-').map_or(worker, |(role, _)| role)
}

fn judge<'a>(
    all: &Paces<'a>,
    (worker, work): (&'a str, Work),
    split: Option<Timestamp>,
) -> Option<Slowness<'a>> {
    let own = &all[&(worker, work)];
    let others = Vec::from_iter(all.iter().filter(|((name, _), _)| *name != worker));
    if others.is_empty() {
        return None;
    }
    let peers = others
        .iter()
        .filter(|((name, kind), _)| role(name) == role(worker) && *kind == work);
    let mut peers = Vec::from_iter(peers.flat_map(|(_, paces)| paces.iter().copied()));
    peers.sort_by_key(arrival);
    let has_peers = !peers.is_empty();
    let slow_since = |began: Timestamp| {
        let (earlier, later) = split_at(own, began);
        let usual = match has_peers {
            true => split_at(&peers, began).1,
            false => earlier,
        };
        let is_spared = |((_, kind), paces): &(&(&str, Work), &Vec<Pace>)| {
            let (earlier, later) = split_at(paces, began);
            let [usual, now] = ratios(earlier, later, *kind);
            Shift::between(&usual, &now).is_some() && mean(&now) < SHARED_FACTOR * mean(&usual)
        };
        let factor = factor(usual, later, work)?;
        (has_peers || others.iter().any(is_spared)).then(|| Slowness {
            worker,
            work,
            factor,
            began,
            has_peers,
            own: later.iter().map(|pace| pace.record).collect(),
            usual: usual.iter().map(|pace| pace.record).collect(),
        })
    };
    if let Some(split) = split {
        return slow_since(split);
    }
    // A slow worker's batches grow, so all its large ones may be slow and pass for the standard.
    let standards = match has_peers {
        true => vec![&peers[..]],
        false => vec![&own[..own.len() / 4], own],
    };
    let onsets = standards
        .into_iter()
        .filter_map(|usual| onset(own, &Standard::of(usual, work)));
    onsets.chain(own.first().map(arrival)).find_map(slow_since)
}

fn arrival(pace: &Pace) -> Timestamp {
    pace.record.timings.received_at
}

fn split_at<'a, 'b>(paces: &'b [Pace<'a>], at: Timestamp) -> (&'b [Pace<'a>], &'b [Pace<'a>]) {
    paces.split_at(paces.partition_point(|pace| arrival(pace) < at))
}

fn onset(own: &[Pace], standard: &Standard) -> Option<Timestamp> {
    let rated = |pace| Some((arrival(pace), standard.ratio(pace)?.ln()));
    let (times, values): (Vec<_>, Vec<_>) = own.iter().filter_map(rated).unzip();
    let rise = Series::of(&values).rise(SHARED_FACTOR.ln())?;
    times.get(rise.began).copied()
}

fn ratios(usual: &[Pace], own: &[Pace], work: Work) -> [Vec<f64>; 2] {
    let standard = Standard::of(usual, work);
    [standard.ratios(usual), standard.ratios(own)]
}

/// Of the means, since a worker that stops now and then may have its usual median.
fn factor(usual: &[Pace], own: &[Pace], work: Work) -> Option<f64> {
    let [usual, own] = ratios(usual, own, work);
    let shift = Shift::between(&usual, &own)?;
    let latest = &own[own.len().saturating_sub(LATEST)..];
    let is_slow = shift.reaches((LEAST_FACTOR - 1.0) * mean(&usual), LEAST_SIGNIFICANCE)
        && is_sustained(&usual, &own)
        && mean(latest) >= mean(&usual) + shift.size / 4.0;
    is_slow.then(|| mean(&own) / mean(&usual))
}
