//! Says which frame holds each of a model's units. The pager writes it, and all workers of that
//! model read it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use jitllm_sys::doorbell::Doorbell;
use jitllm_sys::shared_atomics::SharedAtomics;

// The indexes of the shared words. Each doorbell has a cache line to itself.
const WORK: usize = 0;
const ARRIVALS: usize = 8;
const AWAITS_RELEASE: usize = 16;
const IS_SHORT: usize = 17;
const IS_CONTESTED: usize = 18;
const FAILURE_LEN: usize = 19;
const READ_ERROR_LEN: usize = 20;
const MESSAGE: std::ops::Range<usize> = 24..24 + 256;

// After the message come these words for each unit.
const PLACE: usize = 0;
const USES: usize = 1;
const UNREADABLE: usize = 2;
const UNIT_WORDS: usize = 3;

// Flags in the low bits of a place. Frames are aligned, so their offsets do not use those bits.
const PRESENT: u64 = 1;
const IN_RING: u64 = 2;

/// Where a unit is in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameLocation {
    /// The offset of its frame in the model's shared memory.
    pub offset: u64,
    /// Whether the frame is one of the ring's, which the pager wants back soon.
    pub in_ring: bool,
}

pub struct FrameMap(SharedAtomics);

impl FrameMap {
    pub fn create(units: usize) -> io::Result<(Self, OwnedFd)> {
        SharedAtomics::create(MESSAGE.end + UNIT_WORDS * units).map(|(words, fd)| (Self(words), fd))
    }

    pub fn open(fd: OwnedFd) -> io::Result<Self> {
        SharedAtomics::open(fd).map(Self)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.words()[index]
    }

    /// Rung when the pager may have something to do.
    pub fn work(&self) -> Doorbell<'_> {
        Doorbell(self.word(WORK))
    }

    /// Rung when a unit has got a place, or the pager has failed.
    pub fn arrivals(&self) -> Doorbell<'_> {
        Doorbell(self.word(ARRIVALS))
    }

    fn unit_word(&self, unit: usize, word: usize) -> &AtomicU64 {
        self.word(MESSAGE.end + UNIT_WORDS * unit + word)
    }

    pub fn place(&self, unit: usize) -> Option<FrameLocation> {
        let word = self.unit_word(unit, PLACE).load(SeqCst);
        (word != 0).then_some(FrameLocation {
            offset: word & !(PRESENT | IN_RING),
            in_ring: word & IN_RING != 0,
        })
    }

    pub fn set_place(&self, unit: usize, place: Option<FrameLocation>) {
        let word = place.map_or(0, |place| {
            place.offset | PRESENT | (u64::from(place.in_ring) * IN_RING)
        });
        self.unit_word(unit, PLACE).store(word, SeqCst);
    }

    /// How often the router has chosen an expert recently.
    pub fn uses(&self, unit: usize) -> &AtomicU64 {
        self.unit_word(unit, USES)
    }

    /// Whether the pager is waiting for some lease to end, so that a worker must ring
    /// [`Self::work`] when it ends one.
    pub fn pager_awaits_release(&self) -> bool {
        self.word(AWAITS_RELEASE).load(SeqCst) != 0
    }

    pub fn set_awaits_release(&self, awaits: bool) {
        self.word(AWAITS_RELEASE).store(awaits.into(), SeqCst);
    }

    /// Whether this model has less memory than it could use. If so, a worker must tell the pager
    /// when it becomes busy.
    pub fn is_short(&self) -> bool {
        self.word(IS_SHORT).load(SeqCst) != 0
    }

    /// Whether any busy model is short of memory. If so, workers should keep their KV caches small.
    pub fn memory_is_contested(&self) -> bool {
        self.word(IS_CONTESTED).load(Relaxed) != 0
    }

    pub fn set_pressure(&self, short: bool, contested: bool) {
        self.word(IS_SHORT).store(short.into(), SeqCst);
        self.word(IS_CONTESTED).store(contested.into(), Relaxed);
    }

    /// Why the whole model has failed, if it has. No more units arrive after that.
    pub fn failure(&self) -> Option<String> {
        self.message(FAILURE_LEN)
    }

    pub fn fail(&self, message: &str) {
        self.set_message(FAILURE_LEN, message);
        self.arrivals().ring_all();
    }

    /// Whether reading the unit has failed. The pager does not try again until [`Self::retry`].
    pub fn is_unreadable(&self, unit: usize) -> bool {
        self.unit_word(unit, UNREADABLE).load(SeqCst) != 0
    }

    pub fn retry(&self, unit: usize) {
        self.unit_word(unit, UNREADABLE).store(0, SeqCst);
    }

    /// Why the most recent failed read of a unit failed.
    pub fn read_error(&self) -> Option<String> {
        self.message(READ_ERROR_LEN)
    }

    pub fn fail_unit(&self, unit: usize, message: &str) {
        self.set_message(READ_ERROR_LEN, message);
        self.unit_word(unit, UNREADABLE).store(1, SeqCst);
        self.arrivals().ring_all();
    }

    fn message(&self, len_word: usize) -> Option<String> {
        let len = self.word(len_word).load(SeqCst) as usize;
        let bytes = MESSAGE.flat_map(|word| self.word(word).load(Relaxed).to_le_bytes());
        (len > 0).then(|| String::from_utf8_lossy(&bytes.take(len).collect::<Vec<_>>()).into())
    }

    fn set_message(&self, len_word: usize, message: &str) {
        for (word, bytes) in MESSAGE.zip(message.as_bytes().chunks(8)) {
            let packed = bytes
                .iter()
                .rev()
                .fold(0, |word, byte| word << 8 | u64::from(*byte));
            self.word(word).store(packed, Relaxed);
        }
        self.word(len_word).store(message.len() as u64, SeqCst);
    }
}
