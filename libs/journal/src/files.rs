//! JSON lines in the state folder, rotated by size. Servers may share the folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::de::DeserializeOwned;

use crate::Record;

pub const REQUESTS: Log = Log {
    name: "requests",
    file_bytes: 16 << 20,
    files: 8,
};
pub const CHANGES: Log = Log {
    name: "changes",
    file_bytes: 1 << 20,
    files: 2,
};

#[derive(Clone, Copy)]
pub struct Log {
    name: &'static str,
    file_bytes: u64,
    files: usize,
}

impl Log {
    /// The file in use has age 0.
    fn path(self, folder: &Path, age: usize) -> PathBuf {
        folder.join(if age == 0 {
            format!("{}.jsonl", self.name)
        } else {
            format!("{}.{age}.jsonl", self.name)
        })
    }

    /// Its files, whether or not they exist, from the newest back.
    pub fn paths(self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        (0..self.files).map(move |age| self.path(folder, age))
    }

    /// `lines` ends with a line break. The file is opened each time, so it may be moved or deleted at any time.
    pub fn append(self, folder: &Path, lines: &[u8]) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let guard = File::open(folder)?;
        let path = self.path(folder, 0);
        // Where the file system has no locks, write without one.
        let _ = guard.lock();
        if path
            .metadata()
            .is_ok_and(|file| file.len() >= self.file_bytes)
        {
            for age in (1..self.files).rev() {
                let _ = fs::rename(self.path(folder, age - 1), self.path(folder, age));
            }
        }
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)?;
        let mut last = [b'\n'];
        // A full disk or a crash may have left half a line, which must not spoil the next.
        file.metadata()?
            .len()
            .checked_sub(1)
            .map(|end| file.read_exact_at(&mut last, end))
            .transpose()?;
        file.write_all(&[if last == [b'\n'] { &[][..] } else { b"\n" }, lines].concat())
    }

    /// Shows `look` each line that is text, from the newest back, until it returns false.
    fn scan(self, folder: &Path, mut look: impl FnMut(&str) -> bool) -> io::Result<()> {
        for path in self.paths(folder) {
            let bytes = match fs::read(&path) {
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                    ) =>
                {
                    continue;
                }
                other => other.map_err(|error| {
                    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
                })?,
            };
            if !String::from_utf8_lossy(&bytes)
                .lines()
                .rev()
                .all(|line| look(line.trim_start_matches('\u{feff}')))
            {
                break;
            }
        }
        Ok(())
    }

    /// The last `most` entries whose line holds `sieve` and that pass `wanted`, oldest first. Damaged lines are skipped.
    pub fn read<T: DeserializeOwned>(
        self,
        folder: &Path,
        most: usize,
        sieve: &str,
        wanted: impl Fn(&T) -> bool,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.scan(folder, |line| {
            found.extend(
                line.contains(sieve)
                    .then(|| serde_json::from_str(line).ok())
                    .flatten()
                    .filter(&wanted),
            );
            found.len() < most
        })?;
        found.reverse();
        Ok(found)
    }
}

/// Lines are in the order of their endings, so a long run of early arrivals is needed to know that no later one follows.
const EARLY_RUN: usize = 5000;

/// The requests since a time, oldest first. If they are more than `most`, an even sample of them.
pub fn read_requests(
    folder: &Path,
    since: Timestamp,
    model: Option<&str>,
    most: usize,
) -> io::Result<Vec<Record>> {
    let mut found = Vec::new();
    let mut number = 0u64;
    let mut halvings = 0;
    let mut early = 0;
    REQUESTS.scan(folder, |line| {
        number += 1;
        // Steps of the golden ratio are even, and fall in with no rhythm of the traffic.
        let lot = number.wrapping_mul(0x9e37_79b9_7f4a_7c15).leading_zeros();
        if let Some(record) = (lot >= halvings)
            .then(|| serde_json::from_str::<Record>(line).ok())
            .flatten()
        {
            early = if record.timings.received_at < since {
                early + (1 << halvings)
            } else {
                0
            };
            found.extend(
                (early == 0 && model.is_none_or(|model| record.model == model))
                    .then_some((lot, record)),
            );
        }
        if found.len() > most {
            halvings += 1;
            found.retain(|(lot, _)| *lot >= halvings);
        }
        early < EARLY_RUN
    })?;
    Ok(found
        .into_iter()
        .rev()
        .map(|(_, record)| Record {
            skipped: (1 << halvings) - 1,
            ..record
        })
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

    #[test]
    fn old_files_go_and_half_a_line_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log {
            name: "n",
            file_bytes: 8,
            files: 3,
        };
        let read = |most| {
            log.read(folder.path(), most, "", |_: &[u32; 1]| true)
                .unwrap()
                .into_flattened()
        };
        (1..=7).for_each(|number| {
            log.append(folder.path(), format!("[{number}]\n").as_bytes())
                .unwrap()
        });
        assert_eq!((read(9), read(2)), (vec![3, 4, 5, 6, 7], vec![6, 7]));
        log.append(folder.path(), b"[8").unwrap();
        log.append(folder.path(), b"[9]\n").unwrap();
        assert_eq!(read(2), [7, 9]);
    }
}
