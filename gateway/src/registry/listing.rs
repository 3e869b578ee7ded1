//! Lists the loaded models, those on disk and the aliases.

use std::collections::HashMap;

use jitllm_api::{Canary, ListedAlias, LoadedModel, Models, StoredModel};

use super::Registry;
use super::file_cache::FileCache;
use crate::error::ApiError;
use crate::settings::{Alias, ModelEntry};
use crate::task::blocking;

fn describe_stored(
    files: &FileCache,
    id: String,
    entry: &ModelEntry,
    disabled: bool,
    load_problem: Option<String>,
) -> StoredModel {
    let file = files.summary(&entry.path);
    let spec = file.as_ref().ok().map(|file| &file.spec);
    let file_problem = file.as_ref().err().map(ToString::to_string);
    StoredModel {
        id,
        file: entry.path.display().to_string(),
        file_bytes: entry.path.metadata().map_or(0, |file| file.len()),
        architecture: spec.map(|spec| spec.architecture.clone()),
        context: spec.map(|spec| entry.settings.worker.context(spec.context)),
        problem: file_problem.or(load_problem),
        disabled,
    }
}

fn describe_alias(name: &str, alias: &Alias) -> ListedAlias {
    let canaries = alias.canaries.iter().cloned();
    ListedAlias {
        alias: name.to_owned(),
        model: alias.model.clone(),
        canaries: canaries
            .map(|(model, share)| Canary { model, share })
            .collect(),
    }
}

impl Registry {
    pub(crate) async fn list_models(&self) -> Result<Models, ApiError> {
        let mut entries = self.entries();
        let directory = self.directory();
        let mut loaded = Vec::new();
        let mut problems = HashMap::new();
        for (model, snapshot) in self.snapshots().await {
            let id = &model.config.id;
            if snapshot.is_outgoing || directory.is_disabled(id) {
                continue;
            }
            let problem = snapshot.problem.as_ref().map(ApiError::to_string);
            if let Some(problem) = &problem {
                problems.insert(id.clone(), problem.clone());
            }
            if let Some(running) = snapshot.loaded {
                entries.remove(id);
                let summary = running.summary(&model.config, &snapshot.placement);
                loaded.push(LoadedModel { problem, ..summary });
            }
        }
        let mut aliases = Vec::new();
        for (name, alias) in &directory.config.aliases {
            aliases.push(describe_alias(name, alias));
        }
        let files = self.files.clone();
        let on_disk = blocking(move || {
            let mut on_disk = Vec::new();
            for (id, entry) in entries {
                let disabled = directory.is_disabled(&id);
                let problem = problems.remove(&id);
                on_disk.push(describe_stored(&files, id, &entry, disabled, problem));
            }
            Ok(on_disk)
        });
        Ok(Models {
            loaded,
            on_disk: on_disk.await?,
            aliases,
        })
    }
}
