//! What an operator can do to a running server.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::Mutex;

use super::marks::{Marks, Place, SetBudget, SetPlace};
use super::{Directory, MarksFile, Registry};
use crate::api::{Change, Reloaded};
use crate::error::blocking;
use crate::{ApiError, Configuration, DeviceSettings, ModelSettings};

pub struct Operator {
    registry: Arc<Registry>,
    file: MarksFile,
    /// The configuration in force. It is locked from reading the directory until that has been replaced.
    turn: Mutex<Arc<dyn Configuration>>,
}

fn bad_setting(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_setting", message)
}

impl Operator {
    /// Brings back the marks of earlier runs, and checks the models that are named.
    pub async fn new(
        registry: Arc<Registry>,
        configuration: Arc<dyn Configuration>,
        file: MarksFile,
    ) -> Result<Self, ApiError> {
        let operator = Self {
            registry,
            file,
            turn: Mutex::new(configuration),
        };
        let mut directory = operator.draft();
        directory.marks = operator.file.read().map_err(ApiError::engine)?;
        let lapsed = drop_lapsed_marks(&mut directory);
        for (id, entry) in directory.entries() {
            if let Some(marks) = directory
                .marks
                .get_mut(&id)
                .filter(|marks| marks.budget.is_some())
                && let Err(error) = operator
                    .registry
                    .source(&id, entry)
                    .predict(None, false)
                    .await
            {
                // With the server down, the operator would have no way to change it.
                tracing::warn!("{id} does not get the budget that `place` set: {error}");
                marks.budget = None;
            }
        }
        let named = directory.setup.models.keys().cloned().collect();
        operator.registry.change_to(directory, named).await?;
        operator.save_quietly(lapsed).await;
        Ok(operator)
    }

    fn draft(&self) -> Directory {
        Directory::clone(&self.registry.directory())
    }

    async fn save(&self, id: &str, marks: Marks) -> Result<(), ApiError> {
        let file = self.file.clone();
        let id = id.to_owned();
        blocking(move || file.write(&id, marks).map_err(ApiError::engine)).await
    }

    async fn save_quietly(&self, marks: impl IntoIterator<Item = (String, Marks)>) {
        for (id, marks) in marks {
            if let Err(error) = self.save(&id, marks).await {
                tracing::warn!("{error}");
            }
        }
    }

    /// The pinned models, which are loaded ahead of any request.
    pub fn pinned(&self) -> impl Iterator<Item = String> + use<> {
        self.registry
            .directory()
            .entries()
            .into_iter()
            .filter(|(_, entry)| entry.settings.pin)
            .map(|(id, _)| id)
    }

    pub async fn reload(&self) -> Result<Reloaded, ApiError> {
        let mut turn = self.turn.lock().await;
        let configuration = turn.clone();
        let unchanged = |error: ApiError| error.into_refusal().prefixed("nothing was changed");
        let (configuration, setup) = blocking(move || configuration.reread().map_err(bad_setting))
            .await
            .map_err(unchanged)?;
        let mut next = Directory {
            setup,
            ..self.draft()
        };
        let before = self.registry.directory();
        let named: BTreeSet<_> = next.setup.models.keys().cloned().collect();
        next.added.retain(|id, _| !named.contains(id));
        let lapsed = drop_lapsed_marks(&mut next);
        let aliases = alias_changes(&before, &next);
        let has_new_keys = before.setup.access.keys != next.setup.access.keys;
        let (mut changes, restart) = self
            .registry
            .change_to(next, named)
            .await
            .map_err(unchanged)?;
        *turn = configuration;
        self.save_quietly(lapsed).await;
        drop(turn);

        changes.extend(aliases);
        changes.extend(has_new_keys.then(|| Change {
            name: "keys".into(),
            change: "changed".into(),
        }));
        let mut warnings = Vec::new();
        for id in self.pinned().chain(restart) {
            warnings.extend(
                self.registry
                    .load(&id)
                    .await
                    .err()
                    .map(|error| error.concerning(&id).to_string()),
            );
        }
        Ok(Reloaded { changes, warnings })
    }

    /// Returns the id.
    pub async fn load(
        &self,
        file: String,
        id: Option<String>,
        flags: BTreeMap<String, String>,
    ) -> Result<String, ApiError> {
        let turn = self.turn.lock().await;
        let configuration = turn.clone();
        let (id, entry) = blocking(move || {
            configuration
                .entry(&file, id.as_deref(), &flags)
                .map_err(bad_setting)
        })
        .await?;
        let mut next = self.draft();
        let before = self.registry.directory();
        before.check_enabled(&id)?;
        if before.setup.aliases.contains_key(&id) {
            return Err(bad_setting(format!(
                "`{id}` is an alias; give the model another -id"
            )));
        }
        // A model that is loaded just as it is configured goes on following the configuration.
        next.added.remove(&id);
        let settings = next
            .named(&id)
            .map_or(&next.setup.defaults, |named| &named.settings);
        if *settings != entry.settings
            || next.entry(&id).is_none_or(|known| known.path != entry.path)
        {
            next.added.insert(id.clone(), entry);
        }
        let lapsed = drop_lapsed_marks(&mut next);
        self.registry
            .change_to(next, [id.clone()].into())
            .await
            .map_err(ApiError::into_refusal)?;
        self.save_quietly(lapsed).await;
        drop(turn);

        let result = self.registry.load(&id).await;
        if result.is_err() {
            // The id goes back to what it stood for.
            let _turn = self.turn.lock().await;
            let mut back = self.draft();
            back.added.remove(&id);
            back.added.extend(
                before
                    .added
                    .get(&id)
                    .map(|entry| (id.clone(), entry.clone())),
            );
            self.registry.change_to(back, BTreeSet::new()).await?;
        }
        result.map(|()| id)
    }

    /// Saved first, so that what is in force is never lost by a restart. Returns the id.
    async fn mark(
        &self,
        name: &str,
        change: impl FnOnce(&mut Marks, &ModelSettings),
    ) -> Result<String, ApiError> {
        let _turn = self.turn.lock().await;
        let id = self.registry.get(name)?.source.id.clone();
        let mut next = self.draft();
        let before = next.marks.get(&id).cloned().unwrap_or_default();
        let mut marks = before.clone();
        change(&mut marks, next.configured(&id));
        next.marks.insert(id.clone(), marks.clone());
        self.save(&id, marks).await?;
        if let Err(error) = self.registry.change_to(next, BTreeSet::new()).await {
            self.save_quietly([(id, before)]).await;
            return Err(error.into_refusal());
        }
        Ok(id)
    }

    pub async fn set_disabled(&self, name: &str, disabled: bool) -> Result<String, ApiError> {
        let id = self
            .mark(name, |marks, _| marks.disabled = disabled)
            .await?;
        if self.registry.get(&id)?.source.settings.pin {
            self.registry.load(&id).await?;
        }
        Ok(id)
    }

    /// Makes both changes or neither. `None` leaves a setting as it is.
    pub async fn place(
        &self,
        name: &str,
        maxmem: Option<Option<u64>>,
        devices: Option<DeviceSettings>,
    ) -> Result<String, ApiError> {
        let set = |marks: &mut Marks, settings: &ModelSettings| {
            if let Some(maxmem_bytes) = maxmem {
                let configured_bytes = settings.maxmem;
                marks.budget = (maxmem_bytes != configured_bytes).then_some(SetBudget {
                    maxmem_bytes,
                    configured_bytes,
                });
            }
            if let Some(devices) = &devices {
                let set = Place::from(devices);
                let configured = Place::from(&settings.devices);
                marks.place = (set != configured).then_some(SetPlace { set, configured });
            }
        };
        self.mark(name, set).await
    }
}

/// Drops what `place` has set and the configuration has since overruled, and returns those models' marks.
fn drop_lapsed_marks(directory: &mut Directory) -> Vec<(String, Marks)> {
    let lapse = |(id, marks): (&String, &Marks)| {
        let ModelSettings {
            maxmem, devices, ..
        } = directory.configured(id);
        let holds = |place: &SetPlace| {
            place.configured == devices.into() && place.applied_to(devices).check().is_ok()
        };
        let kept = Marks {
            budget: marks
                .budget
                .filter(|budget| budget.configured_bytes == *maxmem),
            place: marks.place.clone().filter(holds),
            disabled: marks.disabled,
        };
        (kept != *marks && directory.entry(id).is_some()).then(|| (id.clone(), kept))
    };
    let lapsed: Vec<_> = directory.marks.iter().filter_map(lapse).collect();
    directory.marks.extend(lapsed.clone());
    lapsed
}

fn alias_changes(before: &Directory, next: &Directory) -> Vec<Change> {
    let old = &before.setup.aliases;
    let new = &next.setup.aliases;
    let describe = |name: &String| {
        let change = match (old.get(name), new.get(name)) {
            (None, _) => "added",
            (_, None) => "removed",
            (old, new) if old != new => "changed",
            _ => return None,
        };
        Some(Change {
            name: name.clone(),
            change: change.into(),
        })
    };
    old.keys()
        .chain(new.keys())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .filter_map(describe)
        .collect()
}
