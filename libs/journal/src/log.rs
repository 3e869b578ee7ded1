//! Appends to and reads logs of JSON lines, which are rotated by size. Several servers may share
//! their folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;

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

const PIECE_BYTES: u64 = 1 << 20;
const LOCK_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct AppendError {
    pub error: io::Error,
    /// The lines in so many of the first bytes are in the log, and must not be appended again.
    pub kept_bytes: usize,
}

impl From<io::Error> for AppendError {
    fn from(error: io::Error) -> Self {
        Self {
            error,
            kept_bytes: 0,
        }
    }
}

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

    /// Appends `lines`, which must end with a line break. The file is opened anew each time, so an
    /// operator may move or delete it at any moment.
    pub fn append(self, folder: &Path, lines: &[u8]) -> Result<(), AppendError> {
        let guard = jitllm_lock::lock_folder(folder, LOCK_PATIENCE);
        let path = self.path(folder, 0);
        let len = path.metadata().map_or(0, |file| file.len());
        let _guard = match guard {
            Ok(guard) if len >= self.file_bytes => {
                self.rotate(folder);
                Some(guard)
            }
            // Only rotation must take turns, so the log goes on for long beside a stopped server.
            Err(error) if error.kind() == io::ErrorKind::TimedOut && len < 2 * self.file_bytes => {
                None
            }
            guard => Some(guard?),
        };
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)?;
        let mut last_byte = [b'\n'];
        if let Some(end) = file.metadata()?.len().checked_sub(1) {
            file.read_exact_at(&mut last_byte, end)?;
        }
        // A full disk or a crash may have left half a line, which must not spoil the next one.
        if last_byte != [b'\n'] {
            file.write_all(b"\n")?;
        }
        write_lines(&mut file, lines)
    }

    fn rotate(self, folder: &Path) {
        for age in (1..self.files).rev() {
            let _ = fs::rename(self.path(folder, age - 1), self.path(folder, age));
        }
    }

    /// Calls `visit` with each line, from the newest back, until it returns false.
    pub(crate) fn scan(
        self,
        folder: &Path,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<()> {
        for path in self.paths(folder) {
            match File::open(&path).and_then(|file| scan_file(&file, &mut visit)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => match error.kind() {
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {}
                    kind => {
                        return Err(io::Error::new(kind, format!("{}: {error}", path.display())));
                    }
                },
            }
        }
        Ok(())
    }

    /// The last `limit` entries that `wanted` accepts, oldest first. Only lines that contain
    /// `substring` are parsed, which saves time, and damaged lines are skipped.
    pub fn read<T: DeserializeOwned>(
        self,
        folder: &Path,
        limit: usize,
        substring: &str,
        wanted: impl Fn(&T) -> bool,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        let needle = memchr::memmem::Finder::new(substring);
        self.scan(folder, |line| {
            if needle.find(line).is_some()
                && let Some(entry) = parse_line(line)
                && wanted(&entry)
            {
                found.push(entry);
            }
            found.len() < limit
        })?;
        found.reverse();
        Ok(found)
    }
}

fn write_lines(file: &mut impl Write, lines: &[u8]) -> Result<(), AppendError> {
    let mut written = 0;
    while written < lines.len() {
        let error = match file.write(&lines[written..]) {
            Ok(0) => io::ErrorKind::WriteZero.into(),
            Ok(len) => {
                written += len;
                continue;
            }
            Err(error) => error,
        };
        // A line that lacks only its line break gets that from the next append.
        let kept_bytes = memchr::memrchr(b'\n', &lines[..=written]).map_or(0, |end| end + 1);
        return Err(AppendError { error, kept_bytes });
    }
    Ok(())
}

/// `None` for a damaged line.
pub(crate) fn parse_line<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    serde_json::from_str(String::from_utf8_lossy(line).trim_start_matches('\u{feff}')).ok()
}

/// Goes backwards in pieces, since logs that were joined by hand can be of any size. Returns
/// whether `visit` wants more.
fn scan_file(file: &File, visit: &mut impl FnMut(&[u8]) -> bool) -> io::Result<bool> {
    let mut piece = Vec::new();
    let mut end = file.metadata()?.len();
    while end > 0 {
        let start = end.saturating_sub(PIECE_BYTES);
        piece.resize((end - start) as usize, 0);
        file.read_exact_at(&mut piece, start)?;
        let mut line_end = piece.len();
        for line_break in memchr::memrchr_iter(b'\n', &piece) {
            let line = &piece[line_break + 1..line_end];
            line_end = line_break;
            if !line.is_empty() && !visit(line) {
                return Ok(false);
            }
        }
        if start == 0 {
            return Ok(line_end == 0 || visit(&piece[..line_end]));
        }
        // The rest starts in the next piece. A line that fills a whole one is no entry.
        end = start + (line_end % piece.len()) as u64;
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fills_the_disk_says_which_lines_it_kept() {
        let kept = |room: usize| {
            let failure = write_lines(&mut &mut vec![0; room][..], b"[1]\n[2]\n");
            failure.unwrap_err().kept_bytes
        };
        assert_eq!([0, 2, 3, 4, 6, 7].map(kept), [0, 0, 4, 4, 4, 8]);
    }

    #[test]
    fn old_files_go_and_half_a_line_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log {
            name: "n",
            file_bytes: 8,
            files: 3,
        };
        let read = |limit| {
            log.read(folder.path(), limit, "", |_: &[u32; 1]| true)
                .unwrap()
                .into_flattened()
        };
        for number in 1..=7 {
            log.append(folder.path(), format!("[{number}]\n").as_bytes())
                .unwrap();
        }
        assert_eq!(read(9), [3, 4, 5, 6, 7]);
        assert_eq!(read(2), [6, 7]);
        log.append(folder.path(), b"[8").unwrap();
        log.append(folder.path(), b"[9]\n").unwrap();
        assert_eq!(read(2), [7, 9]);
    }
}
