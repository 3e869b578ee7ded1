//! A model's file, read past the file cache and checked.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use jitllm_container::{Error, MAX_PAGE_BYTES, ModelFile, Problem};
use jitllm_paging::Unit;
use jitllm_sys::mapping::Shared;
use nix::fcntl::{OFlag, PosixFadviseAdvice, posix_fadvise};

const PROBE_TIME: Duration = Duration::from_millis(200);

/// A file's size and change time.
type Stamp = (u64, i64, i64);

pub struct Source {
    pub model: ModelFile,
    /// Absent where the file system refuses `O_DIRECT`.
    direct: Option<File>,
    /// What the file was like when each page last passed its checksum.
    checked: Mutex<Vec<Option<Stamp>>>,
}

impl Source {
    pub fn new(model: ModelFile) -> Self {
        // Reopened through the descriptor, since the path may name another file by now.
        let same_file = format!("/proc/self/fd/{}", model.file().as_raw_fd());
        let direct = File::options()
            .read(true)
            .custom_flags(OFlag::O_DIRECT.bits())
            .open(same_file)
            .ok();
        Self {
            checked: Mutex::new(vec![None; model.pages().len()]),
            model,
            direct,
        }
    }

    /// Keeps weights out of the file cache, where they would be held a second time.
    fn read_uncached<'a>(
        &self,
        memory: &'a Shared,
        range: Range<usize>,
        offset: u64,
    ) -> io::Result<&'a [u8]> {
        let file = self.model.file();
        let offset = self.model.data_start() + offset;
        if let Some(Ok(bytes)) = self
            .direct
            .as_ref()
            .map(|file| memory.read_into(range.clone(), file, offset))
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

    pub fn read(&self, unit: &Unit, memory: &Shared, at: usize) -> Result<(), Error> {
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
        // Taken after the read, so that it shows a write during the read too.
        let now = self.model.file().metadata().map_err(failed)?;
        let stamp = Some((now.len(), now.ctime(), now.ctime_nsec()));
        let checked = || self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        for number in unit
            .pages
            .clone()
            .filter(|number| checked()[*number] != stamp)
        {
            let page = &self.model.pages()[number];
            self.model.check_page(
                number,
                &bytes[(page.offset - unit.offset) as usize..][..page.len],
            )?;
            checked()[number] = stamp;
        }
        Ok(())
    }

    /// Reads pages for a moment as paging would, and returns the bytes a second.
    pub fn measure_disk(&self) -> io::Result<f64> {
        let memory = Shared::create("jitllm-probe", MAX_PAGE_BYTES)?;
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
