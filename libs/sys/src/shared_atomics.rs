//! A small array of atomic words in shared memory, which several processes read and write.
#![allow(unsafe_code)]

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use std::time::Duration;
use std::{io, ptr, slice};

use nix::fcntl::{OFlag, posix_fallocate};
use nix::sys::mman::{shm_open, shm_unlink};
use nix::sys::stat::Mode;
use shared_memory::{Shmem, ShmemConf};

const NAME_PREFIX: &str = "jitllm-segment-";

pub struct SharedAtomics {
    start: *mut AtomicU64,
    words: usize,
    /// The creator's mapping, which unmaps itself. It is `None` in a process that opened the words.
    created: Option<Shmem>,
}

// SAFETY: the mapping belongs to the process, and is reached only as atomics.
unsafe impl Send for SharedAtomics {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedAtomics {}

impl SharedAtomics {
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
        // Without a name, the memory cannot outlive the processes that use it, however they die.
        shm_unlink(memory.get_os_id())?;
        memory.set_owner(false);
        // Allocating now makes a full /dev/shm an error here, and not a SIGBUS later.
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

    /// Removes what was left by a process that was killed in the middle of [`Self::create`]. A name
    /// exists only for an instant, so one that is a second old has no owner.
    pub fn remove_orphans() {
        let Ok(entries) = std::fs::read_dir("/dev/shm") else {
            return;
        };
        for entry in entries.flatten() {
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

impl AsRef<[AtomicU64]> for SharedAtomics {
    fn as_ref(&self) -> &[AtomicU64] {
        self.words()
    }
}

impl Drop for SharedAtomics {
    fn drop(&mut self) {
        if self.created.is_none() {
            // SAFETY: `open` mapped exactly this range, and no borrow of it outlives `self`.
            unsafe { libc::munmap(self.start.cast(), self.words * 8) };
        }
    }
}
