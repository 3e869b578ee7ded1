//! Checks that a directory's models would fit in memory, before any of it is in force.

use std::collections::{BTreeMap, BTreeSet};

use jitllm_container::ModelFile;
use jitllm_paging::{Claim, WeightLayout};

use super::directory::Directory;
use crate::error::ApiError;
use crate::model::draft::check_draft_room;
use crate::settings::{ModelEntry, ModelSettings};

struct Needs {
    weight_layout: WeightLayout,
    claim: Claim,
    settings: ModelSettings,
}

/// Each pinned model, and each of `others`, must fit beside all the pinned ones.
pub fn check_memory(
    directory: &Directory,
    others: &BTreeSet<String>,
    budget: u64,
) -> Result<(), ApiError> {
    let mut models = BTreeMap::new();
    for (id, ModelEntry { path, settings }) in directory.entries() {
        if !settings.pin && !others.contains(&id) {
            continue;
        }
        // A file that does not open is either reported already, or outlasted by its worker.
        let Ok(file) = ModelFile::open(&path) else {
            continue;
        };
        check_draft_room(&file, &settings, budget)
            .map_err(|why| ApiError::no_memory(format!("{id}: {why}")))?;
        let weight_layout = WeightLayout::of(&file);
        let reserved = settings.scratch_bytes(file.spec(), budget);
        let floor = weight_layout.floor(
            settings.maxmem,
            settings.pin,
            budget.saturating_sub(reserved),
        );
        let claim = Claim {
            digest: file.digest(),
            node: None,
            floor,
            reserved,
        };
        models.insert(
            id,
            Needs {
                weight_layout,
                claim,
                settings,
            },
        );
    }
    let all_pinned: Vec<_> = models.iter().filter(|(_, one)| one.settings.pin).collect();
    for (id, needs) in &models {
        let pinned: Vec<_> = all_pinned
            .iter()
            .filter(|(other_id, _)| *other_id != id)
            .map(|(_, other)| other.claim)
            .collect();
        needs
            .weight_layout
            .check_room(id, needs.settings.maxmem, needs.claim, &pinned, budget)
            .map_err(ApiError::no_memory)?;
    }
    Ok(())
}
