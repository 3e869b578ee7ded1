//! Moves blocks between the host and GPUs, with the KV of the sequences that are running.

use std::time::{Duration, Instant};

use jitllm_cpu::KERNEL_VERSION;
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::worker::{Failure, Move};
use jitllm_sys::mapping::Mapping;

use super::Engine;
use crate::model::Batch;
use crate::pace::Pace;
use crate::placement::Wish;
use crate::sampler::Pick;
use crate::{Error, progress};

/// The pause between looks, while `-require-gpu` waits for other models to fall idle.
const WAITING_PAUSE: Duration = Duration::from_millis(50);

/// The pages that sequences hold, while they are between two layouts.
#[derive(Default)]
struct Luggage {
    pages: Option<Mapping>,
    reserved: u64,
}

impl Engine {
    pub(super) fn place(&mut self, Move { place, insist }: Move) -> Result<(), Error> {
        self.placer
            .set_wish(progress::excused(progress::DRIVER_PATIENCE, || {
                Wish::surveyed(place.unwrap_or_default())
            })?);
        // Idle models give way only to one that is busy.
        self.model
            .frames()
            .set_demand(self.scheduler.demand().max(insist.into()));
        self.reconsider()
    }

    pub(super) fn reclaim_devices(&mut self) -> Result<(), Error> {
        self.placer.retry_failed_devices()?;
        if self.placer.may_gain(self.store.site.layout()) {
            self.reconsider()
        } else {
            Ok(())
        }
    }

    fn needed_pages(&self) -> usize {
        self.scheduler.pages_in_demand().min(self.growth.most_pages)
    }

    /// Moves blocks if the pager has more room or less.
    pub(super) fn reconsider(&mut self) -> Result<(), Error> {
        self.move_blocks(false)
    }

    /// Gives a failed device's blocks to the others and the host. Running sequences compute their KV again.
    pub(super) fn fall_back(&mut self, error: Error) -> Result<(), Error> {
        self.placer.learn_from(error, self.store.site.layout())?;
        self.scheduler.drop_pages(&mut self.store);
        self.move_blocks(true)
    }

    pub(super) fn move_blocks(&mut self, must: bool) -> Result<(), Error> {
        progress::excused(progress::DRIVER_PATIENCE, || self.rearrange(must))
    }

    fn rearrange(&mut self, mut must: bool) -> Result<(), Error> {
        let mut luggage = None;
        let needed_pages = self.needed_pages();
        loop {
            let layout = self.placer.reserve_layout(
                &mut self.pager,
                self.store.site.layout(),
                needed_pages,
            )?;
            if !must && layout == *self.store.site.layout() {
                self.placer.settle(&mut self.pager, &layout)?;
                break;
            }
            let packed = match &mut luggage {
                Some(packed) => packed,
                None => luggage.insert(self.pack()?),
            };
            let arranged = self.store.site.arrange(layout.clone(), self.model.source());
            let settled = arranged.and_then(|()| self.placer.settle(&mut self.pager, &layout));
            match settled
                .and_then(|()| self.measure_pace())
                .and_then(|()| self.unpack(packed))
            {
                Ok(()) => break,
                Err(error) => self.placer.learn_from(error, &layout)?,
            }
            must = true;
        }
        if let Some(Luggage {
            pages,
            mut reserved,
        }) = luggage
        {
            drop(pages);
            self.pager.resize(&mut reserved, 0)?;
            self.scheduler
                .add_pages(usize::from(self.scheduler.total_pages() == 0));
            self.open_disk_cache();
            self.growth.refusal = None;
        }
        self.blocks = self.placer.blocks(self.store.site.layout(), needed_pages);
        Ok(())
    }

    /// Cached pages are left behind, since they are from another arithmetic. Where the host has no room for the
    /// held ones, or a device has lost them, their sequences start again from their tokens.
    fn pack(&mut self) -> Result<Luggage, Error> {
        let held = self.scheduler.keep_held_pages();
        let page_bytes = self.store.site.page_bytes();
        let mut luggage = Luggage::default();
        if self
            .pager
            .resize(&mut luggage.reserved, (held.len() * page_bytes) as u64)?
            && let Ok(mut pages) = Mapping::anonymous(held.len() * page_bytes)
        {
            let mut places = held.iter().zip(pages.chunks_exact_mut(page_bytes));
            let is_whole =
                places.all(|(page, place)| self.store.site.read_page(*page, place).is_ok());
            luggage.pages = is_whole.then_some(pages);
        }
        if luggage.pages.is_none() {
            self.scheduler.drop_pages(&mut self.store);
        }
        self.store.site.memory.release_after(0);
        self.pager.resize(&mut self.growth.reserved, 0)?;
        Ok(luggage)
    }

    fn unpack(&mut self, luggage: &Luggage) -> Result<(), Error> {
        let site = &mut self.store.site;
        let count = self.scheduler.total_pages();
        // The first page is part of the fixed reservation.
        let bytes = count.saturating_sub(1) * site.host_page_bytes();
        if !self.pager.resize(&mut self.growth.reserved, bytes as u64)? {
            self.scheduler.drop_pages(&mut self.store);
            return Ok(());
        }
        let page_bytes = site.page_bytes();
        let pages = luggage
            .pages
            .iter()
            .flat_map(|pages| pages.chunks_exact(page_bytes))
            .take(count);
        (0..)
            .zip(pages)
            .try_for_each(|(page, contents)| site.write_page(page, contents))
    }

    /// This overwrites page 0.
    fn measure_pace(&mut self) -> Result<(), Error> {
        let mut time_step = |tokens: usize| {
            let mut batch = Batch::default();
            let stopwatch = self.model.frames().stopwatch();
            batch.push(&vec![0; tokens], 0, &[0], Some(Pick::GREEDY));
            self.model
                .forward(&batch, &mut self.store.site)
                .map(|_| self.model.frames().lap(stopwatch))
        };
        let tokens = self.scheduler.step_tokens().min(PAGE_TOKENS / 2);
        let many = time_step(tokens)?;
        self.pace = Pace::new(self.load.itl_target_seconds, time_step(1)?, tokens, many);
        Ok(())
    }

    fn open_disk_cache(&mut self) {
        let cpu = self.model.cpu().name();
        let site = self.store.site.arithmetic();
        let arithmetic_id = format!(
            "{KERNEL_VERSION} {cpu} {site} {} {}",
            self.load.digest, self.model.has_long_rope
        );
        self.store.disk = None;
        match super::load::open_disk_cache(&self.load, &arithmetic_id, self.store.site.page_bytes())
        {
            Ok(disk) => self.store.disk = disk,
            Err(error) => tracing::warn!("{error}"),
        }
    }

    /// Under `-require-gpu` with blocks on the host, pauses and looks again. False once waiting is of no use.
    pub(super) fn wait_for_devices(&mut self) -> Result<bool, Error> {
        let since = *self.short_since.get_or_insert_with(Instant::now);
        let needed_pages = self.needed_pages();
        let is_hopeful = since.elapsed() < self.growth.patience
            && self
                .placer
                .waits_for_others(&mut self.pager, needed_pages)?;
        if is_hopeful {
            std::thread::sleep(WAITING_PAUSE);
        }
        self.reconsider()?;
        Ok(is_hopeful || !self.placer.forbids(self.store.site.layout()))
    }

    /// Whether a step may run. If none ever may, the sequences fail.
    pub(super) fn may_compute(&mut self) -> Result<bool, Error> {
        if !self.placer.forbids(self.store.site.layout()) {
            self.short_since = None;
            return Ok(true);
        } else if !self.wait_for_devices()? {
            self.short_since = None;
            self.scheduler.fail_all(Failure::NoDevice, &mut self.store);
        }
        Ok(false)
    }

    /// Enlarges the devices' pools towards `wanted` pages. For `vital` ones, blocks make room.
    pub(super) fn grow_device_pools(
        &mut self,
        [wanted, needed, vital]: [usize; 3],
    ) -> Result<(), Error> {
        let layout = self.store.site.layout().clone();
        // Growing copies the pool, so it doubles.
        let wanted = wanted.max(2 * layout.pages).min(self.growth.most_pages);
        let needed = if needed > layout.pages {
            needed.max(layout.pages / 4 * 5).min(wanted)
        } else {
            0
        };
        let pages = self
            .placer
            .reserve_pages(&mut self.pager, &layout, needed, wanted)?;
        if pages < vital || self.placer.must_shrink(&layout) {
            return self.reconsider();
        } else if pages > layout.pages {
            if let Err(error) = self.store.site.grow_device_pools(pages) {
                return self.fall_back(error);
            }
            self.blocks = self.placer.blocks(self.store.site.layout(), pages);
        }
        self.placer
            .settle(&mut self.pager, self.store.site.layout())
    }
}
