//! Large mappings, aligned so that the kernel can back them with huge pages.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr, slice};

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};

use crate::huge_pages::HugePages;

pub const HUGE_PAGE: usize = 2 << 20;
/// `libc` has this constant for glibc only.
const MADV_COLLAPSE: i32 = 25;
const PUNCH_TRIES: usize = 100;

/// Asks for a cache line ahead of its use. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is in every AArch64 CPU, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// The kernel's unit of memory: 4 KiB on x86, and up to 64 KiB on Arm.
fn page_bytes() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub(crate) struct Region {
    start: *mut u8,
    len: usize,
}

// SAFETY: a region is plain memory with one owner, and is reached only through borrows of that
// owner.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    fn map(len: usize, protection: i32, file: Option<BorrowedFd>) -> io::Result<Self> {
        let too_large = || io::Error::from(io::ErrorKind::OutOfMemory);
        let len = len
            .max(1)
            .checked_next_multiple_of(page_bytes())
            .ok_or_else(too_large)?;
        let padded = len.checked_add(HUGE_PAGE).ok_or_else(too_large)?;
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (flags, fd) = file.map_or((private, -1), |fd| (libc::MAP_SHARED, fd.as_raw_fd()));
        // SAFETY: the kernel picks an unused range, and every later call stays inside that range.
        unsafe {
            let space = libc::mmap(ptr::null_mut(), padded, libc::PROT_NONE, private, -1, 0);
            if space == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let lead = space.addr().next_multiple_of(HUGE_PAGE) - space.addr();
            libc::munmap(space, lead);
            libc::munmap(space.byte_add(lead + len), HUGE_PAGE - lead);
            let region = Self {
                start: space.byte_add(lead).cast(),
                len,
            };
            if libc::mmap(
                region.start.cast(),
                len,
                protection,
                flags | libc::MAP_FIXED,
                fd,
                0,
            ) == libc::MAP_FAILED
            {
                return Err(io::Error::last_os_error());
            }
            Ok(region)
        }
    }

    /// For advice that leaves the contents alone. It is only ever an optimisation, so failure is
    /// ignored.
    fn advise(&self, range: Range<usize>, advice: i32) {
        // SAFETY: the range is within this mapping.
        unsafe { libc::madvise(self.at(&range).cast(), range.len(), advice) };
    }

    /// Backs the [`HUGE_PAGE`] of a file at `start` with a huge page, if the kernel has one.
    pub(crate) fn make_huge(&self, start: usize) {
        // The kernel makes a huge page only of a range in which some memory is allocated.
        self.advise(start..start + 1, libc::MADV_POPULATE_WRITE);
        self.advise(start..start + HUGE_PAGE, MADV_COLLAPSE);
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.wrapping_add(range.start)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// Writable memory that costs nothing until it is touched.
pub struct Mapping {
    region: Arc<Region>,
    /// For a mapping of a file.
    huge_pages: Option<HugePages>,
}

impl Mapping {
    /// It starts as zeros.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let region = Region::map(len, libc::PROT_READ | libc::PROT_WRITE, None)?;
        region.advise(0..region.len, libc::MADV_HUGEPAGE);
        Ok(Self {
            region: Arc::new(region),
            huge_pages: None,
        })
    }

    /// Maps a [`memory_file`], which no other process may write meanwhile.
    pub fn of_file(fd: OwnedFd, len: usize) -> io::Result<Self> {
        let file = File::from(fd);
        let len = len.next_multiple_of(HUGE_PAGE).max(HUGE_PAGE);
        file.set_len(len as u64)?;
        let region = Region::map(len, libc::PROT_READ | libc::PROT_WRITE, Some(file.as_fd()))?;
        let region = Arc::new(region);
        Ok(Self {
            huge_pages: Some(HugePages::new(region.clone(), len)),
            region,
        })
    }

    /// Call it before writing to a range. A file gets no huge pages unless they are asked for.
    pub fn prepare(&mut self, range: Range<usize>) {
        if let Some(pages) = &self.huge_pages {
            pages.make(range);
        }
    }

    /// Has another thread prepare the first `len` bytes, on these `cpus` if there are any.
    pub fn prepare_ahead(&mut self, len: usize, cpus: &[usize]) {
        if let Some(pages) = &mut self.huge_pages {
            pages.make_ahead(len, cpus);
        }
    }

    /// Whether that thread has yet to reach some of this range.
    pub fn is_being_prepared(&self, range: Range<usize>) -> bool {
        let pages = self.huge_pages.as_ref();
        pages.is_some_and(|pages| pages.are_on_their_way(range))
    }

    /// Frees everything after the first `len` bytes. That part then reads as zeros.
    pub fn release_after(&mut self, len: usize) {
        let tail = len.next_multiple_of(page_bytes()).min(self.region.len)..self.region.len;
        let mut advice = libc::MADV_DONTNEED;
        if let Some(pages) = &mut self.huge_pages {
            pages.forget_from(tail.start);
            advice = libc::MADV_REMOVE;
        }
        // SAFETY: the range is within this mapping, which is borrowed exclusively.
        unsafe { libc::madvise(self.region.at(&tail).cast(), tail.len(), advice) };
    }
}

/// An empty file in memory, which lasts for as long as some process has it open or mapped.
pub fn memory_file(name: &str) -> io::Result<OwnedFd> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC)?)
}

/// Frees a range of a [`memory_file`], which then reads as zeros. A page that it shares with its
/// neighbour stays.
pub fn punch_hole(file: impl AsFd, range: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(
        file,
        flags,
        range.start as i64,
        (range.end - range.start) as i64,
    )?)
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the region is mapped and readable, and only this value writes to it.
        unsafe { slice::from_raw_parts(self.region.start, self.region.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the region is mapped and writable, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.region.start, self.region.len) }
    }
}

/// Sparse memory that other processes map with [`ReadOnlyMapping::map`].
pub struct SharedMemory {
    region: Region,
    fd: OwnedFd,
}

impl SharedMemory {
    pub fn create(name: &str, len: usize) -> io::Result<Self> {
        let file = File::from(memfd_create(
            name,
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_len(len as u64)?;
        // A reader of a file that shrinks would get SIGBUS.
        fcntl(
            &file,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW),
        )?;
        let region = Region::map(len, libc::PROT_READ | libc::PROT_WRITE, Some(file.as_fd()))?;
        Ok(Self {
            region,
            fd: file.into(),
        })
    }

    pub fn descriptor(&self) -> &OwnedFd {
        &self.fd
    }

    /// Fills a range from a file, and returns it. The caller must have that range to itself
    /// meanwhile.
    pub fn read_into(&self, range: Range<usize>, file: &File, offset: u64) -> io::Result<&[u8]> {
        // SAFETY: the range is within the mapping, and the frame table gives it to one reader at a
        // time.
        let bytes = unsafe { slice::from_raw_parts_mut(self.region.at(&range), range.len()) };
        file.read_exact_at(bytes, offset).map(|()| &*bytes)
    }

    /// Backs whole, aligned [`HUGE_PAGE`]s with huge pages, if the kernel has some.
    /// Shared memory gets none by default, and weights stream markedly faster from them.
    pub fn make_huge(&self, range: Range<usize>) {
        for start in range.step_by(HUGE_PAGE) {
            self.region.make_huge(start);
        }
    }

    /// Allocates the range's memory now. It comes from the calling thread's NUMA node.
    pub fn populate(&self, range: Range<usize>) {
        let start = range.start - range.start % page_bytes();
        self.region
            .advise(start..range.end, libc::MADV_POPULATE_WRITE);
    }

    /// Gives a range back to the system, but for a page that it shares with its neighbour.
    pub fn punch_hole(&self, range: Range<usize>) -> io::Result<()> {
        let start = range.start.next_multiple_of(page_bytes()) as i64;
        let end = (range.end - range.end % page_bytes()) as i64;
        if start >= end {
            return Ok(());
        }
        // The kernel frees part of a huge page by splitting it. That fails while anybody else
        // refers to it, as a worker does during a page fault. The kernel then only zeroes the part
        // and reports success, so check that the hole exists, and try again if not.
        for _ in 0..PUNCH_TRIES {
            punch_hole(&self.fd, start as u64..end as u64)?;
            if !lseek(&self.fd, start, Whence::SeekData).is_ok_and(|data| data < end) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

/// A view of another process's [`SharedMemory`].
pub struct ReadOnlyMapping(Region);

impl ReadOnlyMapping {
    pub fn map(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        Region::map(
            file.metadata()?.len() as usize,
            libc::PROT_READ,
            Some(file.as_fd()),
        )
        .map(Self)
    }

    /// Maps the first `len` bytes now, with huge pages where possible, so that decoding takes no
    /// page faults. All of those bytes must be leased, because this would allocate memory for any
    /// hole.
    pub fn prefault(&self, len: usize) {
        self.0.advise(0..len, libc::MADV_POPULATE_READ);
        self.0.advise(0..len / HUGE_PAGE * HUGE_PAGE, MADV_COLLAPSE);
    }

    /// The caller must hold a lease on these bytes, which is what keeps their owner from changing
    /// them.
    pub fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range lies within the mapping, whose file is sealed against shrinking.
        unsafe { slice::from_raw_parts(self.0.at(&range), range.len()) }
    }
}
