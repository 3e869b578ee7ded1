//! Whether a directory's models could be loaded, judged before any of it is in force.

use std::collections::BTreeMap;

use jitllm_container::ModelFile;
use jitllm_paging::{Claim, Geometry};

use super::Directory;
use crate::{ApiError, Entry};

/// Each pinned model, and each of `others`, must fit beside all the pinned ones.
pub fn check(directory: &Directory, others: &[String], budget: u64) -> Result<(), ApiError> {
    let measure = |(id, Entry { path, settings }): (String, Entry)| {
        // A file that does not open is either reported already, or outlasted by its worker.
        let file = ModelFile::open(&path).ok()?;
        let geometry = Geometry::of(&file);
        let reserved = settings.scratch_bytes(file.spec(), budget);
        let floor = geometry.floor(
            settings.maxmem,
            settings.pin,
            budget.saturating_sub(reserved),
        );
        Some((
            id,
            (
                geometry,
                Claim {
                    digest: file.digest(),
                    floor,
                    reserved,
                },
                settings,
            ),
        ))
    };
    let concerned = directory
        .entries()
        .into_iter()
        .filter(|(id, entry)| entry.settings.pin || others.contains(id));
    let models: BTreeMap<_, _> = concerned.filter_map(measure).collect();
    for (id, (geometry, own, settings)) in &models {
        let pinned = models
            .iter()
            .filter(|(other, (.., settings))| *other != id && settings.pin);
        let pinned: Vec<_> = pinned.map(|(_, (_, claim, _))| *claim).collect();
        geometry
            .check_room(id, settings.maxmem, *own, &pinned, budget)
            .map_err(ApiError::no_memory)?;
    }
    Ok(())
}
