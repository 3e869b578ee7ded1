//! The memory of the KV pages, with the disk cache behind it.

use std::time::{Duration, Instant};

use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_sys::mapping::Mapping;

use crate::disk_cache::DiskCache;
use crate::scheduler::{Restored, Store};

pub struct KvStore {
    /// Address space for the whole pool. A page is touched only after the pager has granted it.
    pub memory: Mapping,
    pub page_bytes: usize,
    pub disk: Option<DiskCache>,
    /// How much longer this step may read the disk, so that running streams go on.
    pub read_time_left: Duration,
}

impl KvStore {
    fn range(&self, page: u32) -> std::ops::Range<usize> {
        page as usize * self.page_bytes..(page as usize + 1) * self.page_bytes
    }
}

impl Store for KvStore {
    fn copy(&mut self, from: u32, to: u32) {
        let (from, to) = (self.range(from), self.range(to));
        self.memory.copy_within(from, to.start);
    }

    fn restore(&mut self, page: u32, tokens: &[u32], have: usize) -> Restored {
        let range = self.range(page);
        match &mut self.disk {
            None => Restored::Miss,
            Some(_) if self.read_time_left.is_zero() => Restored::Later,
            Some(disk) => {
                let began = Instant::now();
                let covered = disk.read(tokens, have, &mut self.memory[range]);
                self.read_time_left = self.read_time_left.saturating_sub(began.elapsed());
                covered.map_or(Restored::Miss, Restored::UpTo)
            }
        }
    }

    fn save(&mut self, page: u32, tokens: &[u32]) {
        if let Some(disk) = &self.disk {
            disk.write(tokens, &self.memory[self.range(page)]);
        }
    }

    fn refresh(&mut self, pages: &[u32], tokens: &[u32]) {
        let Some(disk) = &self.disk else { return };
        // Pages that are reused from memory are never computed again, so nothing else would bring them back.
        if disk.take_loss() {
            let full = (PAGE_TOKENS..=tokens.len()).step_by(PAGE_TOKENS).zip(pages);
            let mut lost = full.filter(|(end, _)| !disk.has(&tokens[..*end]));
            lost.all(|(end, page)| disk.write(&tokens[..end], &self.memory[self.range(*page)]));
        }
        disk.refresh(tokens);
    }
}
