//! Lets a thread sleep until a thread of any process wakes it, through a futex in shared memory.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// The word's low half is the futex, and counts how often the doorbell has rung. Its high half
/// counts the sleepers, so that ringing when nobody sleeps costs no system call.
pub struct Doorbell<'a>(pub &'a AtomicU64);

const SLEEPER: u64 = 1 << 32;

impl Doorbell<'_> {
    /// How often it has rung. Read this before checking for work, and pass it to [`Self::wait`], so
    /// that a ring in between is not missed.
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
