//! Carries out an operator's changes to a running server: reloads, loads and overrides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jitllm_api::{ModelChange, Reloaded};
use jitllm_journal::code::{ALIAS_CHANGE, MODEL_ADDED};
use tokio::sync::Mutex;

use super::Registry;
use super::cache_folders::check_new_cache_folders;
use super::directory::Directory;
use super::mark_store::MarkStore;
use super::overrides::{
    BudgetOverride, DeviceChoice, DeviceOverride, OverrideChange, OverrideChanges, Overrides,
    OverridesFile,
};
use crate::error::ApiError;
use crate::settings::{ConfigLoader, ModelSettings};
use crate::task::blocking;

pub struct Operator {
    registry: Arc<Registry>,
    marks: Arc<MarkStore>,
    /// Locked from reading the directory until that has been replaced, so changes take
    /// turns.
    loader: Mutex<Arc<dyn ConfigLoader>>,
}

impl Operator {
    /// Restores the overrides of earlier runs, and checks the models that are named.
    pub async fn new(
        registry: Arc<Registry>,
        configuration: Arc<dyn ConfigLoader>,
        file: OverridesFile,
    ) -> Result<Self, ApiError> {
        let marks = MarkStore::open(file.folder, registry.observer.clone());
        let operator = Self {
            registry,
            marks: marks.map_err(ApiError::engine)?,
            loader: Mutex::new(configuration),
        };
        let mut directory = operator.draft();
        check_new_cache_folders(None, &directory)?;
        directory.overrides = operator.marks.overrides();
        let lapsed = drop_lapsed_overrides(&mut directory);
        for (id, entry) in directory.entries() {
            if let Some(overrides) = directory
                .overrides
                .get_mut(&id)
                .filter(|overrides| overrides.budget.is_some())
                && let Err(error) = operator
                    .registry
                    .model_config(&id, entry)
                    .predict_budget(None, false)
                    .await
            {
                // With the server down, the operator would have no way to change it.
                tracing::warn!("{id} does not get the budget that `place` set: {error}");
                overrides.budget = None;
            }
        }
        let named = directory.config.models.keys().cloned().collect();
        operator.registry.change_to(directory, named).await?;
        operator.save_or_warn(lapsed).await;
        Ok(operator)
    }

    fn draft(&self) -> Directory {
        Directory::clone(&self.registry.directory())
    }

    /// Returns the changes that take these back.
    async fn save(&self, changes: OverrideChanges) -> Result<OverrideChanges, ApiError> {
        let marks = self.marks.clone();
        blocking(move || marks.save(changes).map_err(ApiError::engine)).await
    }

    async fn save_or_warn(&self, changes: OverrideChanges) {
        if !changes.is_empty()
            && let Err(error) = self.save(changes).await
        {
            tracing::warn!("{error}");
        }
    }

    /// Returns the pinned models, which are loaded ahead of any request.
    pub fn pinned(&self) -> impl Iterator<Item = String> + use<> {
        self.registry
            .directory()
            .entries()
            .into_iter()
            .filter(|(_, entry)| entry.settings.pin)
            .map(|(id, _)| id)
    }

    /// Reads the configuration again, and applies all of it or nothing. Either is logged.
    pub async fn reload(&self) -> Result<Reloaded, ApiError> {
        let result = self.try_reload().await;
        match &result {
            Ok(reloaded) => {
                tracing::info!("{reloaded}");
                for warning in &reloaded.warnings {
                    tracing::warn!("{warning}");
                }
            }
            Err(error) => tracing::error!("cannot reload: {error}"),
        }
        result
    }

    async fn try_reload(&self) -> Result<Reloaded, ApiError> {
        let mut loader = self.loader.lock().await;
        let configuration = loader.clone();
        let unchanged =
            |error: ApiError| error.into_invalid_setting().prefixed("nothing was changed");
        let mut next = self.draft();
        let reread = move || {
            let (configuration, config) =
                configuration.reread().map_err(ApiError::invalid_setting)?;
            next.added.retain(|id, _| !config.models.contains_key(id));
            next.config = config;
            reread_added_templates(&mut next, &*configuration);
            Ok((configuration, next))
        };
        let (configuration, mut next) = blocking(reread).await.map_err(unchanged)?;
        let before = self.registry.directory();
        let mut recheck: BTreeSet<_> = next.config.models.keys().cloned().collect();
        recheck.extend(self.registry.with_changed_files().await);
        let lapsed = drop_lapsed_overrides(&mut next);
        let aliases = alias_changes(&before, &next);
        let has_new_keys = before.config.access.keys != next.config.access.keys;
        let (mut changes, restart) = self
            .registry
            .change_to(next, recheck)
            .await
            .map_err(unchanged)?;
        *loader = configuration;
        self.record_additions(&changes, "reload");
        self.save_or_warn(lapsed).await;
        drop(loader);

        for ModelChange { name, change } in &aliases {
            let setting = format!("alias {name}");
            let observer = &self.registry.observer;
            observer.record_change(ALIAS_CHANGE, "", &setting, String::new(), change.clone());
        }
        changes.extend(aliases);
        if has_new_keys {
            changes.push(ModelChange::new("keys", "changed"));
        }
        let mut warnings = Vec::new();
        for id in self.pinned().chain(restart) {
            if let Err(error) = self.registry.load(&id).await {
                warnings.push(error.for_model(&id).to_string());
            }
        }
        Ok(Reloaded { changes, warnings })
    }

    /// A model's other changes are recorded when it loads. A new one has no earlier settings.
    fn record_additions(&self, changes: &[ModelChange], by: &str) {
        for ModelChange { name, change } in changes {
            let kind = match change.as_str() {
                "added" => MODEL_ADDED,
                "removed" => "model_removed",
                _ => continue,
            };
            let observer = &self.registry.observer;
            observer.record_change(kind, name, by, String::new(), change.clone());
        }
    }

    /// Returns the id.
    pub async fn load(
        &self,
        file: String,
        id: Option<String>,
        flags: BTreeMap<String, String>,
    ) -> Result<String, ApiError> {
        let loader = self.loader.lock().await;
        let configuration = loader.clone();
        let load_flags = flags.clone();
        let (id, entry) = blocking(move || {
            configuration
                .entry(&file, id.as_deref(), &flags)
                .map_err(ApiError::invalid_setting)
        })
        .await?;
        let mut next = self.draft();
        let before = self.registry.directory();
        before.check_enabled(&id)?;
        if before.config.aliases.contains_key(&id) {
            return Err(ApiError::invalid_setting(format!(
                "`{id}` is an alias; give the model another -id"
            )));
        }
        // A model that is loaded just as it is configured goes on following the configuration.
        next.added.remove(&id);
        let settings = next
            .named(&id)
            .map_or(&next.config.defaults, |named| &named.settings);
        if *settings != entry.settings
            || next.entry(&id).is_none_or(|known| known.path != entry.path)
        {
            next.added.insert(id.clone(), entry);
            next.load_flags.insert(id.clone(), load_flags);
        }
        let lapsed = drop_lapsed_overrides(&mut next);
        let (changes, _) = self
            .registry
            .change_to(next, [id.clone()].into())
            .await
            .map_err(ApiError::into_invalid_setting)?;
        self.record_additions(&changes, "load");
        self.save_or_warn(lapsed).await;
        drop(loader);

        let result = self.registry.load(&id).await;
        if result.is_err() {
            // The id goes back to what it stood for.
            let _lock = self.loader.lock().await;
            let mut back = self.draft();
            back.added.remove(&id);
            if let Some(entry) = before.added.get(&id) {
                back.added.insert(id.clone(), entry.clone());
            }
            let flags = before.load_flags.get(&id).cloned();
            back.load_flags
                .insert(id.clone(), flags.unwrap_or_default());
            self.registry.change_to(back, BTreeSet::new()).await?;
        }
        result.map(|()| id)
    }

    /// Saves before it applies, so that a restart never loses what is in force. Returns the id.
    async fn set_override(
        &self,
        name: &str,
        change: impl FnOnce(&ModelSettings) -> OverrideChange,
    ) -> Result<String, ApiError> {
        let _lock = self.loader.lock().await;
        let id = self.registry.get(name)?.config.id.clone();
        let mut next = self.draft();
        let change = change(next.configured(&id));
        let undo = self.save([(id.clone(), change.clone())].into()).await?;
        change.apply(next.overrides.entry(id.clone()).or_default());
        if let Err(error) = self.registry.change_to(next, BTreeSet::new()).await {
            self.save_or_warn(undo).await;
            return Err(error.into_invalid_setting());
        }
        Ok(id)
    }

    pub async fn set_disabled(&self, name: &str, disabled: bool) -> Result<String, ApiError> {
        let change = OverrideChange {
            disabled: Some(disabled),
            ..OverrideChange::default()
        };
        let id = self.set_override(name, |_| change).await?;
        if self.registry.get(&id)?.config.settings.pin {
            self.registry.load(&id).await?;
        }
        Ok(id)
    }

    /// Makes both changes or neither. `None` leaves a setting as it is.
    pub async fn place(
        &self,
        name: &str,
        maxmem: Option<Option<u64>>,
        devices: Option<DeviceChoice>,
    ) -> Result<String, ApiError> {
        let change = |settings: &ModelSettings| OverrideChange {
            disabled: None,
            budget: maxmem.map(|maxmem_bytes| {
                let configured_bytes = settings.maxmem;
                (maxmem_bytes != configured_bytes).then_some(BudgetOverride {
                    maxmem_bytes,
                    configured_bytes,
                })
            }),
            place: devices.map(|set| {
                let configured = DeviceChoice::from(settings);
                (set != configured).then_some(DeviceOverride { set, configured })
            }),
        };
        self.set_override(name, change).await
    }
}

/// A model from `models -load` keeps its flags, but the file of its template may have been edited.
fn reread_added_templates(directory: &mut Directory, configuration: &dyn ConfigLoader) {
    for (id, entry) in &mut directory.added {
        let (Some(template), Some(flags)) = (
            &mut entry.settings.text.chat_template,
            directory.load_flags.get(id),
        ) else {
            continue;
        };
        match configuration.entry(&entry.path.to_string_lossy(), Some(id), flags) {
            Ok((_, now)) => {
                if let Some(text) = now.settings.text.chat_template {
                    *template = text;
                }
            }
            // No file lists this model, so the operator could not get past a refusal.
            Err(why) => tracing::warn!("{id} keeps its template: {why}"),
        }
    }
}

/// Drops what `place` has set and the configuration has since overruled, and returns that change.
fn drop_lapsed_overrides(directory: &mut Directory) -> OverrideChanges {
    let lapse = |(id, overrides): (&String, &Overrides)| {
        let settings = directory.configured(id);
        let budget_lapses = |budget: &&BudgetOverride| budget.configured_bytes != settings.maxmem;
        let place_lapses = |place: &&DeviceOverride| {
            place.configured != settings.into()
                || place.applied_to(settings).check_placement().is_err()
        };
        let change = OverrideChange {
            disabled: None,
            budget: overrides
                .budget
                .as_ref()
                .filter(budget_lapses)
                .map(|_| None),
            place: overrides.place.as_ref().filter(place_lapses).map(|_| None),
        };
        let has_lapsed = change != OverrideChange::default() && directory.entry(id).is_some();
        has_lapsed.then(|| (id.clone(), change))
    };
    let lapsed: OverrideChanges = directory.overrides.iter().filter_map(lapse).collect();
    for (id, change) in lapsed.clone() {
        change.apply(directory.overrides.entry(id).or_default());
    }
    lapsed
}

fn alias_changes(before: &Directory, next: &Directory) -> Vec<ModelChange> {
    let old = &before.config.aliases;
    let new = &next.config.aliases;
    let describe = |name: &String| {
        let change = match (old.get(name), new.get(name)) {
            (None, _) => "added",
            (_, None) => "removed",
            (old, new) if old != new => "changed",
            _ => return None,
        };
        Some(ModelChange::new(name, change))
    };
    old.keys()
        .chain(new.keys())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .filter_map(describe)
        .collect()
}
