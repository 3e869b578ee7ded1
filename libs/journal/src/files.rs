//! JSON lines in the state folder, rotated by size. Servers may share the folder.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

pub const REQUESTS: Log = Log { name: "requests", file_bytes: 16 << 20, files: 8 };
pub const CHANGES: Log = Log { name: "changes", file_bytes: 1 << 20, files: 2 };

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

    /// `lines` ends with a line break. The file is opened each time, so it may be moved or deleted at any time.
    pub fn append(self, folder: &Path, lines: &[u8]) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let (guard, path) = (File::open(folder)?, self.path(folder, 0));
        // Where the file system has no locks, write without one.
        let _ = guard.lock();
        if path.metadata().is_ok_and(|file| file.len() >= self.file_bytes) {
            for age in (1..self.files).rev() {
                let _ = fs::rename(self.path(folder, age - 1), self.path(folder, age));
            }
        }
        let (mut file, mut last) =
            (File::options().read(true).append(true).create(true).open(path)?, [b'\n']);
        // A full disk or a crash may have left half a line, which must not spoil the next.
        file.metadata()?.len().checked_sub(1).map(|end| file.read_exact_at(&mut last, end)).transpose()?;
        file.write_all(&[if last == [b'\n'] { &[][..] } else { b"\n" }, lines].concat())
    }

    /// The last `most` entries whose line passes `sieve` and that pass `wanted`, oldest first. Damaged lines are skipped.
    pub fn read<T: DeserializeOwned>(
        self,
        folder: &Path,
        most: usize,
        sieve: &str,
        wanted: impl Fn(&T) -> bool,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        for path in (0..self.files).map(|age| self.path(folder, age)) {
            let file = match File::open(&path) {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
                {
                    continue;
                }
                other => other
                    .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?,
            };
            let lines = BufReader::new(file).split(b'\n').collect::<io::Result<Vec<_>>>()?;
            let texts = lines
                .iter()
                .rev()
                .filter_map(|line| str::from_utf8(line).ok())
                .filter(|line| line.contains(sieve));
            let entries =
                texts.filter_map(|line| serde_json::from_str(line.trim_start_matches('\u{feff}')).ok());
            found.extend(entries.filter(&wanted).take(most - found.len()));
            if found.len() == most {
                break;
            }
        }
        found.reverse();
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_files_go_and_half_a_line_spoils_no_other() {
        let (folder, log) = (tempfile::tempdir().unwrap(), Log { name: "n", file_bytes: 8, files: 3 });
        let read = |most| log.read(folder.path(), most, "", |_: &[u32; 1]| true).unwrap().into_flattened();
        (1..=7).for_each(|number| log.append(folder.path(), format!("[{number}]\n").as_bytes()).unwrap());
        assert_eq!((read(9), read(2)), (vec![3, 4, 5, 6, 7], vec![6, 7]));
        log.append(folder.path(), b"[8").unwrap();
        log.append(folder.path(), b"[9]\n").unwrap();
        assert_eq!(read(2), [7, 9]);
    }
}
