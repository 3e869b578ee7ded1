//! The size of the KV pool, which is reserved from the pager as it grows.

use std::time::{Duration, Instant};

use jitllm_paging::IDLE_KV_SHARE;
use jitllm_proto::pager::ReserveRequest;

use super::Engine;
use crate::Error;
use crate::scheduler::Shortage;

/// KV is reserved in steps of at least this, so that calls to the pager are rare.
const GROWTH_BYTES: u64 = 16 << 20;
/// How long a refusal by the pager is taken to hold.
const REFUSAL_HOLDS: Duration = Duration::from_millis(100);

pub struct Growth {
    pub most_pages: usize,
    /// For the host's part of every page but the first.
    pub reserved: u64,
    /// How long a sequence waits for other models to make room.
    pub patience: Duration,
    /// When the pager last gave less than was asked, and whether that was less than was needed too.
    pub refusal: Option<(Instant, bool)>,
    pub starved_since: Option<Instant>,
}

impl Engine {
    pub(super) fn grow_pool(&mut self) -> Result<(), Error> {
        let total = self.scheduler.total_pages();
        if total >= self.growth.most_pages {
            return Ok(());
        }
        let Shortage {
            wanted,
            needed,
            vital,
        } = self.scheduler.shortage();
        self.growth.starved_since = self.growth.starved_since.filter(|_| vital > 0);
        let holds = |(at, of_need): (Instant, bool)| {
            at.elapsed() < REFUSAL_HOLDS && (of_need || needed == 0)
        };
        if wanted == 0 || self.growth.refusal.is_some_and(holds) {
            return Ok(());
        }
        let layout = self.store.site.layout();
        let page_bytes = self.store.site.host_page_bytes();
        let most = if layout.parts.is_empty() {
            self.growth.most_pages
        } else {
            layout.pages.min(self.growth.most_pages)
        };
        let room = most - total;
        if room == 0 {
            self.grow_device_pools([wanted, needed, vital].map(|pages| total + pages))?;
            let layout = self.store.site.layout();
            let is_full = !layout.parts.is_empty() && layout.pages <= self.scheduler.total_pages();
            self.growth.refusal = is_full.then(|| (Instant::now(), needed > 0));
            return self.grow_pool();
        } else if page_bytes == 0 {
            self.scheduler.add_pages(room);
            return Ok(());
        }
        let step = GROWTH_BYTES.min(self.pager.budget / 64) as usize / page_bytes;
        let [units, needed_units, vital_units] =
            [wanted.max(step), needed, vital].map(|pages| pages.min(room) as u64);
        let request = ReserveRequest {
            session: 0,
            unit_bytes: page_bytes as u64,
            units,
            needed_units,
            vital_units,
        };
        let reply = self.pager.reserve(request)?;
        self.scheduler.add_pages(reply.units as usize);
        self.growth.reserved += reply.units * page_bytes as u64;
        self.growth.refusal =
            (reply.units < units).then(|| (Instant::now(), reply.units < needed_units));
        if reply.units >= vital_units {
            self.growth.starved_since = None;
        } else if reply.hopeless
            || self
                .growth
                .starved_since
                .get_or_insert_with(Instant::now)
                .elapsed()
                > self.growth.patience
        {
            self.scheduler.fail_largest();
        }
        Ok(())
    }

    /// Call it when there is no work.
    pub(super) fn trim_pool(&mut self) -> Result<(), Error> {
        let page_bytes = self.store.site.host_page_bytes();
        if self.model.frames().is_crowded()
            && let Some(further) =
                ((self.pager.budget / IDLE_KV_SHARE) as usize).checked_div(page_bytes)
            && self.scheduler.keep_pages(further + 1) > 0
        {
            self.store
                .site
                .memory
                .release_after((further + 1) * page_bytes);
            self.pager
                .resize(&mut self.growth.reserved, (further * page_bytes) as u64)?;
        }
        Ok(())
    }
}
