//! Where one model's units are. The pager and all of that model's workers share it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use jitllm_sys::control::{Bell, Segment};

const WORK: usize = 0;
const ARRIVALS: usize = 8;
const STARVED: usize = 16;
const SHORT: usize = 17;
const CROWDED: usize = 18;
const FAILURE_LEN: usize = 19;
const READ_ERROR_LEN: usize = 20;
const MESSAGE: std::ops::Range<usize> = 24..24 + 256;

// The words of each unit, which follow those.
const PLACE: usize = 0;
const USES: usize = 1;
const UNREADABLE: usize = 2;
const UNIT_WORDS: usize = 3;

const PRESENT: u64 = 1;
const IN_RING: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// Of the frame, in the model's memory. Frames are aligned, which leaves the low bits for flags.
    pub offset: u64,
    pub in_ring: bool,
}

pub struct FrameMap(Segment);

impl FrameMap {
    pub fn create(units: usize) -> io::Result<(Self, OwnedFd)> {
        Segment::create(MESSAGE.end + UNIT_WORDS * units).map(|(segment, fd)| (Self(segment), fd))
    }

    pub fn open(fd: OwnedFd) -> io::Result<Self> {
        Segment::open(fd).map(Self)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.words()[index]
    }

    /// Rung when the pager may have something to do.
    pub fn work(&self) -> Bell<'_> {
        Bell(self.word(WORK))
    }

    /// Rung when a unit has got a place, or the pager has failed.
    pub fn arrivals(&self) -> Bell<'_> {
        Bell(self.word(ARRIVALS))
    }

    fn unit_word(&self, unit: usize, word: usize) -> &AtomicU64 {
        self.word(MESSAGE.end + UNIT_WORDS * unit + word)
    }

    pub fn place(&self, unit: usize) -> Option<Place> {
        let word = self.unit_word(unit, PLACE).load(SeqCst);
        (word != 0).then_some(Place {
            offset: word & !(PRESENT | IN_RING),
            in_ring: word & IN_RING != 0,
        })
    }

    pub fn set_place(&self, unit: usize, place: Option<Place>) {
        let word = place.map_or(0, |place| {
            place.offset | PRESENT | (u64::from(place.in_ring) * IN_RING)
        });
        self.unit_word(unit, PLACE).store(word, SeqCst);
    }

    /// How often an expert has been routed to of late.
    pub fn uses(&self, unit: usize) -> &AtomicU64 {
        self.unit_word(unit, USES)
    }

    /// Whether the pager is waiting for some lease to end.
    pub fn is_starved(&self) -> bool {
        self.word(STARVED).load(SeqCst) != 0
    }

    pub fn set_starved(&self, starved: bool) {
        self.word(STARVED).store(starved.into(), SeqCst);
    }

    /// Whether this model has less than it could use, so that the pager wants to hear when it becomes busy.
    pub fn is_short(&self) -> bool {
        self.word(SHORT).load(SeqCst) != 0
    }

    /// Whether some model that wants to run has, so that KV should not be hoarded.
    pub fn is_crowded(&self) -> bool {
        self.word(CROWDED).load(Relaxed) != 0
    }

    pub fn set_pressure(&self, short: bool, crowded: bool) {
        self.word(SHORT).store(short.into(), SeqCst);
        self.word(CROWDED).store(crowded.into(), Relaxed);
    }

    /// Why no more units will come.
    pub fn failure(&self) -> Option<String> {
        self.message(FAILURE_LEN)
    }

    pub fn fail(&self, message: &str) {
        self.set_message(FAILURE_LEN, message);
        self.arrivals().ring_all();
    }

    /// The pager leaves such a unit alone until [`Self::retry`].
    pub fn is_unreadable(&self, unit: usize) -> bool {
        self.unit_word(unit, UNREADABLE).load(SeqCst) != 0
    }

    pub fn retry(&self, unit: usize) {
        self.unit_word(unit, UNREADABLE).store(0, SeqCst);
    }

    /// Why the last unit that became unreadable did.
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
