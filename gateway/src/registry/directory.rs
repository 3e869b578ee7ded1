//! A directory says which file and settings each name stands for. It is replaced whole, so a
//! request sees all of a change or none of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::LATEST;
use super::overrides::Overrides;
use crate::error::{ApiError, ErrorCode};
use crate::settings::{ModelEntry, ModelSettings, ServerConfig};

/// Reads the folder only as far as the caller asks.
fn list_folder(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    let paths = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let models = paths.filter(|path| {
        path.extension().is_some_and(|extension| extension == "jlm") && path.is_file()
    });
    models.filter_map(|path| Some((path.file_stem()?.to_str()?.to_owned(), path)))
}

/// Returns each `NAME.jlm` of a folder, by name.
pub fn model_files(folder: &Path) -> BTreeMap<String, PathBuf> {
    list_folder(folder).collect()
}

/// Finds what [`model_files`] would list under `id`, without listing the folder.
fn find_in_folder(folder: &Path, id: &str) -> Option<PathBuf> {
    // An id comes from a request, and must not lead out of the folder.
    if id.is_empty() || id.contains('/') {
        return None;
    }
    let path = Some(folder.join(format!("{id}.jlm"))).filter(|path| path.is_file())?;
    // Where case is ignored, another spelling would get past a disabled model's mark.
    let may_be_misspelt = path.with_extension("JLM").exists();
    (!may_be_misspelt || list_folder(folder).any(|(listed, _)| listed == id)).then_some(path)
}

/// What `models -load` was given beside the file, by the model's id.
pub type LoadFlags = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Clone)]
pub struct Directory {
    pub config: ServerConfig,
    /// These were added by `models -load`.
    pub(super) added: BTreeMap<String, ModelEntry>,
    pub(super) load_flags: LoadFlags,
    pub(super) overrides: BTreeMap<String, Overrides>,
}

impl Directory {
    pub(super) fn new(config: ServerConfig) -> Self {
        Self {
            config,
            added: BTreeMap::new(),
            load_flags: BTreeMap::new(),
            overrides: BTreeMap::new(),
        }
    }

    /// Each model's id and file, once and in no order. It is lazy, so the first few cost little.
    pub(super) fn files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let configured = self.config.models.iter();
        let named = configured
            .filter(|(id, _)| !self.added.contains_key(*id))
            .chain(&self.added)
            .map(|(id, entry)| (id.clone(), entry.path.clone()));
        let stored = self.config.folder.iter().flat_map(|one| list_folder(one));
        named.chain(stored.filter(|(id, _)| self.named(id).is_none()))
    }

    pub(super) fn named(&self, id: &str) -> Option<&ModelEntry> {
        self.added.get(id).or_else(|| self.config.models.get(id))
    }

    /// Returns what flags and the config file give a model, without any override.
    pub(crate) fn configured(&self, id: &str) -> &ModelSettings {
        self.named(id)
            .map_or(&self.config.defaults, |entry| &entry.settings)
    }

    /// `path` is the model's file, unless it is named with one.
    pub(super) fn entry_at(&self, id: &str, path: PathBuf) -> ModelEntry {
        let mut entry = self.named(id).cloned().unwrap_or_else(|| ModelEntry {
            path,
            settings: self.config.defaults.clone(),
        });
        let overrides = self.overrides.get(id).cloned().unwrap_or_default();
        if let Some(budget) = overrides.budget {
            entry.settings.maxmem = budget.maxmem_bytes;
        }
        if let Some(place) = overrides.place {
            entry.settings = place.applied_to(&entry.settings);
        }
        if overrides.disabled {
            entry.settings.pin = false;
            entry.settings.idle_unload = Some(Duration::ZERO);
        }
        entry
    }

    pub(super) fn entry(&self, id: &str) -> Option<ModelEntry> {
        let path = self
            .named(id)
            .map(|entry| entry.path.clone())
            .or_else(|| find_in_folder(self.config.folder.as_ref()?, id))?;
        Some(self.entry_at(id, path))
    }

    /// `NAME:latest` means `NAME`, and so does what it was pulled as, unless something has just
    /// that name.
    pub(crate) fn untagged(&self, name: &str) -> String {
        let is_known = |id: &str| self.config.aliases.contains_key(id) || self.entry(id).is_some();
        let bare = name.strip_suffix(LATEST).unwrap_or(name);
        let pulled = jitllm_container::naming::pulled_id(name);
        let known = [name, bare]
            .into_iter()
            .chain(pulled.as_deref())
            .find(|id| is_known(id));
        known.unwrap_or(bare).into()
    }

    /// The id that a name means, which for an alias is that of its main model.
    pub(super) fn id_of(&self, name: &str) -> String {
        let name = self.untagged(name);
        let alias = self.config.aliases.get(&name);
        alias.map_or(name, |alias| alias.model.clone())
    }

    pub(super) fn entries(&self) -> BTreeMap<String, ModelEntry> {
        self.files()
            .map(|(id, path)| (id.clone(), self.entry_at(&id, path)))
            .collect()
    }

    pub fn is_disabled(&self, id: &str) -> bool {
        self.overrides
            .get(id)
            .is_some_and(|overrides| overrides.disabled)
    }

    pub fn check_enabled(&self, id: &str) -> Result<(), ApiError> {
        if !self.is_disabled(id) {
            return Ok(());
        }
        let message =
            format!("model {id} is disabled; use another, or run `jitllm-cli models -enable {id}`");
        Err(ApiError::new(ErrorCode::ModelDisabled, message).with_param("model"))
    }

    /// Returns the canary, if any, for an alias's request number `count`. Multiples of the golden
    /// ratio are spread so evenly that even a short run of requests has the stated shares.
    pub(super) fn canary(&self, alias: &str, count: u32) -> Option<&str> {
        const GOLDEN_FRACTION: u32 = 0x9e37_79b9;
        let mut point =
            f64::from(count.wrapping_add(1).wrapping_mul(GOLDEN_FRACTION)) / 2f64.powi(32);
        for (id, share) in &self.config.aliases.get(alias)?.canaries {
            point -= share;
            if point < 0.0 {
                return (!self.is_disabled(id)).then_some(id);
            }
        }
        None
    }
}
