//! Moves layers between the host and GPUs, with the KV of the sequences that are running.

use std::time::{Duration, Instant};

use jitllm_model::{BLOCK_TOKENS, Batch, GroupBlock, SampleRequest};
use jitllm_planner::{DeviceSettings, Placement};
use jitllm_sys::mapping::Mapping;

use super::Engine;

use crate::progress::{self, DRIVER_PATIENCE};
use crate::runner::DiskTier;
use crate::scheduler::Failure;
use crate::step_cost::{StepCosts, StepTime};
use crate::{Error, devices};

/// The pause between queries, while `-require-gpu` waits for other models to fall idle.
const WAITING_PAUSE: Duration = Duration::from_millis(50);

/// The KV blocks that sequences hold, in host memory while they are between two placements.
#[derive(Default)]
struct SavedBlocks {
    /// The group of each, and their contents end to end. `None` if they could not be saved.
    contents: Option<(Vec<usize>, Mapping)>,
    reserved_bytes: u64,
}

impl Engine {
    pub(super) fn place_first(&mut self) -> Result<(), Error> {
        self.move_layers(true)?;
        while self.is_forbidden() {
            if !self.wait_for_devices()? {
                return Err(Error::NoDevice(
                    self.placement.note.take().unwrap_or_default(),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn change_devices(&mut self, settings: DeviceSettings) -> Result<(), Error> {
        let selection = progress::while_waiting(DRIVER_PATIENCE, || devices::select(settings));
        self.devices.set_selection(selection);

        self.reconsider()
    }

    pub(super) fn reclaim_devices(&mut self) -> Result<(), Error> {
        self.devices.retry_failed_devices();
        if self.devices.placer.may_gain(self.runner.placement()) {
            self.reconsider()?;
        }
        Ok(())
    }

    /// Moves layers if the pager has more memory for them, or less.
    pub(super) fn reconsider(&mut self) -> Result<(), Error> {
        self.move_layers(false)
    }

    /// Gives a failed device's layers to the others and the host. Running sequences compute their
    /// KV again. An error that is not a device's is returned.
    pub(super) fn fall_back(&mut self, error: Error) -> Result<(), Error> {
        self.devices.note_failure(error, self.runner.placement())?;
        self.scheduler.lose_state(&mut self.runner);
        self.move_layers(true)
    }

    /// Whether `-require-gpu` lets a step run. If it never will, the sequences fail.
    pub(super) fn may_compute(&mut self) -> Result<bool, Error> {
        if !self.is_forbidden() {
            self.short_since = None;
            return Ok(true);
        }
        if !self.wait_for_devices()? {
            self.short_since = None;
            self.scheduler
                .fail_all(&Failure::NoDevice, &mut self.runner);
        }
        Ok(false)
    }

    fn is_forbidden(&self) -> bool {
        self.devices.placer.forbids(self.runner.placement())
    }

    /// Pauses, and tries for the GPUs again. False once waiting is of no use.
    fn wait_for_devices(&mut self) -> Result<bool, Error> {
        let since = *self.short_since.get_or_insert_with(Instant::now);
        let needed_blocks = self.needed_blocks();
        let is_hopeful = jitllm_clock::awake_since(since) < self.settings.patience
            && self
                .devices
                .waits_for_others(&mut self.pager, needed_blocks)?;
        if is_hopeful {
            std::thread::sleep(WAITING_PAUSE);
        }
        self.reconsider()?;
        Ok(is_hopeful || !self.is_forbidden())
    }

    fn needed_blocks(&self) -> usize {
        self.scheduler
            .cache
            .least_blocks(self.scheduler.longest())
            .min(self.growth.most_blocks)
    }

    /// With `must`, the backends are set up anew even for the same placement.
    fn move_layers(&mut self, must: bool) -> Result<(), Error> {
        self.take_tower_off_device();
        self.drop_spread_chunk()?;
        progress::while_waiting(DRIVER_PATIENCE, || {
            let needed_blocks = self.needed_blocks();
            let placement = self.reserve_placement(needed_blocks)?;
            if must || placement != *self.runner.placement() {
                self.move_to(placement, needed_blocks)?;
            } else {
                self.devices.commit(&mut self.pager, &placement)?;
            }
            self.placement = self
                .devices
                .placer
                .report(self.runner.placement(), needed_blocks);
            Ok(())
        })
    }

    fn reserve_placement(&mut self, needed_blocks: usize) -> Result<Placement, Error> {
        self.devices
            .reserve_placement(&mut self.pager, self.runner.placement(), needed_blocks)
    }

    /// Each time that a device fails, it goes on to a placement that asks less of that device.
    fn move_to(&mut self, mut placement: Placement, needed_blocks: usize) -> Result<(), Error> {
        let mut saved = self.save_blocks()?;
        while let Err(error) = self.try_placement(&placement, &saved) {
            self.devices.note_failure(error, &placement)?;
            placement = self.reserve_placement(needed_blocks)?;
        }
        saved.contents = None;
        self.pager.resize(&mut saved.reserved_bytes, 0)?;
        let cache = &mut self.scheduler.cache;
        cache.grow(
            self.growth
                .first_blocks
                .saturating_sub(cache.total_blocks()),
        );
        self.growth.refusal = None;
        self.open_disk_cache();
        self.sign_catalog();
        Ok(())
    }

    fn try_placement(&mut self, placement: &Placement, saved: &SavedBlocks) -> Result<(), Error> {
        self.runner.set_placement(placement.clone())?;
        self.devices.commit(&mut self.pager, placement)?;
        self.measure_costs()?;
        self.restore_blocks(saved)
    }

    /// Cached blocks are left behind, since they are from another arithmetic. If the host has no
    /// room for the held ones, or a device has lost them, their sequences start from their tokens.
    fn save_blocks(&mut self) -> Result<SavedBlocks, Error> {
        let held = self.scheduler.cache.keep_only_held();
        let block_bytes = self.runner.program.kv.whole_block().block_bytes();
        let mut saved = SavedBlocks::default();
        if self
            .pager
            .resize(&mut saved.reserved_bytes, (held.len() * block_bytes) as u64)?
            && let Ok(mut memory) = Mapping::anonymous(held.len() * block_bytes)
        {
            let mut places = held.iter().zip(memory.chunks_exact_mut(block_bytes));
            if places.all(|(block, place)| self.runner.read_blocks(&[*block], place).is_ok()) {
                saved.contents = Some((held.iter().map(|block| block.group).collect(), memory));
            }
        }
        if saved.contents.is_none() {
            self.scheduler.lose_state(&mut self.runner);
        }
        self.runner.cpu.free_blocks_after(0);
        self.pager.resize(&mut self.growth.reserved_bytes, 0)?;
        Ok(saved)
    }

    fn restore_blocks(&mut self, saved: &SavedBlocks) -> Result<(), Error> {
        let count = self.scheduler.cache.total_blocks();
        if !self.reserve_for_blocks(count)? {
            self.scheduler.lose_state(&mut self.runner);
            return Ok(());
        }
        let Some((groups, memory)) = &saved.contents else {
            return Ok(());
        };
        let block_bytes = self.runner.program.kv.whole_block().block_bytes();
        for (block, contents) in memory.chunks_exact(block_bytes).take(count).enumerate() {
            let place = GroupBlock {
                group: groups[block],
                block: block as u32,
            };
            self.runner.write_blocks(&[place], contents)?;
        }
        Ok(())
    }

    /// Makes a first estimate of what steps cost in this placement.
    fn measure_costs(&mut self) -> Result<(), Error> {
        let tokens = self.scheduler.limits.chunk_tokens.min(BLOCK_TOKENS / 2);
        let many = self.time_step(tokens)?;
        let one = self.time_step(1)?;
        self.costs = StepCosts::new(self.settings.itl_target_seconds, one, tokens, many);
        self.runner.gpu_times.clear();
        if let Some(speculator) = &mut self.drafting.speculator {
            speculator.start_over(&self.costs);
        }
        Ok(())
    }

    /// This overwrites the first blocks.
    fn time_step(&mut self, tokens: usize) -> Result<StepTime, Error> {
        let tables = self.runner.program.kv.trial_tables();
        let mut batch = Batch::default();
        batch.push(&vec![0; tokens], 0, &tables);
        batch.request(tokens - 1, SampleRequest::GREEDY);
        let stopwatch = self.runner.pages().stopwatch();
        self.runner.forward(&batch)?;
        Ok(self.runner.pages().lap(stopwatch))
    }

    /// A text that changes with anything that changes the bits of a KV block.
    pub(super) fn arithmetic_id(&self) -> String {
        format!("{} {}", self.runner.arithmetic_id(), self.settings.model_id)
    }

    fn open_disk_cache(&mut self) {
        self.runner.disk = None;
        let Some((folder, cap)) = &self.settings.disk_cache else {
            return;
        };
        let id = self.arithmetic_id();
        match DiskTier::open(folder, *cap, &id, &self.runner.program.kv) {
            Ok(tier) => self.runner.disk = Some(tier),
            Err(error) => tracing::warn!("{error}"),
        }
    }
}
