//! A small segment of atomic words that two processes both write.
#![allow(unsafe_code)]

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, ptr, slice};

use nix::fcntl::{OFlag, posix_fallocate};
use nix::sys::mman::{shm_open, shm_unlink};
use nix::sys::stat::Mode;
use shared_memory::{Shmem, ShmemConf};

const NAME_PREFIX: &str = "jitllm-segment-";

pub struct Segment {
    start: *mut AtomicU64,
    words: usize,
    /// The creator's mapping, which unmaps itself. A received segment has none.
    created: Option<Shmem>,
}

// SAFETY: the mapping belongs to the process, and is reached only as atomics.
unsafe impl Send for Segment {}
// SAFETY: as for `Send`.
unsafe impl Sync for Segment {}

impl Segment {
    /// Creates zeroed words, and the descriptor through which another process opens them.
    pub fn create(words: usize) -> io::Result<(Self, OwnedFd)> {
        let name = format!(
            "/{NAME_PREFIX}{:016x}",
            RandomState::new().hash_one(std::process::id())
        );
        let mut memory = ShmemConf::new()
            .os_id(name)
            .size(words * 8)
            .create()
            .map_err(io::Error::other)?;
        let fd = shm_open(
            memory.get_os_id(),
            OFlag::O_RDWR | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        // Without a name, the segment cannot outlive its processes, however they die.
        shm_unlink(memory.get_os_id())?;
        memory.set_owner(false);
        // A full /dev/shm is then an error here, and not SIGBUS later.
        posix_fallocate(&fd, 0, words as i64 * 8)?;
        Ok((
            Self {
                start: memory.as_ptr().cast(),
                words,
                created: Some(memory),
            },
            fd,
        ))
    }

    /// A segment has its name for an instant, so one that has had it for a second lost its creator in that instant.
    pub fn remove_orphans() {
        for entry in std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten()
        {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().starts_with(NAME_PREFIX)
                && age() > Some(Duration::from_secs(1))
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    pub fn open(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        let words = file.metadata()?.len() as usize / 8;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an unused range.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                words * 8,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            )
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            start: start.cast(),
            words,
            created: None,
        })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, holds `words` words, and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.start, self.words) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.created.is_none() {
            // SAFETY: `open` mapped exactly this range, and no borrow of it outlives `self`.
            unsafe { libc::munmap(self.start.cast(), self.words * 8) };
        }
    }
}

/// A word of a segment on which threads of any process can sleep. It counts rings in its low half, which
/// is the futex, and sleepers in its high half, so that ringing for nobody costs no system call.
pub struct Bell<'a>(pub &'a AtomicU64);

const SLEEPER: u64 = 1 << 32;

impl Bell<'_> {
    /// Read this before looking at what the bell announces, and then give it to [`Self::wait`].
    pub fn rings(&self) -> u32 {
        self.0.load(SeqCst) as u32
    }

    /// Sleeps unless it has rung since `seen`. It may also return early.
    pub fn wait(&self, seen: u32, timeout: Duration) {
        self.0.fetch_add(SLEEPER, SeqCst);
        self.futex(libc::FUTEX_WAIT, seen, timeout);
        self.0.fetch_sub(SLEEPER, SeqCst);
    }

    pub fn ring_one(&self) {
        self.ring(1);
    }

    pub fn ring_all(&self) {
        self.ring(i32::MAX as u32);
    }

    fn ring(&self, sleepers: u32) {
        let next =
            |word: u64| Some(word & !(SLEEPER - 1) | u64::from((word as u32).wrapping_add(1)));
        if self
            .0
            .fetch_update(SeqCst, SeqCst, next)
            .is_ok_and(|word| word >= SLEEPER)
        {
            self.futex(libc::FUTEX_WAKE, sleepers, Duration::ZERO);
        }
    }

    fn futex(&self, operation: i32, argument: u32, timeout: Duration) {
        let low_half = self
            .0
            .as_ptr()
            .cast::<u32>()
            .wrapping_add(cfg!(target_endian = "big").into());
        let timeout = nix::sys::time::TimeSpec::from(timeout);
        let timeout: *const libc::timespec = timeout.as_ref();
        // SAFETY: both pointers are live and aligned, and neither operation writes through them.
        unsafe { libc::syscall(libc::SYS_futex, low_half, operation, argument, timeout) };
    }
}
