//! Agrees with the pager on how much of each GPU this model has.

mod explain;
mod plan;
mod setbacks;
mod wish;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

pub use explain::foresee;
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_devices::{Adapter, Candidate};
use jitllm_gpu::Footprint;
use jitllm_proto::pager::{CommitDevicesRequest, DeviceReservation, DeviceView, Room};
use plan::{ATTAINABLE, FREE, Offer, Planner};
use setbacks::{FIRST_RETRY, Setback};
pub use wish::Wish;

use crate::Error;
use crate::pager::PagerSession;
use crate::site::{Layout, Part};

/// Unless `-kv-mem` says more, blocks are placed so as to leave room for this much KV. It is also the step in which
/// a longer sequence takes room from blocks, so that they do not move for every turn of a conversation.
const BASE_PAGES: usize = 4096 / PAGE_TOKENS;

pub struct Placer {
    footprint: Footprint,
    wish: Wish,
    /// The KV pool that blocks must leave room for.
    least_pages: usize,
    /// Whether the pager has yet to hear what the drivers said. Their figures include what is held at the time.
    is_fresh: bool,
    /// Whether blocks should be laid out anew, even if that gains none.
    is_changed: bool,
    offers: Vec<Offer>,
    setbacks: BTreeMap<usize, Setback>,
    /// When to try failed devices again, and how long to wait the next time.
    retry_at: Option<Instant>,
    retry_pause: Duration,
    /// The name of the adapter that had each number when this wish was made.
    names: BTreeMap<usize, String>,
    pub fallbacks: u64,
    /// Reserved from the host's budget for devices whose memory is the host's.
    shared_bytes: u64,
}

/// The KV that blocks leave room for. `stated_pages` is from `-kv-mem`.
pub fn least_pages(context: usize, stated_pages: Option<usize>) -> usize {
    stated_pages.unwrap_or(BASE_PAGES.min(context.div_ceil(PAGE_TOKENS)))
}

impl Placer {
    pub fn new(footprint: Footprint, wish: Wish, least_pages: usize) -> Self {
        Self {
            names: wish.names(),
            footprint,
            wish,
            least_pages,
            is_fresh: true,
            is_changed: true,
            offers: Vec::new(),
            setbacks: BTreeMap::new(),
            retry_at: None,
            retry_pause: FIRST_RETRY,
            fallbacks: 0,
            shared_bytes: 0,
        }
    }

    fn wanted_blocks(&self) -> usize {
        let asked = self
            .wish
            .place
            .gpu_layers
            .map_or(usize::MAX, |layers| layers as usize);
        if self.wish.uses_gpus {
            asked.min(self.footprint.layers())
        } else {
            0
        }
    }

    pub fn is_short(&self, layout: &Layout) -> bool {
        layout.device_blocks() < self.wanted_blocks()
    }

    pub fn may_gain(&self, layout: &Layout) -> bool {
        self.is_short(layout) && !self.wish.selection.candidates.is_empty()
    }

    /// Whether `-require-gpu` forbids computing like this.
    pub fn forbids(&self, layout: &Layout) -> bool {
        self.wish.place.require_gpu && self.is_short(layout)
    }

    fn adapter(&self, index: usize) -> Option<&Adapter> {
        self.wish
            .selection
            .candidates
            .iter()
            .map(|candidate| &candidate.adapter)
            .find(|adapter| adapter.index == index)
    }

    fn bytes(&self, part: &Part, layout: &Layout) -> u64 {
        self.footprint.bytes(part.layers.clone(), layout.pages)
    }

    fn holdings<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = (&'a Adapter, u64)> {
        layout
            .parts
            .iter()
            .filter_map(|part| Some((self.adapter(part.adapter)?, self.bytes(part, layout))))
    }

    fn by_key(&self, layout: &Layout) -> HashMap<String, u64> {
        self.holdings(layout)
            .map(|(adapter, bytes)| (adapter.key(), bytes))
            .collect()
    }

    fn bytes_on_host(&self, layout: &Layout) -> u64 {
        self.holdings(layout)
            .filter(|(adapter, _)| adapter.shares_host_memory())
            .map(|(_, bytes)| bytes)
            .sum()
    }

    fn offers(&self, rooms: &[Room]) -> Vec<Offer> {
        let offer = |(
            Candidate {
                adapter,
                stated_bytes,
            },
            room,
        ): (&Candidate, &Room)| {
            let ceiling = self
                .setbacks
                .get(&adapter.index)
                .map_or(u64::MAX, |setback| setback.ceiling);
            let ceiling = ceiling.min(stated_bytes.unwrap_or(u64::MAX));
            Offer {
                adapter: adapter.index,
                free_bytes: room.free_bytes.min(ceiling),
                attainable_bytes: room.attainable_bytes.min(ceiling),
                binding_bytes: adapter.binding_bytes,
            }
        };
        self.wish
            .selection
            .candidates
            .iter()
            .zip(rooms)
            .map(offer)
            .collect()
    }

    fn planner<'a>(&'a self, offers: &'a [Offer]) -> Planner<'a> {
        Planner {
            footprint: &self.footprint,
            offers,
            spread: self.wish.selection.spread,
        }
    }

    /// The pager then waits for [`Self::settle`].
    fn query_devices(&mut self, pager: &mut PagerSession) -> Result<(), Error> {
        let mut views = self.wish.views();
        let is_fresh = std::mem::take(&mut self.is_fresh);
        views
            .iter_mut()
            .for_each(|view| view.usable_bytes = view.usable_bytes.filter(|_| is_fresh));
        self.offers = self.offers(&pager.query_devices(views, false)?);
        Ok(())
    }

    /// Takes the room for a layout, or lowers the offers that turned out to be too high.
    fn reserve_devices(
        &mut self,
        pager: &mut PagerSession,
        layout: &Layout,
    ) -> Result<bool, Error> {
        let granted = pager.reserve_devices(self.by_key(layout))?;
        let shared = self.bytes_on_host(layout).max(self.shared_bytes);
        let has_host_room = pager.resize(&mut self.shared_bytes, shared)?;
        let limit = |(adapter, bytes): (&Adapter, u64)| {
            let mut limit = granted.get(&adapter.key()).copied().unwrap_or(0);
            if adapter.shares_host_memory() && !has_host_room {
                limit = limit.min(bytes / 8 * 7);
            }
            (limit < bytes).then_some((adapter.index, limit))
        };
        let limits: HashMap<_, _> = self.holdings(layout).filter_map(limit).collect();
        for offer in &mut self.offers {
            offer.attainable_bytes = offer
                .attainable_bytes
                .min(limits.get(&offer.adapter).copied().unwrap_or(u64::MAX));
            offer.free_bytes = offer.free_bytes.min(offer.attainable_bytes);
        }
        Ok(limits.is_empty())
    }

    /// The pool to leave room for, while sequences need `needed_pages`.
    fn pool_pages(&self, needed_pages: usize) -> usize {
        let bindable = |pages: &usize| {
            self.offers
                .iter()
                .all(|offer| self.footprint.binding_bytes(*pages) <= offer.binding_bytes)
        };
        let rounded = if needed_pages > self.least_pages {
            needed_pages.next_multiple_of(BASE_PAGES)
        } else {
            self.least_pages
        };
        let smaller = std::iter::successors(Some(rounded), |pages| Some(pages * 7 / 8));
        smaller
            .take_while(|pages| *pages > needed_pages)
            .find(bindable)
            .unwrap_or(needed_pages)
            .max(1)
    }

    /// Reserves the best layout that can be had, which is `current` unless another has more blocks.
    pub fn reserve_layout(
        &mut self,
        pager: &mut PagerSession,
        current: &Layout,
        needed_pages: usize,
    ) -> Result<Layout, Error> {
        self.query_devices(pager)?;
        loop {
            let planner = self.planner(&self.offers);
            let mut best = planner.plan(self.wanted_blocks(), self.pool_pages(needed_pages));
            let is_as_good = best.parts == current.parts
                || !self.is_changed && best.device_blocks() <= current.device_blocks();
            let holds_kv = current.parts.is_empty() || needed_pages <= current.pages;
            if is_as_good && holds_kv && planner.fits(&current.parts, current.pages, ATTAINABLE) {
                best = current.clone();
            }
            if self.reserve_devices(pager, &best)? {
                return Ok(best);
            }
        }
    }

    /// Reserves a larger pool beside the same blocks, and returns its size. Other models give way only for `needed`.
    pub fn reserve_pages(
        &mut self,
        pager: &mut PagerSession,
        current: &Layout,
        needed: usize,
        wanted: usize,
    ) -> Result<usize, Error> {
        self.query_devices(pager)?;
        loop {
            let planner = self.planner(&self.offers);
            let parts = current.parts.clone();
            let pages = planner
                .most_pages(&parts, wanted, FREE)
                .max(planner.most_pages(&parts, needed, ATTAINABLE));
            if pages <= current.pages || self.reserve_devices(pager, &Layout { parts, pages })? {
                return Ok(pages.max(current.pages));
            }
        }
    }

    /// Whether the layout that was last looked at is more than this model may keep.
    pub fn must_shrink(&self, layout: &Layout) -> bool {
        !self
            .planner(&self.offers)
            .fits(&layout.parts, layout.pages, ATTAINABLE)
    }

    /// Tells the pager what is held now.
    pub fn settle(&mut self, pager: &mut PagerSession, layout: &Layout) -> Result<(), Error> {
        let shared = self.bytes_on_host(layout);
        pager.resize(&mut self.shared_bytes, shared)?;
        self.is_changed = false;
        let bytes = self.by_key(layout);
        let mut grown_bytes = self.by_key(&Layout {
            pages: self.pool_pages(0),
            ..layout.clone()
        });
        grown_bytes
            .iter_mut()
            .for_each(|(key, least)| *least = bytes[key].saturating_sub(*least));
        pager.settle(CommitDevicesRequest {
            reservation: Some(DeviceReservation {
                session: pager.id,
                bytes,
            }),
            grown_bytes,
            host_blocks: (self.footprint.layers() - layout.device_blocks()) as u32,
            is_short: self.may_gain(layout),
            is_required: self.wish.place.require_gpu,
        })
    }

    /// Whether only other models, which may yet fall idle, keep blocks on the host.
    pub fn waits_for_others(
        &self,
        pager: &mut PagerSession,
        needed_pages: usize,
    ) -> Result<bool, Error> {
        let views = self.wish.views().into_iter().map(|view| DeviceView {
            usable_bytes: None,
            ..view
        });
        let offers = self.offers(&pager.query_devices(views.collect(), true)?);
        let best = self
            .planner(&offers)
            .plan(self.wanted_blocks(), self.pool_pages(needed_pages));
        Ok(!self.is_short(&best)
            && offers
                .iter()
                .any(|offer| offer.free_bytes < offer.attainable_bytes))
    }
}
