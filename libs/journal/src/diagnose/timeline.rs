//! Finds the windows to compare: where an incident began, and where it may have ended.

use std::ops::Range;

use jiff::Timestamp;
use serde_json::Value;

use super::compare::{MIN_REQUESTS, compare};
use super::report::{Diagnosis, NONE, Recovered, Recovery, Role};
use super::signals::{Window, waited_ms};
use super::statistics;
use super::symptom::Timing;
use crate::record::{Change, Outcome, Record};

/// How many earlier changes an incident may have outlasted.
const MAX_CHANGES_BACK: usize = 8;

/// One model's requests in order of arrival, and the changes that concern that model. Points in
/// time are given as indexes of requests.
pub struct Timeline<'a> {
    pub records: &'a [&'a Record],
    pub changes: Vec<&'a Change>,
}

impl<'a> Timeline<'a> {
    /// Of `changes`, it keeps the model's own and the whole server's.
    pub fn new(records: &'a [&'a Record], changes: &'a [Change], model: &str) -> Self {
        let is_own = |change: &&Change| change.model.is_empty() || change.model == model;
        Self {
            records,
            changes: changes.iter().filter(is_own).collect(),
        }
    }

    pub fn index(&self, at: Timestamp) -> usize {
        self.records
            .partition_point(|record| record.timings.received_at < at)
    }

    /// The points at which operators changed something. Changes with few requests between them
    /// count as one, at the last of them.
    pub fn splits(&self) -> Vec<usize> {
        let by_operators = self
            .changes
            .iter()
            .filter(|change| change.kind != "worker_restart");
        let mut splits: Vec<usize> = Vec::new();
        for index in by_operators
            .map(|change| self.index(change.at))
            .filter(|index| *index > 0)
        {
            splits.pop_if(|last| index < *last + MIN_REQUESTS);
            splits.push(index);
        }
        splits
    }

    /// The baseline reaches back to the change before, if that leaves it enough requests.
    pub fn baseline_start(&self, split: usize) -> usize {
        self.splits()
            .into_iter()
            .rfind(|start| start + MIN_REQUESTS <= split)
            .unwrap_or(0)
    }

    /// Compares the requests in `window` with the baseline. The result is dated from `began`, and
    /// lists the changes from shortly before that point on.
    pub fn compare(&self, baseline: Range<usize>, began: usize, window: Range<usize>) -> Diagnosis {
        let first = began.saturating_sub(MIN_REQUESTS - 1).max(1);
        let near = first..window.end.max(window.start + 1);
        let changes = self
            .changes
            .iter()
            .filter(|change| near.contains(&self.index(change.at)));
        let changes = changes.take(50).map(|change| (*change).clone()).collect();
        // Only a slow rise has a baseline that reaches into it.
        let timing = match baseline.end > began {
            true => Timing::FarApart,
            false => Timing::InTurn,
        };
        let [before, after] = [baseline, window].map(|range| Window(&self.records[range]));
        let found = compare(before, after, timing, changes);
        match found.is_incident() {
            true => Diagnosis {
                split: Some(self.records[began].timings.received_at),
                ..found
            },
            false => found,
        }
    }

    fn baseline_before(&self, split: usize) -> Range<usize> {
        self.baseline_start(split)..split
    }

    /// If there was an incident in `period`, says whether the requests since `split` have
    /// recovered.
    pub fn since_incident(
        &self,
        baseline: Range<usize>,
        period: Range<usize>,
        split: usize,
    ) -> Option<Diagnosis> {
        let began = period.start;
        let incident = self.compare(baseline.clone(), began, period);
        if incident.symptom == NONE {
            return None;
        }
        let now = self.compare(baseline, began, split..self.records.len());
        let was_bad = incident
            .evidence
            .into_iter()
            .zip(&now.evidence)
            .filter(|(then, _)| then.role != Role::RuledOut);
        let signals = was_bad.map(|(then, now)| {
            let distance = |other: &Value| {
                now.after
                    .as_f64()
                    .zip(other.as_f64())
                    .map(|(a, b)| (a - b).abs())
            };
            Recovered {
                recovered: now.role == Role::RuledOut
                    && distance(&then.before) <= distance(&then.after),
                signal: then.signal,
                baseline: then.before,
                incident: then.after,
                now: now.after.clone(),
            }
        });
        let next = match now.cause.as_str() {
            NONE => format!(
                "It has recovered from {}: latency is back at its baseline.",
                incident.cause
            ),
            _ => format!(
                "The last change has not brought latency back to its baseline. {}",
                now.next
            ),
        };
        let recovery = Recovery {
            cause: incident.cause,
            began_at: incident.split.unwrap_or_default(),
            signals: signals.collect(),
        };
        Some(Diagnosis {
            recovery: Some(recovery),
            next,
            ..now
        })
    }

    /// Compares the requests since `split` with those before it.
    fn diagnose_at(&self, split: usize) -> Diagnosis {
        let latest = self.compare(
            self.baseline_before(split),
            split,
            split..self.records.len(),
        );
        if latest.cause != NONE {
            return latest;
        }
        // The baseline may itself have been an incident, which began with a change or without one.
        let borders: Vec<_> = [0]
            .into_iter()
            .chain(self.splits())
            .filter(|border| *border < split)
            .chain([split])
            .collect();
        let earlier = borders
            .array_windows()
            .rev()
            .take(MAX_CHANGES_BACK)
            .find_map(|&[start, end]| {
                let beginnings = [
                    Some(start),
                    self.change_point(start, end, 1.0).map(|(_, point)| point),
                ];
                beginnings.into_iter().flatten().find_map(|began| {
                    self.since_incident(self.baseline_before(began), began..end, split)
                })
            });
        earlier.unwrap_or(latest)
    }

    /// Like [`Self::diagnose_at`], but notices if the incident has since ended through a fix that
    /// the server did not record, such as one in a client.
    fn diagnose_incident_from(&self, split: usize) -> Diagnosis {
        let fall = self
            .change_point(split, self.records.len(), -1.0)
            .filter(|(significance, _)| *significance >= statistics::SIGNIFICANT_RANKS);
        let ended = fall
            .and_then(|(_, end)| self.since_incident(self.baseline_before(split), split..end, end));
        ended
            .filter(|now| now.cause == NONE)
            .unwrap_or_else(|| self.diagnose_at(split))
    }

    /// Finds the clearest rise in latency or errors between `start` and `end`, or with a `sign` of
    /// -1 the clearest fall. Returns its significance and its index.
    fn change_point(&self, start: usize, end: usize, sign: f64) -> Option<(f64, usize)> {
        let series: [fn(&Record) -> f64; 4] = [
            waited_ms,
            |record| record.itl_ms().unwrap_or(0.0),
            Record::end_ms,
            |record| f64::from(record.outcome != Outcome::Completed),
        ];
        let points = series.map(|value| {
            let values: Vec<_> = self.records[start..end]
                .iter()
                .map(|record| sign * value(record))
                .collect();
            statistics::change_point(&values, MIN_REQUESTS)
        });
        points
            .into_iter()
            .flatten()
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(significance, point)| (significance, start + point))
    }

    pub fn diagnose(&self, split: Option<Timestamp>) -> Diagnosis {
        match split {
            Some(split) => Diagnosis {
                split: Some(split),
                ..self.diagnose_at(self.index(split))
            },
            None => self
                .follow_leads()
                .unwrap_or_else(|| self.diagnose_without_leads()),
        }
    }

    /// Few requests give no leads. This tries the last change by an operator, and then the clearest
    /// rise since.
    fn diagnose_without_leads(&self) -> Diagnosis {
        let last = self
            .splits()
            .last()
            .copied()
            .filter(|last| *last >= MIN_REQUESTS);
        let at_point = self
            .change_point(last.unwrap_or(0), self.records.len(), 1.0)
            .map(|(_, point)| self.diagnose_incident_from(point));
        let says_more = |later: &Diagnosis, earlier: &Diagnosis| {
            later.symptom != NONE || later.recovery.is_some() && earlier.recovery.is_none()
        };
        match (last.map(|last| self.diagnose_incident_from(last)), at_point) {
            (Some(at_change), Some(later))
                if at_change.cause == NONE && says_more(&later, &at_change) =>
            {
                later
            }
            (at_change, at_point) => at_change
                .or(at_point)
                .unwrap_or_else(|| self.diagnose_at(self.records.len() / 2)),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Change, Outcome, PrefixCache, Record, Timings, diagnose};

    /// Takes words like `slow:60` for requests, and `change`.
    fn verdict(story: &str) -> String {
        let mut records = Vec::new();
        let mut changes = Vec::new();
        for word in story.split(' ') {
            let time =
                |records: &Vec<Record>| jiff::Timestamp::from_second(records.len() as i64).unwrap();
            let Some((kind, count)) = word.split_once(':') else {
                changes.push(Change {
                    at: time(&records),
                    kind: "template".into(),
                    ..Change::default()
                });
                continue;
            };
            for _ in 0..count.parse().unwrap() {
                let is_hit = kind == "ok";
                let restored = if is_hit { 470 } else { 9 };
                let ms = if is_hit { 20.0 } else { 400.0 };
                let repeated_tokens = if is_hit { 0 } else { 460 };
                let outcome = match kind {
                    "left" => Outcome::Cancelled,
                    "long" => Outcome::Refused,
                    "failed" => Outcome::Failed,
                    _ => Outcome::Completed,
                };
                let code = (kind == "long").then(|| "context_length_exceeded".into());
                let generated_tokens = usize::from(outcome == Outcome::Completed);
                let ms = ms + (records.len() * 7 % 5) as f64;
                let cache = PrefixCache {
                    ended: "diverged".into(),
                    at_token: restored,
                    repeated_tokens,
                    part: String::new(),
                };
                let timings = Timings {
                    received_at: time(&records),
                    restored_tokens: restored,
                    prefix_cache: Some(cache),
                    prefill_ms: ms,
                    ttft_ms: ms * generated_tokens as f64,
                    total_ms: ms,
                    ..Timings::default()
                };
                records.push(Record {
                    model: "m".into(),
                    outcome,
                    code,
                    timings,
                    prompt_tokens: 500,
                    generated_tokens,
                    choices: 1,
                    ..Record::default()
                });
            }
        }
        let found = diagnose(records, &changes, None);
        assert!(!found.next.contains("token 470"), "{}", found.next);
        format!(
            "{} {}{}",
            found.symptom,
            found.cause,
            found
                .recovery
                .map_or(String::new(), |was| format!(", was {}", was.cause))
        )
    }

    #[test]
    fn an_incident_is_followed_through_restarts_timeouts_and_fixes() {
        for (story, expected) in [
            (
                "ok:60 change slow:60 change slow:60 change slow:60",
                "ttft prefix_cache_broken, was prefix_cache_broken",
            ),
            (
                "ok:60 change slow:60 change slow:60 change ok:60",
                "none none, was prefix_cache_broken",
            ),
            (
                "ok:200 slow:60 ok:200",
                "none none, was prefix_cache_broken",
            ),
            (
                "ok:60 change slow:15 change ok:60",
                "none none, was prefix_cache_broken",
            ),
            ("ok:60 change left:60", "ttft prefix_cache_broken"),
            ("ok:60 change long:60", "errors longer_prompts"),
            ("ok:60 change ok:300", "none none"),
            ("ok:20 slow:1", "none too_few_requests"),
            ("failed:60", "errors engine_failures"),
        ] {
            assert_eq!(verdict(story), expected, "{story}");
        }
    }
}
