//! Keeps track of which huge pages of a mapped file have been made, and can make them ahead of use.
//!
//! In a virtual machine whose host has taken free memory back, one such page takes milliseconds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};

use crate::mapping::{HUGE_PAGE, Region};
use crate::numa::run_on;

pub(crate) struct HugePages {
    pages: Arc<Pages>,
    thread: Option<JoinHandle<()>>,
    /// The thread makes those before this offset.
    end: usize,
}

struct Pages {
    region: Arc<Region>,
    is_made: Vec<AtomicBool>,
    must_stop: AtomicBool,
}

fn pages_of(range: Range<usize>) -> Range<usize> {
    range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE)
}

impl Pages {
    /// It changes no contents, so two threads may do it at once.
    fn make(&self, page: usize) {
        if !self.is_made[page].load(Relaxed) {
            self.region.make_huge(page * HUGE_PAGE);
            self.is_made[page].store(true, Relaxed);
        }
    }
}

impl HugePages {
    pub fn new(region: Arc<Region>, len: usize) -> Self {
        let pages = Pages {
            region,
            is_made: pages_of(0..len).map(|_| false.into()).collect(),
            must_stop: false.into(),
        };
        Self {
            pages: Arc::new(pages),
            thread: None,
            end: 0,
        }
    }

    pub fn make(&self, range: Range<usize>) {
        pages_of(range).for_each(|page| self.pages.make(page));
    }

    /// Does nothing while the thread of an earlier call is still at work.
    pub fn make_ahead(&mut self, end: usize, cpus: &[usize]) {
        if end <= self.end || self.is_busy() {
            return;
        }
        let wanted = pages_of(std::mem::replace(&mut self.end, end)..end);
        let pages = self.pages.clone();
        let cpus = cpus.to_vec();
        let work = move || {
            if !cpus.is_empty() {
                run_on(&cpus);
            }
            let wanted = wanted.take_while(|_| !pages.must_stop.load(Relaxed));
            wanted.for_each(|page| pages.make(page));
        };
        self.thread = Builder::new().name("pages".into()).spawn(work).ok();
    }

    fn is_busy(&self) -> bool {
        let thread = self.thread.as_ref();
        thread.is_some_and(|thread| !thread.is_finished())
    }

    pub fn are_on_their_way(&self, range: Range<usize>) -> bool {
        self.is_busy() && pages_of(range).any(|page| !self.pages.is_made[page].load(Relaxed))
    }

    /// Call it before the memory from this offset on is freed.
    pub fn forget_from(&mut self, start: usize) {
        if let Some(thread) = self.thread.take() {
            self.pages.must_stop.store(true, Relaxed);
            let _ = thread.join();
            self.pages.must_stop.store(false, Relaxed);
        }
        self.end = 0;
        for is_made in &self.pages.is_made[start / HUGE_PAGE..] {
            is_made.store(false, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::MetadataExt;

    use crate::mapping::{HUGE_PAGE, Mapping, memory_file};

    #[test]
    fn preparing_ahead_keeps_the_contents_and_stops_for_a_release() {
        let file = File::from(memory_file("test").unwrap());
        let len = 32 * HUGE_PAGE;
        let mut mapping = Mapping::of_file(file.try_clone().unwrap().into(), len).unwrap();
        mapping[5] = 7;
        mapping.prepare_ahead(2 * HUGE_PAGE, &[]);
        while mapping.is_being_prepared(0..2 * HUGE_PAGE) {
            std::thread::yield_now();
        }
        assert_eq!(mapping[5], 7);
        assert!(file.metadata().unwrap().blocks() > 0);

        mapping.release_after(0);
        mapping.prepare_ahead(len, &[]);
        mapping.release_after(0);
        assert!(!mapping.is_being_prepared(0..len));
        assert_eq!(file.metadata().unwrap().blocks(), 0);
    }
}
