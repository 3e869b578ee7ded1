//! One model's pages, read into shared memory.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::Ordering::Release;
use std::sync::{Mutex, PoisonError};
use std::{io, thread};

use jitllm_container::{Error, ModelFile, Problem};
use jitllm_sys::control::Segment;
use jitllm_sys::mapping::{HUGE_PAGE, Mapping, make_huge};
use nix::fcntl::{OFlag, PosixFadviseAdvice, posix_fadvise};

/// Enough reads in flight to keep a disk busy while other threads check sums.
const READERS: usize = 4;

pub struct Frames {
    /// The memory lives as long as this descriptor or any worker's mapping.
    pub memory: OwnedFd,
    /// Where each page's frame starts.
    offsets: Vec<u64>,
    pub bytes: u64,
    pub blocks: u32,
}

impl Frames {
    pub fn read(model: &ModelFile) -> Result<Self, Error> {
        let failed = |error| Error { path: model.path().to_owned(), problem: Problem::Read(error) };
        let (mut mapping, memory) =
            Mapping::shared("jitllm-frames", model.weight_bytes() as usize).map_err(failed)?;
        in_parallel(mapping.chunks_mut(HUGE_PAGE), |chunk| {
            make_huge(chunk);
            Ok(())
        })?;

        // Reopened through the descriptor, since the path may name another file by now.
        let same_file = format!("/proc/self/fd/{}", model.file().as_raw_fd());
        let direct = File::options().read(true).custom_flags(OFlag::O_DIRECT.bits()).open(same_file).ok();
        let mut rest = &mut mapping[..];
        let frames =
            model.pages().iter().map(|page| (page, rest.split_off_mut(..page.len).unwrap_or_default()));
        in_parallel(frames.enumerate(), |(number, (page, frame))| {
            read_uncached(direct.as_ref(), model.file(), frame, model.data_start() + page.offset)
                .map_err(failed)?;
            model.check_page(number, frame)
        })?;

        let blocks: HashSet<_> = model.pages().iter().filter_map(|page| page.group.layer()).collect();
        let offsets = model.pages().iter().map(|page| page.offset).collect();
        Ok(Self { memory, offsets, bytes: model.weight_bytes(), blocks: blocks.len() as u32 })
    }

    pub fn count(&self) -> usize {
        self.offsets.len()
    }

    /// A worker's own frame table: a word for each page, holding its frame's offset.
    pub fn table(&self) -> io::Result<OwnedFd> {
        let (segment, descriptor) = Segment::create(self.count())?;
        segment.words().iter().zip(&self.offsets).for_each(|(word, offset)| word.store(*offset, Release));
        Ok(descriptor)
    }
}

/// Keeps weights out of the file cache, where they would be held a second time.
fn read_uncached(direct: Option<&File>, buffered: &File, frame: &mut [u8], offset: u64) -> io::Result<()> {
    if direct.is_some_and(|file| file.read_exact_at(frame, offset).is_ok()) {
        return Ok(());
    }
    buffered.read_exact_at(frame, offset)?;
    let _ =
        posix_fadvise(buffered, offset as i64, frame.len() as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    Ok(())
}

fn in_parallel<I: Iterator + Send>(
    items: I,
    work: impl Fn(I::Item) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let items = Mutex::new(items);
    let drain = || {
        std::iter::from_fn(|| items.lock().unwrap_or_else(PoisonError::into_inner).next()).try_for_each(&work)
    };
    thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS).map(|_| scope.spawn(drain)).collect();
        readers
            .into_iter()
            .try_for_each(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
