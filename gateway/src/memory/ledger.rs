//! Decides who gets memory, and which slow clients lose theirs. It reads no clock.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// For the program itself, and for what the allocator has not yet given back.
const BASE_BYTES: usize = 64 << 20;
/// A client that keeps the server waiting for this long loses its connection if memory is short.
const GRACE: Duration = Duration::from_secs(2);
/// Buffers that are allocated already leave at most this much free, for new connections.
const CONNECTION_HEADROOM: usize = 1 << 20;

pub type AccountId = u64;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A body. It leaves room to be tokenized, or all would wait for each other.
    Body,
    /// A large body that is still arriving. All of these together get a quarter of the limit.
    Upload,
    Work,
}

/// What a connection waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    /// For its client to send a large body.
    Upload,
    /// For its client to send headers or a small body.
    Request,
    /// For memory to read a body into, which is no fault of its client's.
    Memory,
    /// For its client to read.
    Read,
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    Full,
    /// Not even an idle server would have so many bytes for one account.
    TooLarge(usize),
}

#[derive(Default)]
struct Entry {
    bytes: usize,
    upload_bytes: usize,
    wait: Option<(Wait, Instant)>,
    is_evicted: bool,
    eviction: Arc<Notify>,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub limit_bytes: usize,
    pub used_bytes: usize,
    /// This only rises.
    pub freed_bytes: u64,
    pub evictions: u64,
}

pub struct Ledger {
    pub usage: Usage,
    /// Evicted accounts are about to free this much of what is used.
    leaving_bytes: usize,
    /// This leaves out the evicted accounts.
    upload_bytes: usize,
    entries: HashMap<AccountId, Entry>,
    /// There is one set for each kind of [`Wait`].
    waiting: [BTreeSet<(Instant, AccountId)>; 4],
    last_id: AccountId,
}

impl Ledger {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            usage: Usage {
                limit_bytes,
                used_bytes: BASE_BYTES,
                freed_bytes: 0,
                evictions: 0,
            },
            leaving_bytes: 0,
            upload_bytes: 0,
            entries: HashMap::new(),
            waiting: Default::default(),
            last_id: 0,
        }
    }

    /// Also returns what tells of the account's eviction.
    pub fn open(&mut self) -> (AccountId, Arc<Notify>) {
        self.last_id += 1;
        (self.last_id, self.entry(self.last_id).eviction.clone())
    }

    pub fn close(&mut self, id: AccountId) {
        self.set_wait(id, None);
        self.entries.remove(&id);
    }

    fn entry(&mut self, id: AccountId) -> &mut Entry {
        self.entries.entry(id).or_default()
    }

    pub fn set_wait(&mut self, id: AccountId, wait: Option<(Wait, Instant)>) {
        let entry = self.entry(id);
        let wait = wait.filter(|_| !entry.is_evicted);
        if let Some((kind, since)) = std::mem::replace(&mut entry.wait, wait) {
            self.waiting[kind as usize].remove(&(since, id));
        }
        if let Some((kind, since)) = wait {
            self.waiting[kind as usize].insert((since, id));
        }
    }

    /// The more an account holds, the more it must leave free, so that smaller ones still fit.
    fn headroom(&self, held: usize, purpose: Purpose) -> usize {
        let limit = self.usage.limit_bytes;
        let for_smaller = held.saturating_mul(2).min(limit / 16);
        let half_of_the_rest = limit.saturating_sub(BASE_BYTES).saturating_sub(held) / 2;
        match purpose {
            Purpose::Body | Purpose::Upload => {
                for_smaller.max(held.saturating_mul(128).min(half_of_the_rest))
            }
            Purpose::Work => for_smaller,
        }
    }

    /// Evicts slow clients if that is needed. Their memory comes a moment later, so ask again.
    pub fn take(
        &mut self,
        id: AccountId,
        bytes: usize,
        purpose: Purpose,
        now: Instant,
    ) -> Result<(), Refusal> {
        let limit = self.usage.limit_bytes;
        let entry = self.entry(id);
        let held = entry.bytes.saturating_add(bytes);
        let uploaded = entry.upload_bytes.saturating_add(bytes);
        if entry.is_evicted {
            return Err(Refusal::Full);
        }
        let headroom = self.headroom(held, purpose);
        if held.saturating_add(BASE_BYTES + headroom) > limit {
            return Err(Refusal::TooLarge(held));
        }
        let is_slow = |since| now - since >= GRACE;
        if purpose == Purpose::Upload {
            // Here too, larger ones leave room for smaller ones.
            let share = limit / 4 - (4 * uploaded).min(limit / 16);
            if uploaded > share {
                return Err(Refusal::TooLarge(held));
            }
            while self.upload_bytes + bytes > share {
                self.evict_slowest(&[Wait::Upload], id, is_slow)?;
            }
        }
        self.make_room(
            bytes + headroom,
            &[Wait::Upload, Wait::Request],
            id,
            is_slow,
        )?;
        if self.usage.used_bytes + bytes > limit {
            return Err(Refusal::Full);
        }
        self.add(id, bytes, purpose);
        Ok(())
    }

    /// Counts memory that is allocated already. That cannot wait for a client to prove slow, so any
    /// that is waited for may be evicted, and failing that the account itself.
    pub fn record(&mut self, id: AccountId, bytes: usize, purpose: Purpose) {
        self.add(id, bytes, purpose);
        let held = self.entry(id).bytes;
        let headroom = self.headroom(held, purpose).min(CONNECTION_HEADROOM);
        let kinds = [Wait::Upload, Wait::Request, Wait::Memory];
        if self.make_room(headroom, &kinds, id, |_| true).is_err() {
            self.evict(id);
        }
    }

    fn add(&mut self, id: AccountId, bytes: usize, purpose: Purpose) {
        self.usage.used_bytes += bytes;
        let entry = self.entry(id);
        entry.bytes += bytes;
        if entry.is_evicted {
            self.leaving_bytes += bytes;
        } else if purpose == Purpose::Upload {
            entry.upload_bytes += bytes;
            self.upload_bytes += bytes;
        }
    }

    pub fn give_back(&mut self, id: AccountId, bytes: usize, purpose: Purpose) {
        self.usage.used_bytes -= bytes;
        self.usage.freed_bytes = self.usage.freed_bytes.wrapping_add(bytes as u64);
        let entry = self.entry(id);
        entry.bytes -= bytes;
        if entry.is_evicted {
            self.leaving_bytes -= bytes;
        } else if purpose == Purpose::Upload {
            entry.upload_bytes -= bytes;
            self.upload_bytes -= bytes;
        }
    }

    /// Replies go last, since work has been spent on them.
    fn make_room(
        &mut self,
        bytes: usize,
        kinds: &[Wait],
        asker: AccountId,
        is_slow: impl Fn(Instant) -> bool,
    ) -> Result<(), Refusal> {
        while self.usage.used_bytes - self.leaving_bytes + bytes > self.usage.limit_bytes {
            self.evict_slowest(kinds, asker, &is_slow)
                .or_else(|_| self.evict_slowest(&[Wait::Read], asker, &is_slow))?;
        }
        Ok(())
    }

    fn evict_slowest(
        &mut self,
        kinds: &[Wait],
        asker: AccountId,
        is_slow: impl Fn(Instant) -> bool,
    ) -> Result<(), Refusal> {
        let longest_wait = |kind: &Wait| {
            let mut waiting = self.waiting[*kind as usize].iter().copied();
            waiting.find(|(_, id)| *id != asker)
        };
        let longest = kinds.iter().filter_map(longest_wait).min();
        let (_, slowest) = longest
            .filter(|(since, _)| is_slow(*since))
            .ok_or(Refusal::Full)?;
        self.evict(slowest);
        Ok(())
    }

    fn evict(&mut self, id: AccountId) {
        self.set_wait(id, None);
        let entry = self.entry(id);
        if std::mem::replace(&mut entry.is_evicted, true) {
            return;
        }
        entry.eviction.notify_one();
        let (bytes, upload_bytes) = (entry.bytes, entry.upload_bytes);
        self.leaving_bytes += bytes;
        self.upload_bytes -= upload_bytes;
        self.usage.evictions += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_accounts_leave_room_for_small_ones() {
        let (mut ledger, now) = (Ledger::new(1024 * MIB), Instant::now());
        let mut take = |bytes| {
            let (id, _) = ledger.open();
            ledger.take(id, bytes, Purpose::Work, now)
        };
        assert_eq!(take(1000 * MIB), Err(Refusal::TooLarge(1000 * MIB)));
        for bytes in [100 * MIB, 10 * MIB, MIB, MIB / 10] {
            assert_eq!(take(bytes), Ok(()));
            while take(bytes).is_ok() {}
        }
        assert!(ledger.usage.used_bytes <= 1024 * MIB);
    }

    #[test]
    fn uploads_get_a_quarter_and_large_ones_leave_room_for_small_ones() {
        let (mut ledger, now) = (Ledger::new(1024 * MIB), Instant::now());
        let mut take = |bytes| {
            let (id, _) = ledger.open();
            ledger.take(id, bytes, Purpose::Upload, now).is_ok()
        };
        assert_eq!((0..1000).filter(|_| take(MIB)).count(), 252);
        assert!(take(MIB / 2));
    }

    #[test]
    fn only_a_client_that_has_been_slow_for_a_while_is_evicted() {
        let (mut ledger, start) = (Ledger::new(1024 * MIB), Instant::now());
        let [busy, reader, new] = [(); 3].map(|()| ledger.open().0);
        for id in [busy, reader] {
            ledger.take(id, 400 * MIB, Purpose::Work, start).unwrap();
        }
        ledger.set_wait(reader, Some((Wait::Read, start)));
        for (now, evictions) in [(start, 0), (start + GRACE, 1), (start + 2 * GRACE, 1)] {
            let taken = ledger.take(new, 400 * MIB, Purpose::Work, now);
            assert_eq!(taken, Err(Refusal::Full));
            assert_eq!(ledger.usage.evictions, evictions);
        }
        ledger.give_back(reader, 400 * MIB, Purpose::Work);
        assert_eq!(ledger.take(new, 400 * MIB, Purpose::Work, start), Ok(()));
    }
}
