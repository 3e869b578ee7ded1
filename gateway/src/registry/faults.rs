//! Finds what is wrong with a model, and replaces a worker whose files can no longer serve it.

use std::path::Path;
use std::time::Duration;

use jitllm_proto::pager::{ModelStats, StatsReply};

use super::Registry;
use crate::error::ApiError;
use crate::model::files::{FileChange, PageLayout};
use crate::model::handle::ModelHandle;
use crate::model::snapshot::Snapshot;
use crate::observe::fault::{FaultKind, Faults};
use crate::task::blocking;

/// A pager that hangs must not keep a request from its queue.
const PAGER_DEADLINE: Duration = Duration::from_secs(2);

/// The weights of a model or of its draft, as a worker has them.
struct Weights<'a> {
    path: &'a Path,
    pages: PageLayout,
    change: Option<FileChange>,
    paging: Option<&'a ModelStats>,
    /// Why the worker has given up on them, which it does only with a draft.
    given_up: Option<&'a String>,
}

impl Weights<'_> {
    fn read_error(&self) -> Option<&String> {
        self.paging?.read_error.as_ref()
    }

    /// Whether the worker cannot go on with them, and another could with the file that is at their
    /// path now, which has the pages `found`.
    fn are_outdated_by(&self, found: PageLayout) -> bool {
        let is_unreadable = self.read_error().is_some();
        let has_failed = is_unreadable || self.given_up.is_some();
        let is_paged = self
            .paging
            .is_some_and(|paging| paging.resident_bytes < paging.host_bytes);
        match self.change {
            None => false,
            Some(FileChange::Replaced) => has_failed,
            Some(FileChange::Overwritten) if found != self.pages => has_failed || is_paged,
            // The pager reads the very same file, so it knows when that is sound again.
            Some(FileChange::Overwritten) => has_failed && !is_unreadable,
        }
    }
}

/// The model's own, and then its draft's. There are none without a worker.
fn weights_of<'a>(
    model: &'a ModelHandle,
    snapshot: &'a Snapshot,
    pager: Option<&'a StatsReply>,
) -> Vec<Weights<'a>> {
    let Some(loaded) = &snapshot.loaded else {
        return Vec::new();
    };
    let paths = model.config.files().into_iter().flatten();
    let changes = model.opened_files().changes(&model.config);
    let given_up = [None, snapshot.faults.draft.as_ref()];
    let mut all = Vec::new();
    for (index, (pages, path)) in loaded.model.page_layouts().zip(paths).enumerate() {
        let digest = pages.digest.to_string();
        all.push(Weights {
            path,
            pages,
            change: changes[index],
            paging: pager.and_then(|pager| pager.models.iter().find(|one| one.digest == digest)),
            given_up: given_up[index],
        });
    }
    all
}

impl Registry {
    pub(crate) async fn pager_stats_within(&self, deadline: Duration) -> Option<StatsReply> {
        let stats = jitllm_clock::timeout(deadline, self.pager.stats()).await;
        stats.ok()?.ok()
    }

    /// Whether the worker should make way for one that loads the files as they are now.
    async fn are_outdated(&self, all: &[Weights<'_>]) -> bool {
        let mut is_outdated = false;
        for weights in all.iter().filter(|weights| weights.change.is_some()) {
            let files = self.files.clone();
            let path = weights.path.to_owned();
            let reading = blocking(move || files.summary(&path).map_err(ApiError::engine));
            // A file that is still being copied would only fail the load.
            let Ok(found) = reading.await else {
                return false;
            };
            is_outdated |= weights.are_outdated_by(found.pages);
        }
        is_outdated
    }

    /// Makes the next request wait for a new worker, if this one would fail it for its files.
    pub(super) async fn retire_outdated_worker(&self, model: &ModelHandle) {
        if !model.has_worker() || !model.opened_files().have_changed(&model.config) {
            return;
        }
        let snapshot = model.snapshot().await;
        let pager = self.pager_stats_within(PAGER_DEADLINE).await;
        let weights = weights_of(model, &snapshot, pager.as_ref());
        if let Some(loaded) = &snapshot.loaded
            && self.are_outdated(&weights).await
        {
            model.retire(loaded.clone()).await;
        }
    }

    pub(crate) async fn faults_of(
        &self,
        model: &ModelHandle,
        snapshot: &Snapshot,
        pager: Option<&StatsReply>,
    ) -> Faults {
        let mut faults = Faults::new();
        if snapshot.is_outgoing {
            return faults;
        }
        let mut add =
            |kind, why: Option<&String>| faults.extend(why.map(|why| (kind, why.clone())));
        let problem = snapshot.problem.as_ref().map(ApiError::to_string);
        add(FaultKind::Load, problem.as_ref());
        add(FaultKind::KvCache, snapshot.faults.disk_cache.as_ref());
        let weights = weights_of(model, snapshot, pager);
        // If they are, the next request loads the sound files.
        if !self.are_outdated(&weights).await {
            let own = weights.first();
            add(FaultKind::DamagedPage, own.and_then(Weights::read_error));
            add(FaultKind::Draft, snapshot.faults.draft.as_ref());
        }
        faults
    }
}
