//! The memory of the KV pages, with the disk cache behind it.

use std::time::Instant;

use jitllm_sys::mapping::Mapping;

use crate::disk_cache::DiskCache;
use crate::scheduler::{Restored, Store};

pub struct KvStore {
    /// Address space for the whole pool. A page is touched only after the pager has granted it.
    pub memory: Mapping,
    pub page_bytes: usize,
    pub disk: Option<DiskCache>,
    /// When this step must stop reading the disk, so that running streams go on.
    pub read_until: Instant,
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
            Some(_) if Instant::now() > self.read_until => Restored::Later,
            Some(disk) => {
                disk.read(tokens, have, &mut self.memory[range]).map_or(Restored::Miss, Restored::UpTo)
            }
        }
    }

    fn save(&mut self, page: u32, tokens: &[u32]) {
        if let Some(disk) = &self.disk {
            disk.write(tokens, &self.memory[self.range(page)]);
        }
    }

    fn refresh(&mut self, tokens: &[u32]) {
        if let Some(disk) = &self.disk {
            disk.refresh(tokens);
        }
    }
}
