//! What is asked for, among the adapters that there are.

use std::collections::BTreeMap;

use jitllm_devices::{Candidate, Choice, Selection, Survey};
use jitllm_proto::pager::DeviceView;
use jitllm_proto::worker::Place;

use crate::Error;

pub struct Wish {
    pub(super) selection: Selection,
    pub(super) place: Place,
    pub(super) uses_gpus: bool,
}

impl Wish {
    /// `survey` is not called for the CPU.
    pub fn new(place: Place, survey: impl FnOnce() -> Survey) -> Result<Self, Error> {
        let choice: Choice = place.devices.parse().map_err(Error::Setting)?;
        let uses_gpus = choice != Choice::Cpu && place.gpu_layers != Some(0);
        Ok(Self {
            selection: if uses_gpus {
                choice.select(&survey())
            } else {
                Selection::default()
            },
            place,
            uses_gpus,
        })
    }

    pub fn surveyed(place: Place) -> Result<Self, Error> {
        Self::new(place, || Survey::take(false))
    }

    pub(super) fn names(&self) -> BTreeMap<usize, String> {
        self.selection
            .candidates
            .iter()
            .map(|one| (one.adapter.index, one.adapter.name.clone()))
            .collect()
    }

    pub fn views(&self) -> Vec<DeviceView> {
        let view = |Candidate {
                        adapter,
                        stated_bytes,
                    }: &Candidate| DeviceView {
            key: adapter.key(),
            usable_bytes: Some(adapter.usable_bytes()),
            knows_free: adapter.free_bytes.is_some(),
            stated_bytes: *stated_bytes,
            shares_host_memory: adapter.shares_host_memory(),
        };
        self.selection.candidates.iter().map(view).collect()
    }

    /// The most that the candidates could have beside the host's memory.
    pub fn own_bytes(&self) -> u64 {
        let cards = self
            .selection
            .candidates
            .iter()
            .filter(|candidate| !candidate.adapter.shares_host_memory());
        cards
            .map(|card| {
                card.adapter
                    .total_bytes
                    .min(card.stated_bytes.unwrap_or(u64::MAX))
            })
            .sum()
    }
}
