//! Locks a file or a folder with a deadline, since a process that is stopped keeps its locks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// If a try takes longer, this process was itself paused, which is not the holder's doing.
const LONGEST_TRY: Duration = Duration::from_millis(100);

/// Returns the file that `open` gives, which is locked until it is closed. It is opened anew for
/// each try, since it may have been deleted meanwhile.
///
/// After `patience`, the error is of the kind `TimedOut`, and names the holder.
pub fn lock(patience: Duration, open: impl Fn() -> io::Result<File>) -> io::Result<File> {
    let mut waited = Duration::ZERO;
    loop {
        let began = Instant::now();
        let file = open()?;
        match file.try_lock() {
            // Where the file system has no locks, go on without one.
            Ok(()) | Err(TryLockError::Error(_)) => return Ok(file),
            Err(TryLockError::WouldBlock) if waited >= patience => {
                return Err(held_by_another(&file));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(RETRY_PAUSE),
        }
        waited += began.elapsed().min(LONGEST_TRY);
    }
}

/// Creates the folder if need be.
pub fn lock_folder(folder: &Path, patience: Duration) -> io::Result<File> {
    lock(patience, || {
        fs::create_dir_all(folder)?;
        File::open(folder)
    })
}

fn held_by_another(file: &File) -> io::Error {
    let holder = holder_of(file).map_or_else(
        || "a process of another container or machine".into(),
        describe_process,
    );
    io::Error::new(io::ErrorKind::TimedOut, format!("{holder} holds the lock"))
}

fn holder_of(file: &File) -> Option<u32> {
    let wanted = file.metadata().ok()?;
    let locks = fs::read_to_string("/proc/locks").ok()?;
    let holders: Vec<_> = locks
        .lines()
        .filter_map(|line| holder_in(line, wanted.ino()))
        .collect();
    // An overlay gives its files another device than the list has, so that only breaks a tie.
    let has_it_open = |pid: &u32| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter();
        descriptors
            .flatten()
            .filter_map(|descriptor| descriptor.ok()?.path().metadata().ok())
            .any(|open| (open.dev(), open.ino()) == (wanted.dev(), wanted.ino()))
    };
    let certain = holders.iter().copied().find(has_it_open);
    certain.or(holders.first().copied())
}

/// A line is like `1: FLOCK ADVISORY WRITE 1772 fe:00:737607 0 EOF`. A waiter's has one more word.
fn holder_in(line: &str, inode: u64) -> Option<u32> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [_, "FLOCK", _, _, pid, file, ..] = words[..] else {
        return None;
    };
    let is_wanted = file.ends_with(&format!(":{inode}"));
    pid.parse().ok().filter(|pid| is_wanted && *pid > 0)
}

fn describe_process(pid: u32) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let field = |name| {
        Some(
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))?
                .trim(),
        )
    };
    let is_stopped = field("State:").is_some_and(|state| state.starts_with(['T', 't']));
    match field("Name:") {
        Some(name) if is_stopped => format!("process {pid} ({name}, stopped)"),
        Some(name) => format!("process {pid} ({name})"),
        None => format!("process {pid}"),
    }
}
