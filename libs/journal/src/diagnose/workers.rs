//! Names one worker in a model's diagnosis, if it is slow or overloaded.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::causes::Cause;
use super::groups;
use super::pace::Work;
use super::report::{CauseShare, Diagnosis, Evidence, Onset, Role, SlowWorker};
use super::scope::Scope;
use super::signals::Window;
use super::slow_worker::{self, Slowness};
use super::symptom::Latency;
use super::timeline::Timeline;
use crate::record::Record;

/// These make the same work take longer, and say why.
const OF_MACHINE: [Cause; 4] = [
    Cause::HostPlacement,
    Cause::Paging,
    Cause::OtherModel,
    Cause::CpuStarved,
];
/// An overloaded worker's requests wait so many times as long as those of any other.
const WAIT_FACTOR: f64 = 5.0;

impl Timeline<'_> {
    pub fn name_worker(&self, mut found: Diagnosis, split: Option<Timestamp>) -> Diagnosis {
        // Under another arrangement, a name stood for other cores or devices.
        let rearranged = self.changes.iter().rfind(|one| one.setting == "-workers");
        let start = rearranged.map_or(0, |change| self.index(change.at));
        let slow = slow_worker::find(Window(&self.records[start..]), split);
        match slow.first() {
            None => self.name_overloaded(&mut found),
            Some(slowest) if is_explained_by_a_worker(&found) => {
                found = self.blame(slowest, start);
            }
            Some(slowest) => found.next = format!("{} {}", found.next, slowest.advice()),
        }
        found.slow_workers = slow.iter().map(Slowness::report).collect();
        found
    }

    fn blame(&self, slow: &Slowness, start: usize) -> Diagnosis {
        let began = self.index(slow.began).max(start);
        let mut found = self.compare(start..began, began, began..self.records.len());
        let [before, after] = [&self.records[start..began], &self.records[began..]].map(Window);
        let cause = slow.cause();
        let scope = Scope::of_worker(slow.worker);
        let symptom = match slow.work {
            Work::Step => Latency::Itl.name(),
            Work::Prompt => Latency::Ttft.name(),
        };
        for evidence in &mut found.evidence {
            evidence.role = evidence.role.max(Role::Symptom);
        }
        found.evidence.push(Evidence {
            signal: format!("relative time of like work on {}", slow.worker),
            before: 1.0.into(),
            after: ((slow.factor * 1e2).round() / 1e2).into(),
            role: Role::Cause,
        });
        Diagnosis {
            symptom: symptom.into(),
            moved: vec![symptom.into()],
            severity: slow.factor,
            rise: format!("on {}, {}", slow.worker, slow.finding()),
            split: Some(slow.began),
            onset: Some(Onset::Step),
            cause: cause.name().into(),
            causes: vec![CauseShare {
                cause: cause.name().into(),
                share: 1.0,
                scope: scope.clone(),
            }],
            scope,
            groups: groups::compare(before, after),
            next: slow.advice(),
            ..found
        }
    }

    /// Load that no client accounts for may wait at just one worker.
    fn name_overloaded(&self, found: &mut Diagnosis) {
        let is_load = Cause::OF_LOAD.iter().any(|one| one.name() == found.cause);
        let is_open = is_load && found.scope.is_whole();
        let Some(began) = found.split.filter(|_| is_open) else {
            return;
        };
        let (before, after) = self.records.split_at(self.index(began));
        let [before, after] = [Window(before), Window(after)];
        let waits = mean_waits(after);
        let [(worker, longest), (_, next), ..] = waits[..] else {
            return;
        };
        let added = after.mean(Record::end_ms) - before.mean(Record::end_ms);
        if longest < WAIT_FACTOR * next || longest < (added / 2.0).max(Latency::Ttft.least_ms()) {
            return;
        }
        found.scope = Scope::of_worker(worker);
        if let Some(first) = found.causes.first_mut() {
            first.scope = found.scope.clone();
        }
        found.next = format!(
            "{worker} is overloaded: requests wait {longest:.0} ms for it, and at most {next:.0} ms \
             for another. Give its role more workers with `jitllm-cli place -workers`. {}",
            found.next
        );
    }
}

/// Failures, and what clients send, are causes of their own beside a slow worker.
fn is_explained_by_a_worker(found: &Diagnosis) -> bool {
    !found.has_own_cause() || OF_MACHINE.iter().any(|one| one.name() == found.cause)
}

/// How long requests wait for each worker to take them up. The longest comes first.
fn mean_waits<'a>(window: Window<'a>) -> Vec<(&'a str, f64)> {
    let mut totals = BTreeMap::<_, (f64, f64)>::new();
    for timings in window.served().map(|record| &record.timings) {
        let second = timings
            .prefill_worker
            .as_ref()
            .and(timings.worker.as_deref());
        let waits = [
            (timings.first_worker(), timings.queued_ms),
            (second, timings.handover_ms),
        ];
        for (worker, ms) in waits {
            if let Some(worker) = worker {
                let (sum, count) = totals.entry(worker).or_default();
                *sum += ms;
                *count += 1.0;
            }
        }
    }
    let means = totals.into_iter();
    let mut means = Vec::from_iter(means.map(|(worker, (sum, count))| (worker, sum / count)));
    means.sort_by(|a, b| b.1.total_cmp(&a.1));
    means
}

impl Slowness<'_> {
    fn cause(&self) -> Cause {
        let [usual, own] = [Window(&self.usual), Window(&self.own)];
        let shows = |cause: &Cause| own.is_worse_than(usual, cause.signals()[0]);
        let mut causes = OF_MACHINE.into_iter();
        causes.find(shows).unwrap_or(Cause::SlowWorker)
    }

    fn finding(&self) -> String {
        let work = match self.work {
            Work::Step => "steps",
            Work::Prompt => "prompts",
        };
        let usual = match self.has_peers {
            true => "on the other workers",
            false => "before",
        };
        format!("{work} take {:.1}x as long as {usual}", self.factor)
    }

    fn advice(&self) -> String {
        let [usual, own] = [Window(&self.usual), Window(&self.own)];
        format!(
            "{} is slow, and `jitllm-cli stats` shows its process and devices. {}",
            self.worker,
            self.cause().advice(usual, own, &[])
        )
    }

    fn report(&self) -> SlowWorker {
        let model = self.own.first().map(|record| record.model.clone());
        SlowWorker {
            model: model.unwrap_or_default(),
            worker: self.worker.into(),
            finding: self.finding(),
        }
    }
}
