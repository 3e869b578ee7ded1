//! What becomes of pages and sequences when blocks move.

use jitllm_proto::worker::{Event, Failure, event::Kind};

use super::{Pages, Scheduler, Sequence, Store};

impl Scheduler {
    /// The smallest pool that keeps what is held, and in which every sequence could run alone.
    pub fn pages_in_demand(&self) -> usize {
        let largest = self
            .running
            .iter()
            .chain(self.waiting.values())
            .map(Sequence::pages_needed)
            .max();
        largest
            .unwrap_or(0)
            .max(self.pages.total() - self.pages.available())
    }

    /// Cuts the pool down to the pages that sequences hold. Returns the number that each had before.
    pub fn keep_held_pages(&mut self) -> Vec<u32> {
        self.running
            .iter_mut()
            .for_each(|sequence| sequence.has_moved = true);
        let (pages, old) =
            Pages::of_chains(self.running.iter_mut().map(|sequence| &mut sequence.pages));
        self.pages = pages;
        old
    }

    /// Empties the pool, whose contents are lost.
    pub fn drop_pages(&mut self, store: &mut impl Store) {
        self.keep_held_pages();
        (0..self.running.len())
            .rev()
            .for_each(|index| self.preempt(index, store));
        self.pages = Pages::default();
    }

    pub fn fail_all(&mut self, failure: Failure, store: &mut impl Store) {
        let running: Vec<_> = (0..self.running.len())
            .rev()
            .map(|index| self.retire(index, store))
            .collect();
        let all = running
            .into_iter()
            .chain(std::mem::take(&mut self.waiting).into_values());
        self.events.extend(all.map(|sequence| Event {
            sequence: sequence.id,
            kind: Some(Kind::Failed(failure.into())),
        }));
    }
}
