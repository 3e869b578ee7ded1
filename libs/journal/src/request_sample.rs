//! Reads a period of the request log in bounded memory, by sampling it if it is long.

use std::io;
use std::path::Path;

use jiff::Timestamp;
use memchr::memmem::Finder;

use crate::diagnose::Scope;
use crate::log::{REQUESTS, parse_line};
use crate::record::Record;

/// This bounds the memory and the time that one read of a long log takes.
pub const MAX_SAMPLE: usize = 20_000;
/// Lines are logged when requests end, and so are not sorted by arrival. Reading backwards stops
/// only after this many lines in a row have arrived before the period.
const TOO_OLD_RUN: u64 = 5000;
/// One line in two to the power of this is read for its time, even if it is not wanted.
const CLOCK_HALVINGS: u32 = 7;
/// 2^64 divided by the golden ratio. Its multiples are spread evenly, and follow no rhythm that the
/// traffic could have too.
const GOLDEN_FRACTION: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy)]
pub struct Period {
    pub since: Timestamp,
    pub until: Option<Timestamp>,
}

pub struct Sample {
    /// Oldest first.
    pub records: Vec<Record>,
    /// Whether the log has requests from before the period.
    pub has_older: bool,
}

/// The requests of a scope in a period. If there are more than `limit`, it returns an even sample.
pub fn read_requests(
    folder: &Path,
    period: Period,
    scope: &Scope,
    limit: usize,
) -> io::Result<Sample> {
    let needle = Finder::new(scope.needle());
    let mut found = Vec::new();
    let mut line_number = 0u64;
    let mut halvings = 0;
    let mut last_recent_line = 0;
    let mut has_older = false;
    // While it is set, the lines are well after the period, and only some are read.
    let mut is_skimming = false;
    let mut late_since_line = 0;
    REQUESTS.scan(folder, |line| {
        line_number += 1;
        // A line stays in the sample for this many halvings: half of the lines for at least one, a
        // quarter for at least two, and so on.
        let survives = line_number.wrapping_mul(GOLDEN_FRACTION).leading_zeros();
        let may_be_wanted = survives >= halvings && !is_skimming && needle.find(line).is_some();
        if !may_be_wanted && survives < CLOCK_HALVINGS {
            return true;
        }
        let Some(record) = parse_line::<Record>(line) else {
            return true;
        };
        let at = record.timings.received_at;
        if at < period.since {
            has_older = true;
            is_skimming = false;
            return line_number - last_recent_line < TOO_OLD_RUN;
        }
        last_recent_line = line_number;
        let is_late = period.until.is_some_and(|until| at > until);
        if !is_late {
            late_since_line = line_number;
        }
        is_skimming = line_number - late_since_line > 4 * limit as u64;
        if may_be_wanted && !is_late && scope.contains(&record) {
            found.push((survives, record));
        }
        if found.len() > limit {
            halvings += 1;
            found.retain(|(survives, _)| *survives >= halvings);
        }
        true
    })?;
    let skipped = (1 << halvings) - 1;
    let records = found.into_iter().rev();
    Ok(Sample {
        records: records
            .map(|(_, record)| Record { skipped, ..record })
            .collect(),
        has_older,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_is_sampled_from_end_to_end() {
        let folder = tempfile::tempdir().unwrap();
        let lines: String = (0..1000)
            .map(|number| format!("{{\"prompt_tokens\": {number}}}\n"))
            .collect();
        REQUESTS.append(folder.path(), lines.as_bytes()).unwrap();
        let period = Period {
            since: Timestamp::UNIX_EPOCH,
            until: None,
        };
        let sample = read_requests(folder.path(), period, &Scope::default(), 100);
        let sample = sample.unwrap().records;
        let numbers: Vec<_> = [0]
            .into_iter()
            .chain(sample.iter().map(|record| record.prompt_tokens))
            .chain([1000])
            .collect();
        assert!(
            sample.len() <= 100
                && sample[0].skipped == 15
                && numbers.array_windows().all(|[a, b]| b - a < 40)
        );
    }
}
