//! Encodes the tiles that prompts wait for, between steps, in memory that is reserved only then.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_container::{ModelFile, Tensor};
use jitllm_model::{BackendError, ModelSpec, Program, Tile, TowerSpec};
use jitllm_planner::TowerPlan;

use super::Engine;
use super::step::STARVED_PAUSE;
use crate::Error;
use crate::cache::Shortage;
use crate::progress::{self, DRIVER_PATIENCE};
use crate::runner::tensors_of;
use crate::scheduler::{Failure, TileRules};
use crate::vision::{EmbeddingCache, Encoding, PageFetch, PieceCosts, TileKey, Tower};

/// With no stream to keep smooth, the engine still looks for commands this often.
const UNDISTURBED: Duration = Duration::from_millis(50);
/// Embeddings that no sequence needs take at most this share of the budget, and this much.
const CACHE_SHARE: u64 = 32;
const MAX_CACHE_BYTES: u64 = 256 << 20;

/// All that a model that can see has beyond one that cannot.
pub struct Images {
    spec: ModelSpec,
    tower_spec: TowerSpec,
    tensors: Vec<Tensor>,
    fetch: PageFetch,
    tower: Option<Tower>,
    encoding: Option<Encoding>,
    costs: PieceCosts,
    cache: EmbeddingCache,
    /// For the tower, the cache, and the embeddings that are being made.
    reserved_bytes: u64,
    /// Since when a tile has lacked memory, and whether it would even if other models left.
    starved_since: Option<Instant>,
    can_never_fit: bool,
    /// Until layers are next placed, the tower stays on the CPU.
    has_device_failed: bool,
}

pub(super) fn tile_rules(spec: &ModelSpec, program: &Program) -> TileRules {
    TileRules {
        token_side: spec
            .vision
            .as_ref()
            .map_or(0, |vision| vision.tower.token_side()),
        is_whole: spec.whole_tile_tokens() > 0,
        // A prediction head reads the final states, which only a step leaves.
        may_spread: !program.predicts(),
        has_axes: spec.ropes.iter().any(|rope| !rope.axes.is_empty()),
    }
}

impl Images {
    pub(super) fn of(file: &ModelFile) -> Option<Self> {
        let spec = file.spec();
        let tensors = tensors_of(&Program::of_tower(spec)?, file.tensors());
        Some(Self {
            tower_spec: spec.vision.as_ref()?.tower.clone(),
            fetch: PageFetch::of(&tensors),
            tensors,
            spec: spec.clone(),
            tower: None,
            encoding: None,
            costs: PieceCosts::default(),
            cache: EmbeddingCache::default(),
            reserved_bytes: 0,
            starved_since: None,
            can_never_fit: false,
            has_device_failed: false,
        })
    }

    fn is_on_device(&self) -> bool {
        self.tower.as_ref().is_some_and(|tower| tower.gpu.is_some())
    }

    fn held_bytes(&self) -> u64 {
        let tower = self.tower.as_ref().map_or(0, |tower| tower.plan.host_bytes);
        let encoding = self
            .encoding
            .as_ref()
            .map_or(0, |own| 4 * own.embeddings.len());
        tower + self.cache.bytes() + encoding as u64
    }

    fn close_tower(&mut self) {
        self.encoding = None;
        self.tower = None;
        self.fetch.start_over();
    }
}

impl Engine {
    /// Beside running streams, it takes only the time that is `spare`. False if no tile is awaited.
    pub(super) fn encode_tiles(&mut self, spare: Option<Duration>) -> Result<bool, Error> {
        let Some(mut images) = self.images.take() else {
            return Ok(false);
        };
        let awaited = self.choose_tile(&mut images);
        let result = awaited.as_ref().map_or(Ok(()), |(id, key, tile)| {
            let outcome = self.encode(&mut images, *id, (*key, tile), spare);
            outcome.or_else(|error| self.recover_tower(&mut images, *id, error))
        });
        self.images = Some(images);
        result.map(|()| awaited.is_some())
    }

    fn hand_out(&mut self, cache: &mut EmbeddingCache) {
        for (_, own) in self.scheduler.awaited_tiles() {
            own.embeddings = cache.get(own.key);
        }
    }

    /// Hands out what the cache has. Of the rest, a tile that is under way goes first.
    fn choose_tile(&mut self, images: &mut Images) -> Option<(u64, TileKey, Arc<Tile>)> {
        self.hand_out(&mut images.cache);
        let begun = images.encoding.as_ref().map(|encoding| encoding.key);
        let awaited = self.scheduler.awaited_tiles();
        let chosen = awaited.min_by_key(|(_, own)| Some(own.key) != begun);
        let chosen = chosen.map(|(id, own)| (id, own.key, own.tile.clone()));
        if chosen.as_ref().map(|(_, key, _)| *key) != begun {
            images.encoding = None;
        }
        chosen
    }

    fn encode(
        &mut self,
        images: &mut Images,
        id: u64,
        (key, tile): (TileKey, &Arc<Tile>),
        spare: Option<Duration>,
    ) -> Result<(), Error> {
        let began = Instant::now();
        if images.tower.is_none()
            && let Some(spare) = spare
            && !images.fetch.advance(self.runner.pages(), spare)
        {
            self.record_encoding(began.elapsed(), None, true);
            return Ok(());
        }
        if images.encoding.is_none() && !self.begin_encoding(images, key, tile)? {
            self.wait_for_memory(images, id, spare.is_none());
        }
        let (Some(encoding), Some(tower)) = (&mut images.encoding, &mut images.tower) else {
            return Ok(());
        };
        let adapter = tower.gpu.as_ref().map(|gpu| gpu.adapter().index);
        let time = spare.unwrap_or(UNDISTURBED).saturating_sub(began.elapsed());
        let parts = (&images.tower_spec, tower, &mut images.costs);
        encoding.advance(&mut self.runner, parts, time, spare.is_some())?;
        self.record_encoding(began.elapsed(), adapter, spare.is_some());
        if let Some(encoding) = images.encoding.take_if(|own| own.is_done()) {
            self.scheduler
                .note_encoded(id, encoding.began.elapsed().as_secs_f64());
            images.cache.insert(key, Arc::new(encoding.embeddings));
            self.hand_out(&mut images.cache);
            images.cache.shrink_to(self.most_cached_bytes());
        }
        Ok(())
    }

    /// Idle models leave meanwhile. The sequence fails once waiting is of no use.
    fn wait_for_memory(&mut self, images: &mut Images, id: u64, may_sleep: bool) {
        let since = images.starved_since.get_or_insert_with(Instant::now);
        if images.can_never_fit || jitllm_clock::awake_since(*since) > self.settings.patience {
            images.starved_since = None;
            self.scheduler
                .fail(id, Failure::NoImageMemory, &mut self.runner);
        } else if may_sleep {
            std::thread::sleep(STARVED_PAUSE);
            progress::mark();
        }
    }

    fn most_cached_bytes(&self) -> u64 {
        let is_on = self.scheduler.cache.reuses_prefixes();
        u64::from(is_on) * MAX_CACHE_BYTES.min(self.pager.budget / CACHE_SHARE)
    }

    /// False if there is no memory for it.
    fn begin_encoding(
        &mut self,
        images: &mut Images,
        key: TileKey,
        tile: &Arc<Tile>,
    ) -> Result<bool, Error> {
        let began = Instant::now();
        let patches: usize = tile.grid(images.tower_spec.patch_size).iter().product();
        let tokens = patches / images.tower_spec.patches_per_token();
        let len = tokens * images.spec.width * (1 + images.tower_spec.taps.len());
        let fits = |tower: &Tower| tower.plan.program.context >= patches;
        if !images.tower.as_ref().is_some_and(fits) {
            self.close_tower(images)?;
            self.open_tower(images, patches)?;
        }
        if !self.reserve_for_images(images, 4 * len as u64)? {
            self.close_tower(images)?;
        }
        let begin = |tower| Encoding::new(key, tile.clone(), &images.tower_spec, tower, len);
        images.encoding = images.tower.as_ref().map(begin);
        if let Some(encoding) = &mut images.encoding {
            encoding.began = began;
            images.starved_since = None;
        }
        Ok(images.encoding.is_some())
    }

    /// On a device that has layers and free room, or else on the CPU, if the host has room.
    fn open_tower(&mut self, images: &mut Images, patches: usize) -> Result<(), Error> {
        let (threads, budget) = (self.runner.cpu.thread_pool().threads(), self.pager.budget);
        let plan = |patches, on_gpu| TowerPlan::new(&images.spec, patches, threads, budget, on_gpu);
        let placement = self.runner.placement().clone();
        let may_use_device = !placement.stages.is_empty() && !images.has_device_failed;
        // Uploading takes long, so there is room for somewhat larger tiles too.
        let on_device = may_use_device
            .then(|| plan(patches.next_power_of_two(), true))
            .flatten();
        let adapter = match &on_device {
            Some(plan) => self.devices.reserve_tower(
                &mut self.pager,
                &placement,
                plan.device_bytes(&images.tensors),
            )?,
            None => None,
        };
        let Some(plan) = on_device
            .filter(|_| adapter.is_some())
            .or_else(|| plan(patches, false))
        else {
            return Ok(());
        };
        if self.reserve_for_images(images, plan.host_bytes)? {
            let open = || Tower::open(&self.runner, plan, &images.tensors, adapter);
            images.tower = Some(progress::while_waiting(DRIVER_PATIENCE, open)?);
            images.costs = PieceCosts::default();
        }
        Ok(())
    }

    /// Reserves what is held and `more`, if need be at the cache's cost.
    fn reserve_for_images(&mut self, images: &mut Images, more: u64) -> Result<bool, Error> {
        images.cache.shrink_to(self.most_cached_bytes());
        let bytes = images.held_bytes() + more;
        if self.pager.resize(&mut images.reserved_bytes, bytes)? {
            return Ok(true);
        }
        images.cache.shrink_to(0);
        let missing = (images.held_bytes() + more).saturating_sub(images.reserved_bytes);
        if missing == 0 {
            return Ok(true);
        }
        let all = Shortage {
            wanted: 1,
            needed: 1,
            required: 1,
        };
        let grant = self.pager.reserve_blocks(missing, all)?;
        images.reserved_bytes += missing * grant.blocks as u64;
        images.can_never_fit = grant.can_never_fit;
        Ok(grant.blocks > 0)
    }

    fn close_tower(&mut self, images: &mut Images) -> Result<(), Error> {
        images.close_tower();
        if self.devices.tower.take().is_some() {
            self.devices
                .commit(&mut self.pager, self.runner.placement())?;
        }
        Ok(())
    }

    fn recover_tower(&mut self, images: &mut Images, id: u64, error: Error) -> Result<(), Error> {
        match error {
            Error::Weights(BackendError::WeightsUnreadable(why)) => {
                self.scheduler
                    .fail(id, Failure::Unreadable(why), &mut self.runner);
            }
            Error::Device { adapter, error, .. } => {
                tracing::warn!(
                    "vulkan:{adapter} failed on an image, so the CPU encodes images: {error}"
                );
                images.has_device_failed = true;
                self.devices.fallbacks += 1;
            }
            error => return Err(error),
        }
        self.close_tower(images)
    }

    /// Layers and their KV come first, so the tower leaves its device before they are placed.
    pub(super) fn take_tower_off_device(&mut self) {
        self.devices.tower = None;
        if let Some(images) = &mut self.images {
            images.has_device_failed = false;
            if images.is_on_device() {
                images.close_tower();
            }
        }
    }

    /// Call it when there is no work. It gives back what is quick to set up again.
    pub(super) fn trim_images(&mut self) -> Result<(), Error> {
        let Some(mut images) = self.images.take() else {
            return Ok(());
        };
        let is_contested = self.runner.pages().memory_is_contested();
        images.encoding = None;
        images.starved_since = None;
        if is_contested {
            images.cache.shrink_to(0);
        }
        if !images.is_on_device() {
            self.close_tower(&mut images)?;
        }
        self.reserve_for_images(&mut images, 0)?;
        self.images = Some(images);
        Ok(())
    }
}
