//! Reads weights from a model's file, bypassing the file cache, and verifies their checksums.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use jitllm_container::{Error, MAX_PAGE_BYTES, ModelFile, Problem};
use jitllm_paging::Unit;
use jitllm_sys::mapping::SharedMemory;
use nix::fcntl::{OFlag, PosixFadviseAdvice, posix_fadvise};

const PROBE_TIME: Duration = Duration::from_millis(200);

/// A file's size and change time, which differ after any write to it.
type FileVersion = (u64, i64, i64);

pub struct WeightFile {
    pub model: ModelFile,
    /// The same file opened with `O_DIRECT`, if the file system allows that.
    direct: Option<File>,
    /// The version of the file in which each page last passed its checksum.
    verified: Mutex<Vec<Option<FileVersion>>>,
}

impl WeightFile {
    pub fn new(model: ModelFile) -> Self {
        // Reopened through the descriptor, since the path may name another file by now.
        let same_file = format!("/proc/self/fd/{}", model.file().as_raw_fd());
        let direct = File::options()
            .read(true)
            .custom_flags(OFlag::O_DIRECT.bits())
            .open(same_file)
            .ok();
        Self {
            verified: Mutex::new(vec![None; model.pages().len()]),
            model,
            direct,
        }
    }

    /// Whether both have the very same file open.
    pub fn is(&self, other: &Self) -> bool {
        let inode = |one: &Self| {
            let file = one.model.file().metadata().ok()?;
            Some((file.dev(), file.ino()))
        };
        inode(self) == inode(other)
    }

    /// Keeps weights out of the file cache, where they would be held a second time.
    fn read_uncached<'a>(
        &self,
        memory: &'a SharedMemory,
        range: Range<usize>,
        offset: u64,
    ) -> io::Result<&'a [u8]> {
        let file = self.model.file();
        let offset = self.model.data_start() + offset;
        if let Some(direct) = &self.direct
            && let Ok(bytes) = memory.read_into(range.clone(), direct, offset)
        {
            return Ok(bytes);
        }
        let bytes = memory.read_into(range, file, offset)?;
        let _ = posix_fadvise(
            file,
            offset as i64,
            bytes.len() as i64,
            PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        );
        Ok(bytes)
    }

    /// Reads a unit into the frame that starts at byte `at` of `memory`.
    pub fn read(&self, unit: &Unit, memory: &SharedMemory, at: usize) -> Result<(), Error> {
        let failed = |error: io::Error| {
            let problem = match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    Problem::Damaged("it was cut short while in use".into())
                }
                _ => Problem::Read(error),
            };
            Error {
                path: self.model.path().to_owned(),
                problem,
            }
        };
        let bytes = self
            .read_uncached(memory, at..at + unit.len as usize, unit.offset)
            .map_err(failed)?;
        // The version is taken after the read, so that it also shows a write during the read.
        let now = self.model.file().metadata().map_err(failed)?;
        let version = Some((now.len(), now.ctime(), now.ctime_nsec()));
        let verified = || self.verified.lock().unwrap_or_else(PoisonError::into_inner);
        for number in unit.pages.clone() {
            if verified()[number] == version {
                continue;
            }
            let page = &self.model.pages()[number];
            let start = (page.offset - unit.offset) as usize;
            self.model.check_page(number, &bytes[start..][..page.len])?;
            verified()[number] = version;
        }
        Ok(())
    }

    /// Reads pages for a moment as paging would, and returns the bytes a second.
    pub fn measure_disk(&self) -> io::Result<f64> {
        let memory = SharedMemory::create("jitllm-probe", MAX_PAGE_BYTES)?;
        memory.make_huge(0..MAX_PAGE_BYTES);
        let began = Instant::now();
        let mut bytes = 0;
        for page in self.model.pages().iter().cycle() {
            bytes += self.read_uncached(&memory, 0..page.len, page.offset)?.len();
            if began.elapsed() > PROBE_TIME {
                break;
            }
        }
        Ok(bytes as f64 / began.elapsed().as_secs_f64())
    }
}
