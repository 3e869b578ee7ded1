//! Agrees with the pager on how much of each GPU this model has.
//!
//! A worker queries the pager for the memory it could have, reserves what its placement takes,
//! moves its layers, and then commits what it really holds.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use jitllm_devices::{Adapter, Survey};
use jitllm_model::BackendError;
use jitllm_planner::{DeviceFailure, DeviceSelection, DeviceSettings, Placement, Placer};

use crate::Error;
use crate::pager::{DeviceCommit, DeviceQuery, PagerSession};

/// A device that has failed is tried again after this long, and after twice as long each further
/// time.
const FIRST_RETRY: Duration = Duration::from_secs(60);
const LAST_RETRY: Duration = Duration::from_secs(3600);

/// Asks the drivers which GPUs there are, if the settings want any.
pub fn select(settings: DeviceSettings) -> DeviceSelection {
    DeviceSelection::new(settings, || Survey::take(false))
}

pub struct DeviceManager {
    pub placer: Placer,
    /// How often layers have gone to the host because a device failed.
    pub fallbacks: u64,
    /// The adapter that holds a vision tower beside its layers, and the bytes of that.
    pub tower: Option<(usize, u64)>,
    /// Whether the pager has yet to hear the drivers' figures, which were true only when taken.
    has_fresh_survey: bool,
    /// Whether the settings have changed, so that layers move even if that gains none.
    has_new_settings: bool,
    retry_at: Option<Instant>,
    retry_pause: Duration,
    /// The name of the adapter that had each index when the settings were made.
    names: BTreeMap<usize, String>,
    /// Reserved from the host's budget for devices whose memory is the host's.
    shared_bytes: u64,
}

impl DeviceManager {
    pub fn new(placer: Placer) -> Self {
        Self {
            names: placer.selection.names(),
            placer,
            fallbacks: 0,
            tower: None,
            has_fresh_survey: true,
            has_new_settings: true,
            retry_at: None,
            retry_pause: FIRST_RETRY,
            shared_bytes: 0,
        }
    }

    /// Reserves the best placement that can be had, which is `current` unless another is better.
    pub fn reserve_placement(
        &mut self,
        pager: &mut PagerSession,
        current: &Placement,
        needed_blocks: usize,
    ) -> Result<Placement, Error> {
        self.query(pager)?;
        loop {
            let mut best = self.placer.best(needed_blocks);
            let gains_nothing = !self.has_new_settings && !self.placer.is_faster(&best, current);
            let is_as_good = best.stages == current.stages || gains_nothing;
            let holds_kv = current.stages.is_empty() || needed_blocks <= current.kv_blocks;
            if is_as_good && holds_kv && self.placer.fits(current) {
                best = current.clone();
            }
            if self.reserve(pager, &best)? {
                return Ok(best);
            }
        }
    }

    /// Reserves a larger KV pool beside the same layers, and returns its size. Other models give
    /// way only for `needed`.
    pub fn reserve_blocks(
        &mut self,
        pager: &mut PagerSession,
        current: &Placement,
        needed: usize,
        wanted: usize,
    ) -> Result<usize, Error> {
        self.query(pager)?;
        loop {
            let kv_blocks = self.placer.largest_pool(current, needed, wanted);
            if kv_blocks <= current.kv_blocks {
                return Ok(current.kv_blocks);
            }
            if self.reserve(
                pager,
                &Placement {
                    kv_blocks,
                    ..current.clone()
                },
            )? {
                return Ok(kv_blocks);
            }
        }
    }

    /// Reserves free memory on a device that has layers, and returns that adapter.
    pub fn reserve_tower(
        &mut self,
        pager: &mut PagerSession,
        placement: &Placement,
        bytes: u64,
    ) -> Result<Option<usize>, Error> {
        self.query(pager)?;
        self.tower = self
            .placer
            .adapter_with_room(placement, bytes)
            .map(|adapter| (adapter, bytes));
        if self.tower.is_some() && !self.reserve(pager, placement)? {
            self.tower = None;
        }
        self.commit(pager, placement)?;
        Ok(self.tower.map(|(adapter, _)| adapter))
    }

    /// Tells the pager what is held now. It waits for this after every query.
    pub fn commit(&mut self, pager: &mut PagerSession, placement: &Placement) -> Result<(), Error> {
        let shared = self.bytes_on_host(placement);
        pager.resize(&mut self.shared_bytes, shared)?;
        self.has_new_settings = false;
        let bytes = self.bytes_by_key(placement);
        let smallest = Placement {
            kv_blocks: self.placer.pool_blocks(0),
            ..placement.clone()
        };
        let mut grown_bytes = self.bytes_by_key(&smallest);
        for (key, least) in &mut grown_bytes {
            *least = bytes[key].saturating_sub(*least);
        }
        pager.commit_devices(DeviceCommit {
            bytes,
            grown_bytes,
            host_layers: self.placer.host_layers(placement),
            host_expert_layers: placement.host_expert_layers(),
            would_use_more: self.placer.may_gain(placement),
            is_required: self.placer.selection.settings.require_gpu,
        })
    }

    /// Whether only other models, which may yet fall idle, keep layers on the host.
    pub fn waits_for_others(
        &self,
        pager: &mut PagerSession,
        needed_blocks: usize,
    ) -> Result<bool, Error> {
        let memory =
            pager.query_devices(self.placer.selection.candidates(), DeviceQuery::DryRun)?;
        Ok(self.placer.is_blocked_by_others(&memory, needed_blocks))
    }

    /// Devices that have failed get another chance.
    pub fn set_selection(&mut self, selection: DeviceSelection) {
        self.has_new_settings = selection.settings != self.placer.selection.settings;
        self.has_fresh_survey = true;
        self.retry_at = None;
        self.placer.failures.clear();
        if self.has_new_settings {
            self.names.clear();
        }
        let names = selection.names();
        self.placer.selection = selection;
        for (index, name) in self.names.clone() {
            // Its index may have passed to another adapter, such as a software one.
            if names.get(&index) != Some(&name) {
                self.add_failure(
                    index,
                    DeviceFailure {
                        cause: format!("{name} has gone"),
                        ceiling: 0,
                    },
                );
            }
        }
        for (index, name) in names {
            self.names.entry(index).or_insert(name);
        }
    }

    pub fn retry_failed_devices(&mut self) {
        if self.retry_at.is_some_and(|at| at <= Instant::now()) {
            self.set_selection(select(self.placer.selection.settings.clone()));
        }
    }

    /// Notes a device's error, so that the next placement asks less of it. Any other is returned.
    pub fn note_failure(&mut self, error: Error, placement: &Placement) -> Result<(), Error> {
        let Error::Device {
            adapter,
            allocated,
            error,
        } = error
        else {
            return Err(error);
        };
        let planned = self
            .placer
            .device_bytes(placement)
            .find(|(each, _)| each.index == adapter);
        let ceiling = match error {
            // Uploads take some more for a while.
            BackendError::OutOfMemory => {
                planned.map_or(0, |(_, bytes)| bytes).min(allocated) / 8 * 7
            }
            _ => 0,
        };
        self.add_failure(
            adapter,
            DeviceFailure {
                cause: error.to_string(),
                ceiling,
            },
        );
        self.fallbacks += 1;
        Ok(())
    }

    fn add_failure(&mut self, adapter: usize, failure: DeviceFailure) {
        self.placer.failures.insert(adapter, failure);
        if self.retry_at.is_none() {
            self.retry_at = Some(Instant::now() + self.retry_pause);
            self.retry_pause = LAST_RETRY.min(2 * self.retry_pause);
        }
    }

    fn query(&mut self, pager: &mut PagerSession) -> Result<(), Error> {
        let query = if self.has_fresh_survey {
            DeviceQuery::WithSurvey
        } else {
            DeviceQuery::Again
        };
        self.has_fresh_survey = false;
        let memory = pager.query_devices(self.placer.selection.candidates(), query)?;
        self.placer.set_memory(&memory);
        if let Some((adapter, bytes)) = self.tower {
            self.placer.set_aside(adapter, bytes);
        }
        Ok(())
    }

    /// Takes the memory for a placement. If some was not granted, the placer learns that instead.
    fn reserve(&mut self, pager: &mut PagerSession, placement: &Placement) -> Result<bool, Error> {
        let granted = pager.reserve_devices(self.bytes_by_key(placement))?;
        let shared = self.bytes_on_host(placement).max(self.shared_bytes);
        let has_host_room = pager.resize(&mut self.shared_bytes, shared)?;
        let mut shortfalls = Vec::new();
        for (adapter, bytes) in self.device_bytes(placement) {
            let mut limit = granted.get(&adapter.key()).copied().unwrap_or(0);
            if adapter.shares_host_memory() && !has_host_room {
                limit = limit.min(bytes / 8 * 7);
            }
            if limit < bytes {
                shortfalls.push((adapter.index, limit));
            }
        }
        for (adapter, limit) in &shortfalls {
            self.placer.lower_memory(*adapter, *limit);
        }
        Ok(shortfalls.is_empty())
    }

    fn device_bytes<'a>(
        &'a self,
        placement: &'a Placement,
    ) -> impl Iterator<Item = (&'a Adapter, u64)> {
        self.placer.device_bytes(placement).map(|(adapter, bytes)| {
            let tower = self.tower.filter(|(index, _)| *index == adapter.index);
            (adapter, bytes + tower.map_or(0, |(_, bytes)| bytes))
        })
    }

    fn bytes_by_key(&self, placement: &Placement) -> HashMap<String, u64> {
        self.device_bytes(placement)
            .map(|(adapter, bytes)| (adapter.key(), bytes))
            .collect()
    }

    fn bytes_on_host(&self, placement: &Placement) -> u64 {
        let all = self.device_bytes(placement);
        all.filter(|(adapter, _)| adapter.shares_host_memory())
            .map(|(_, bytes)| bytes)
            .sum()
    }
}
