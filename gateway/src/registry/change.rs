//! Moves the registry to another directory: all of the way, or not at all.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jitllm_proto::pager::{PlaceRequest, WeightLimits};

use super::{Directory, Registry, room};
use crate::api::Change;
use crate::error::blocking;
use crate::model::{Description, Loaded, Model, Source};
use crate::{ApiError, Entry};

/// What becomes of a model that has an actor.
enum Fate {
    /// Its worker, if it is the one that was checked, goes on with this description.
    Adjusted {
        source: Source,
        checked: Option<(Arc<Loaded>, Arc<Description>)>,
    },
    /// A new actor takes new requests, while the old one finishes its own.
    Replaced {
        source: Source,
        was_loaded: bool,
        keeps_frames: bool,
    },
    Removed,
}

impl Registry {
    /// Callers take turns. The files of the ids in `recheck` are read again even if their settings are the same.
    /// Returns what changed, and the models whose worker has gone and should be started again.
    pub(super) async fn change_to(
        &self,
        next: Directory,
        recheck: BTreeSet<String>,
    ) -> Result<(Vec<Change>, Vec<String>), ApiError> {
        let before = self.directory();
        let models = self.book().models.clone();
        let mut fates = HashMap::new();
        let mut terms = HashMap::new();
        let mut changes = Vec::new();
        let mut must_fit = Vec::new();
        let ids = models
            .keys()
            .chain(before.setup.models.keys())
            .chain(&recheck);
        for id in ids.collect::<BTreeSet<_>>() {
            let model = models.get(id);
            let old = model
                .map(|model| model.source.entry())
                .or_else(|| before.entry(id));
            // A model of the folder keeps its worker when its file has gone.
            let orphan = || {
                old.as_ref()
                    .filter(|_| before.named(id).is_none() && model.is_some_and(Model::has_worker))
                    .map(|old| next.entry_at(id, old.path.clone()))
            };
            let new = next.entry(id).or_else(orphan);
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
            must_fit.extend((has_budget || loaded.is_some()).then(|| id.clone()));
            let fate = match new.clone() {
                Some(new) => {
                    let checking = self.check(
                        self.source(id, new),
                        old.as_ref(),
                        loaded.clone(),
                        recheck.contains(id),
                    );
                    checking.await.map_err(|error| error.concerning(id))?
                }
                None => Fate::Removed,
            };
            if let Some((loaded, old)) = loaded.zip(old.as_ref()) {
                let wanted = match &fate {
                    Fate::Adjusted { source, .. } => source.settings.terms(),
                    // Its successor may need the memory.
                    _ => WeightLimits {
                        pin: false,
                        ..old.settings.terms()
                    },
                };
                terms.extend(
                    (wanted != old.settings.terms())
                        .then_some((loaded.ready.pager_session, wanted)),
                );
            }
            let what = match &fate {
                Fate::Removed => Some("removed"),
                _ if old.is_none() => Some("added"),
                Fate::Replaced {
                    was_loaded: true, ..
                } => Some("restarted"),
                _ => (old != new).then_some("changed"),
            };
            changes.extend(what.map(|what| Change {
                name: id.clone(),
                change: what.into(),
            }));
            fates.insert(id.clone(), fate);
        }
        let budget = self.pager.stats().await?.budget_bytes;
        let next = blocking(move || room::check(&next, &must_fit, budget).map(|()| next)).await?;
        if !terms.is_empty() {
            self.pager
                .place(PlaceRequest {
                    changes: terms,
                    ..PlaceRequest::default()
                })
                .await?;
        }
        Ok((changes, self.commit(next, fates).await))
    }

    async fn check(
        &self,
        source: Source,
        old: Option<&Entry>,
        loaded: Option<Arc<Loaded>>,
        recheck: bool,
    ) -> Result<Fate, ApiError> {
        let settings = &source.settings;
        let same_worker = old
            .is_some_and(|old| old.path == source.path && old.settings.worker == settings.worker);
        let mut description = loaded.as_ref().map(|loaded| loaded.model.clone());
        if recheck || !same_worker || old.is_some_and(|old| old.settings.text != settings.text) {
            description = Some(Description::read(&source).await?);
        }
        if loaded.is_some() && old.is_some_and(|old| old.settings.devices != settings.devices) {
            source.check_required_gpu(loaded.as_deref()).await?;
        }
        let same_weights = loaded
            .as_ref()
            .zip(description.as_ref())
            .is_none_or(|(old, new)| old.model.digest == new.digest);
        let stays = same_worker && same_weights;
        Ok(match stays {
            true => Fate::Adjusted {
                source,
                checked: loaded.zip(description),
            },
            false => Fate::Replaced {
                source,
                was_loaded: loaded.is_some(),
                keeps_frames: same_weights,
            },
        })
    }

    async fn commit(&self, next: Directory, mut fates: HashMap<String, Fate>) -> Vec<String> {
        let mut adjusted = Vec::new();
        let mut closing = Vec::new();
        let mut restart = Vec::new();
        {
            let mut book = self.book();
            for (id, mut model) in std::mem::take(&mut book.models) {
                // An actor without a fate is unchanged, or has been made since the checks.
                let entry = next.entry_at(&id, model.source.path.clone());
                let unforeseen = || (entry != model.source.entry()).then_some(Fate::Removed);
                match fates.remove(&id).or_else(unforeseen) {
                    None => {}
                    Some(Fate::Adjusted { source, checked }) => {
                        model.source = Arc::new(source);
                        adjusted.push((model.clone(), checked));
                    }
                    Some(Fate::Replaced {
                        source,
                        was_loaded,
                        keeps_frames,
                    }) => {
                        closing.push((
                            std::mem::replace(&mut model, Model::new(source)),
                            keeps_frames,
                        ));
                        restart.extend(was_loaded.then(|| id.clone()));
                    }
                    Some(Fate::Removed) => {
                        closing.push((model, false));
                        continue;
                    }
                }
                book.models.insert(id, model);
            }
            book.outgoing
                .extend(closing.iter().map(|(model, _)| model.clone()));
            book.directory = Arc::new(next);
        }
        for (model, checked) in adjusted {
            model.adjust(checked).await;
        }
        for (model, keeps_frames) in closing {
            model.close(keeps_frames).await;
        }
        restart
    }
}
