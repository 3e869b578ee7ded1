//! The KV pages, with the disk cache behind them.

use std::time::{Duration, Instant};

use jitllm_cpu::attention::PAGE_TOKENS;

use crate::disk_cache::DiskCache;
use crate::scheduler::{Prefix, Restored, Store};
use crate::site::Site;

/// A device that fails here is only a miss. The next step reports it.
pub struct KvStore {
    pub site: Site,
    pub disk: Option<DiskCache>,
    /// How much longer this step may read the disk, so that running streams go on.
    pub read_time_left: Duration,
    /// A page on its way to or from the disk.
    pub whole_page: Vec<u8>,
}

impl KvStore {
    /// False if the page was dropped.
    fn write(&mut self, page: u32, prefix: Prefix) -> bool {
        self.disk.as_ref().is_some_and(|disk| {
            self.site.read_page(page, &mut self.whole_page).is_ok()
                && disk.write(prefix, &self.whole_page)
        })
    }
}

impl Store for KvStore {
    fn copy(&mut self, from: u32, to: u32) {
        self.site.copy_page(from, to);
    }

    fn restore(&mut self, page: u32, prefix: Prefix, have: usize) -> Restored {
        match &mut self.disk {
            None => Restored::Miss,
            Some(_) if self.read_time_left.is_zero() => Restored::Later,
            Some(disk) => {
                let began = Instant::now();
                let covered = disk.read(prefix, have, &mut self.whole_page);
                let covered =
                    covered.filter(|_| self.site.write_page(page, &self.whole_page).is_ok());
                crate::progress::mark();
                self.read_time_left = self.read_time_left.saturating_sub(began.elapsed());
                covered.map_or(Restored::Miss, Restored::UpTo)
            }
        }
    }

    fn save(&mut self, page: u32, prefix: Prefix) {
        self.write(page, prefix);
    }

    fn refresh(&mut self, pages: &[u32], prefix: Prefix) {
        // Pages that are reused from memory are never computed again, so nothing else would bring them back.
        if self.disk.as_ref().is_some_and(DiskCache::take_loss) {
            (PAGE_TOKENS..=prefix.tokens.len())
                .step_by(PAGE_TOKENS)
                .zip(pages)
                .all(|(end, page)| {
                    self.disk
                        .as_ref()
                        .is_some_and(|disk| disk.has(prefix.first(end)))
                        || self.write(*page, prefix.first(end))
                });
        }
        self.disk.iter().for_each(|disk| disk.refresh(prefix));
    }
}
