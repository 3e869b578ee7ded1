//! Switches the registry to another directory, either completely or not at all.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jitllm_api::ModelChange;
use jitllm_proto::pager::{PlaceRequest, WeightLimits};

use super::Registry;
use super::cache_folders::check_new_cache_folders;
use super::directory::Directory;
use super::memory_check::check_memory;
use crate::error::ApiError;
use crate::model::commands::CheckedWorker;
use crate::model::config::ModelConfig;
use crate::model::handle::ModelHandle;
use crate::model::info::ModelInfo;
use crate::model::ready::ReadyModel;
use crate::settings::ModelEntry;
use crate::task::blocking;

/// This says what an update does to a model that has an actor.
enum ModelUpdate {
    /// The actor stays, and takes the new config.
    Reconfigured {
        config: ModelConfig,
        checked: Option<CheckedWorker>,
    },
    /// A new actor takes new requests, while the old one finishes its own.
    Replaced {
        config: ModelConfig,
        was_loaded: bool,
        keeps_frames: bool,
    },
    Removed,
}

impl Registry {
    /// The ids whose workers serve, or are loading, files that have changed since.
    pub(super) async fn with_changed_files(&self) -> Vec<String> {
        let mut ids = Vec::new();
        for (model, snapshot) in self.snapshots().await {
            let is_in_use = snapshot.loaded.is_some() || snapshot.is_loading;
            let has_changed = || model.opened_files().have_changed(&model.config);
            if is_in_use && !snapshot.is_outgoing && has_changed() {
                ids.push(model.config.id.clone());
            }
        }
        ids
    }

    /// Callers take turns. The files of the ids in `recheck` are read again even if their settings
    /// are the same. Returns what changed, and the models whose worker has gone and should be
    /// started again.
    pub(super) async fn change_to(
        &self,
        next: Directory,
        recheck: BTreeSet<String>,
    ) -> Result<(Vec<ModelChange>, Vec<String>), ApiError> {
        let before = self.directory();
        check_new_cache_folders(Some(&before), &next)?;
        let models = self.state().models.clone();
        let mut updates = HashMap::new();
        let mut weight_limits = HashMap::new();
        let mut changes = Vec::new();
        let mut must_fit = BTreeSet::new();
        let ids = models
            .keys()
            .chain(before.config.models.keys())
            .chain(&recheck);
        for id in ids.collect::<BTreeSet<_>>() {
            let model = models.get(id);
            let old = model
                .map(|model| model.config.entry())
                .or_else(|| before.entry(id));
            // A model of the folder keeps its worker when its file has gone.
            let without_file = || {
                old.as_ref()
                    .filter(|_| {
                        before.named(id).is_none() && model.is_some_and(ModelHandle::has_worker)
                    })
                    .map(|old| next.entry_at(id, old.path.clone()))
            };
            let new = next.entry(id).or_else(without_file);
            if old == new && !recheck.contains(id) {
                continue;
            }
            let loaded = match model {
                Some(model) => model.snapshot().await.loaded,
                None => None,
            };
            let has_budget = new
                .as_ref()
                .is_some_and(|new| new.settings.maxmem.is_some());
            if has_budget || loaded.is_some() {
                must_fit.insert(id.clone());
            }
            let update = match new.clone() {
                Some(new) => {
                    let checking = self.plan_update(
                        self.model_config(id, new),
                        old.as_ref(),
                        loaded.clone(),
                        recheck.contains(id),
                    );
                    checking.await.map_err(|error| error.for_model(id))?
                }
                None => ModelUpdate::Removed,
            };
            if let Some(loaded) = loaded
                && let Some(old) = &old
            {
                let wanted = match &update {
                    ModelUpdate::Reconfigured { config, .. } => config.settings.weight_limits(),
                    // Its successor may need the memory.
                    _ => WeightLimits {
                        pin: false,
                        ..old.settings.weight_limits()
                    },
                };
                if wanted != old.settings.weight_limits() {
                    weight_limits.extend(loaded.limits_by_session(wanted));
                }
            }
            let what = match &update {
                ModelUpdate::Removed => Some("removed"),
                _ if old.is_none() => Some("added"),
                ModelUpdate::Replaced {
                    was_loaded: true, ..
                } => Some("restarted"),
                _ => (old != new).then_some("changed"),
            };
            if let Some(what) = what {
                changes.push(ModelChange::new(id, what));
            }
            updates.insert(id.clone(), update);
        }
        let budget = self.pager.stats().await?.budget_bytes;
        let next = blocking(move || check_memory(&next, &must_fit, budget).map(|()| next)).await?;
        if !weight_limits.is_empty() {
            self.pager
                .place(PlaceRequest {
                    changes: weight_limits,
                    ..PlaceRequest::default()
                })
                .await?;
        }
        Ok((changes, self.commit(next, updates).await))
    }

    async fn plan_update(
        &self,
        config: ModelConfig,
        old: Option<&ModelEntry>,
        loaded: Option<Arc<ReadyModel>>,
        recheck: bool,
    ) -> Result<ModelUpdate, ApiError> {
        let settings = &config.settings;
        let same_worker = old
            .is_some_and(|old| old.path == config.path && old.settings.worker == settings.worker);
        let mut info = loaded.as_ref().map(|loaded| loaded.model.clone());
        if recheck || !same_worker || old.is_some_and(|old| old.settings.text != settings.text) {
            match &mut info {
                Some(info) => *info = ModelInfo::read(&config).await?,
                None => self.check_model(&config).await?,
            }
        }
        if loaded.is_some() && old.is_some_and(|old| old.settings.devices != settings.devices) {
            config.check_required_gpu(loaded.as_deref()).await?;
        }
        let has_moved = |old: &ModelEntry| {
            old.settings.workers != settings.workers || old.settings.devices != settings.devices
        };
        if !settings.workers.is_one() && (!same_worker || old.is_some_and(has_moved)) {
            config.plan_workers().await?;
        }
        let same_weights = loaded
            .as_ref()
            .zip(info.as_ref())
            .is_none_or(|(old, new)| old.model.digests() == new.digests());
        // A worker is given the tokens that end a reply, and the vocabulary.
        let same_text = loaded
            .as_ref()
            .zip(info.as_ref())
            .is_none_or(|(old, new)| old.model.text_hash == new.text_hash);
        if same_worker && same_weights && same_text {
            let checked = loaded
                .zip(info)
                .map(|(loaded, info)| CheckedWorker { loaded, info });
            return Ok(ModelUpdate::Reconfigured { config, checked });
        }
        Ok(ModelUpdate::Replaced {
            config,
            was_loaded: loaded.is_some(),
            keeps_frames: same_weights,
        })
    }

    async fn commit(
        &self,
        next: Directory,
        mut updates: HashMap<String, ModelUpdate>,
    ) -> Vec<String> {
        let mut reconfigured = Vec::new();
        let mut closing = Vec::new();
        let mut restart = Vec::new();
        {
            let mut state = self.state();
            for (id, mut model) in std::mem::take(&mut state.models) {
                // An actor without a planned update is unchanged, or has been made since the
                // checks.
                let entry = next.entry_at(&id, model.config.path.clone());
                let remove_if_stale =
                    || (entry != model.config.entry()).then_some(ModelUpdate::Removed);
                match updates.remove(&id).or_else(remove_if_stale) {
                    None => {}
                    Some(ModelUpdate::Reconfigured { config, checked }) => {
                        model.config = Arc::new(config);
                        reconfigured.push((model.clone(), checked));
                    }
                    Some(ModelUpdate::Replaced {
                        config,
                        was_loaded,
                        keeps_frames,
                    }) => {
                        let old = std::mem::replace(&mut model, ModelHandle::new(config));
                        closing.push((old, keeps_frames));
                        if was_loaded {
                            restart.push(id.clone());
                        }
                    }
                    Some(ModelUpdate::Removed) => {
                        closing.push((model, false));
                        continue;
                    }
                }
                state.models.insert(id, model);
            }
            state
                .outgoing
                .extend(closing.iter().map(|(model, _)| model.clone()));
            state.directory = Arc::new(next);
        }
        for (model, checked) in reconfigured {
            model.reconfigure(checked).await;
        }
        for (model, keeps_frames) in closing {
            model.close(keeps_frames).await;
        }
        restart
    }
}
