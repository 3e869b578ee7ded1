//! Answers questions from the logs in a state folder.

use std::io;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};

use crate::diagnose::{Comparison, Diagnosis, Onset, Scope, compare_canary, diagnose_until};
use crate::log::CHANGES;
use crate::record::Change;
use crate::request_sample::{MAX_SAMPLE, Period, read_requests};

const HOUR: SignedDuration = SignedDuration::from_hours(1);
/// A little over a day, so that a drift of a whole day still has a baseline.
const DAY: SignedDuration = SignedDuration::from_hours(26);

pub struct DiagnosisQuery {
    /// Only these requests count.
    pub filter: Scope,
    /// Without it, the last hour is searched, and the last day for what began before that.
    pub since: Option<Timestamp>,
    /// Where the baseline ends. Without it, that is found from the changes and the requests.
    pub split: Option<Timestamp>,
    /// Later requests do not count.
    pub now: Timestamp,
}

pub fn earlier(time: Timestamp, by: SignedDuration) -> Timestamp {
    let earlier = time.checked_sub(by).unwrap_or(Timestamp::UNIX_EPOCH);
    earlier.max(Timestamp::UNIX_EPOCH)
}

pub fn read_changes(folder: &Path, since: Timestamp) -> io::Result<Vec<Change>> {
    CHANGES.read(folder, MAX_SAMPLE, "", |change: &Change| change.at >= since)
}

impl DiagnosisQuery {
    pub fn answer(&self, folder: &Path) -> io::Result<Diagnosis> {
        let mut found = self.search(folder)?;
        found.confine_to(&self.filter);
        Ok(found)
    }

    fn search(&self, folder: &Path) -> io::Result<Diagnosis> {
        let since = self.since.unwrap_or(earlier(self.now, HOUR));
        let (recent, has_older) = self.answer_since(folder, since)?;
        if self.since.is_some() || self.split.is_some() || !has_older {
            return Ok(recent);
        }
        let (longer, _) = self.answer_since(folder, earlier(self.now, DAY))?;
        let has_ended = recent.recovery.as_ref().map(|was| &was.cause) == Some(&longer.cause);
        let says_more = match recent.has_own_cause() {
            true => longer.onset == Some(Onset::Gradual) && longer.cause == recent.cause,
            false => !has_ended,
        };
        // Load differs from hour to hour by itself, so over a day it does not count.
        let is_better = says_more && longer.has_own_cause();
        Ok(if is_better { longer } else { recent })
    }

    /// Also says whether the log goes further back.
    fn answer_since(&self, folder: &Path, since: Timestamp) -> io::Result<(Diagnosis, bool)> {
        let period = Period {
            since,
            until: Some(self.now),
        };
        let mut sample = read_requests(folder, period, &self.filter, MAX_SAMPLE)?;
        let model = self.filter.model.as_deref();
        // A model that is new in this period is judged by the others' earlier requests.
        if let Some(first) = sample
            .records
            .iter()
            .map(|one| one.timings.received_at)
            .min()
            && model.is_some()
        {
            let others = Scope {
                model: None,
                ..self.filter.clone()
            };
            let period = Period {
                since,
                until: Some(first),
            };
            let past = read_requests(folder, period, &others, MAX_SAMPLE)?.records;
            let past = past.into_iter().filter(|one| Some(&one.model[..]) != model);
            sample.records.extend(past);
        }
        let changes = read_changes(folder, since)?;
        let found = diagnose_until(sample.records, &changes, self.split, model, self.now);
        Ok((found, sample.has_older))
    }
}

pub fn compare_in_folder(
    folder: &Path,
    since: Timestamp,
    [stable, canary]: [&str; 2],
) -> io::Result<Comparison> {
    let period = Period { since, until: None };
    let sample = read_requests(folder, period, &Scope::default(), MAX_SAMPLE)?;
    Ok(compare_canary(sample.records, stable, canary))
}
