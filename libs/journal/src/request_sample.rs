//! Reads a period of the request log in bounded memory, by sampling it if it is long.

use std::io;
use std::path::Path;

use jiff::Timestamp;

use crate::log::REQUESTS;
use crate::record::Record;

/// Lines are logged when requests end, and so are not sorted by arrival. Reading backwards stops
/// only after this many lines in a row have arrived before the period.
const TOO_OLD_RUN: usize = 5000;
/// 2^64 divided by the golden ratio. Its multiples are spread evenly, and follow no rhythm that the
/// traffic could have too.
const GOLDEN_FRACTION: u64 = 0x9e37_79b9_7f4a_7c15;

/// The requests since a time, oldest first. If there are more than `limit`, it returns an even
/// sample.
pub fn read_requests(
    folder: &Path,
    since: Timestamp,
    model: Option<&str>,
    limit: usize,
) -> io::Result<Vec<Record>> {
    let mut found = Vec::new();
    let mut line_number = 0u64;
    let mut halvings = 0;
    let mut too_old = 0;
    REQUESTS.scan(folder, |line| {
        line_number += 1;
        // A line stays in the sample for this many halvings: half of the lines for at least one, a
        // quarter for at least two, and so on.
        let survives = line_number.wrapping_mul(GOLDEN_FRACTION).leading_zeros();
        if survives >= halvings
            && let Ok(record) = serde_json::from_str::<Record>(line)
        {
            if record.timings.received_at < since {
                too_old += 1 << halvings;
            } else {
                too_old = 0;
                if model.is_none_or(|model| record.model == model) {
                    found.push((survives, record));
                }
            }
        }
        if found.len() > limit {
            halvings += 1;
            found.retain(|(survives, _)| *survives >= halvings);
        }
        too_old < TOO_OLD_RUN
    })?;
    let skipped = (1 << halvings) - 1;
    Ok(found
        .into_iter()
        .rev()
        .map(|(_, record)| Record { skipped, ..record })
        .collect())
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
        let sample = read_requests(folder.path(), Timestamp::UNIX_EPOCH, None, 100).unwrap();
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
