//! Turns flags and the config file into the gateway's setup, at the start and at each reload.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jitllm_devices::Choice;
use jitllm_gateway::{Alias, ConfigLoader, ModelEntry, ModelSettings, ServerConfig, model_files};

use super::config_file::{ConfigFile, ModelTable};
use super::serve_flags::ServeFlags;
use crate::flags::{self, Flags};
use crate::model_flags::ModelFlags;
use crate::models_folder::{self, resolve, stored};

/// The server's flags, from the config file and from the command line, which overrides it.
pub struct ServeConfig {
    /// What the command line and the environment gave, which a reload applies again.
    given: Flags,
    pub serve: ServeFlags,
    /// The flags that every model starts from.
    defaults: Flags,
    tables: BTreeMap<String, ModelTable>,
}

impl ServeConfig {
    pub fn read(given: &Flags) -> Result<Self, String> {
        let path = given
            .get("config")
            .and_then(|values| values.first())
            .map(PathBuf::from);
        let in_file = |why: String| match &path {
            Some(path) => format!("{}: {why}", path.display()),
            None => why,
        };
        let ConfigFile { mut flags, models } = path
            .as_deref()
            .map(ConfigFile::read)
            .transpose()
            .map_err(in_file)?
            .unwrap_or_default();
        flags.extend(given.clone());
        let serve = flags::parse(&flags)
            .map_err(|why| in_file(format!("{why}; see `jitllmd serve -help`")))?;
        Ok(Self {
            given: given.clone(),
            serve,
            defaults: flags::only::<ModelFlags>(flags),
            tables: models,
        })
    }

    pub fn folder(&self) -> PathBuf {
        absolute(
            self.serve
                .models
                .clone()
                .unwrap_or_else(models_folder::default),
        )
    }

    /// A model's settings: the server's defaults, overridden by the model's table and then by
    /// `more`.
    fn settings(&self, id: Option<&str>, more: Flags) -> Result<ModelSettings, String> {
        let table = id.and_then(|id| self.tables.get(id));
        let mut flags = self.defaults.clone();
        for overrides in table
            .map(|table| table.flags.clone())
            .into_iter()
            .chain([more])
        {
            // These two exclude each other, so the later one wins.
            for (name, other) in [
                ("kv-cache", "no-prefix-cache"),
                ("no-prefix-cache", "kv-cache"),
            ] {
                if overrides
                    .get(name)
                    .is_some_and(|values| values != &["false"])
                {
                    flags.remove(other);
                }
            }
            // A model that is kept on the host does not inherit what concerns GPUs.
            if overrides
                .get("devices")
                .and_then(|values| values.last()?.to_str()?.parse().ok())
                == Some(Choice::Cpu)
            {
                flags.retain(|name, _| !["gpu-layers", "require-gpu"].contains(&name.as_str()));
            }
            // Nor does one that names another drafter inherit a draft model.
            let mode = overrides.get("speculate").and_then(|values| values.last());
            if mode.is_some_and(|mode| {
                ["ngram", "mtp"]
                    .iter()
                    .any(|other| mode.eq_ignore_ascii_case(other))
            }) {
                flags.remove("draft");
            }
            flags.extend(overrides);
        }
        let for_models = flags::only::<ModelFlags>(flags.clone());
        if let Some(name) = flags::only::<ServeFlags>(flags.clone())
            .keys()
            .find(|name| !for_models.contains_key(*name))
        {
            return Err(format!(
                "`{name}` is for the whole server; put it in the config file above the first table"
            ));
        }
        let parsed = flags::parse::<ModelFlags>(&flags);
        parsed
            .map_err(|why| format!("{why}; `jitllmd serve -help` lists the flags for each model"))?
            .settings(&self.folder())
    }

    /// The ids and files of `-load` and `-pull`.
    pub fn models_to_load(&self) -> Result<Vec<(String, PathBuf)>, String> {
        let folder = self.folder();
        let mut models = Vec::<(String, PathBuf)>::new();
        let loaded = self.serve.load.iter().map(|name| self.locate(name));
        let sources = self.serve.sources().map_err(|why| why.0)?;
        let pulled = sources.iter().map(|source| {
            let id = source.model_id();
            Ok((id.clone(), stored::model_path(&id, &folder)))
        });
        for found in loaded.chain(pulled) {
            let (usual_id, path) = found?;
            let id = self.serve.id.clone().unwrap_or(usual_id);
            if let Some((_, other)) = models
                .iter()
                .find(|(taken, other)| *taken == id && *other != path)
            {
                return Err(format!(
                    "{} and {} would both be `{id}`; rename one",
                    other.display(),
                    path.display()
                ));
            }
            models.push((id, path));
        }
        Ok(models)
    }

    /// The id and file that `-load` means by a path, a name under `-models`, or an id of the config
    /// file.
    fn locate(&self, name: &Path) -> Result<(String, PathBuf), String> {
        let configured = name.to_str().and_then(|id| self.tables.get_key_value(id));
        let file = configured
            .and_then(|(_, table)| table.file.as_deref())
            .unwrap_or(name);
        let path = absolute(resolve(file, &self.folder())?);
        Ok((
            configured.map_or_else(|| stem(&path), |(id, _)| id.clone()),
            path,
        ))
    }

    pub fn setup(&self) -> Result<ServerConfig, String> {
        let folder = self.folder();
        let defaults = self.settings(None, Flags::new())?;
        if self.serve.models.is_some() && !folder.is_dir() {
            return Err(format!(
                "-models {}: no such folder; create it, or name another",
                folder.display()
            ));
        }
        let mut models = BTreeMap::new();
        for (id, path) in self.models_to_load()? {
            let settings = defaults.clone();
            models.insert(id, ModelEntry { path, settings });
        }
        for (id, table) in &self.tables {
            let loaded = models
                .get(id)
                .map(|entry: &ModelEntry| entry.path.as_path());
            let entry = self
                .table_entry(id, table, loaded)
                .map_err(|why| self.in_table(id, why))?;
            models.insert(id.clone(), entry);
        }
        let ids: BTreeSet<_> = model_files(&folder)
            .into_keys()
            .chain(models.keys().cloned())
            .collect();
        let access = self.serve.access.read(self.serve.addr)?;
        Ok(ServerConfig {
            access,
            aliases: self.aliases(&ids)?,
            folder: Some(folder),
            defaults,
            models,
        })
    }

    /// `loaded` is the file to which `-load` or `-pull` gives the same id, if there is one.
    fn table_entry(
        &self,
        id: &str,
        table: &ModelTable,
        loaded: Option<&Path>,
    ) -> Result<ModelEntry, String> {
        let path = match loaded {
            Some(loaded) if table.file.is_none() => loaded.to_owned(),
            _ => self.locate(id.as_ref())?.1,
        };
        if loaded.is_some_and(|loaded| loaded != path) {
            return Err("-load gives this id to another file; rename one".into());
        }
        let settings = self.settings(Some(id), Flags::new())?;
        Ok(ModelEntry { path, settings })
    }

    /// Puts the place of a model's table before a message.
    fn in_table(&self, id: &str, why: String) -> String {
        format!(
            "{}: [models.{id}]: {why}",
            self.serve.config.clone().unwrap_or_default().display()
        )
    }

    fn aliases(&self, ids: &BTreeSet<String>) -> Result<BTreeMap<String, Alias>, String> {
        let mut aliases = BTreeMap::new();
        for (id, table) in &self.tables {
            for name in &table.aliases {
                let taken = aliases.insert(
                    name.clone(),
                    Alias {
                        model: id.clone(),
                        canaries: Vec::new(),
                    },
                );
                if let Some(owner) = taken
                    .map(|alias| alias.model)
                    .or(ids.contains(name).then(|| name.clone()))
                {
                    return Err(self.in_table(
                        id,
                        format!("the alias `{name}` already names model {owner}; rename it"),
                    ));
                }
            }
        }
        for (id, (name, share)) in self
            .tables
            .iter()
            .filter_map(|(id, table)| Some((id, table.canary.as_ref()?)))
        {
            let Some(alias) = aliases.get_mut(name).filter(|alias| alias.model != *id) else {
                let why = format!(
                    "`canary-of` is `{name}`, which is no other model's alias; add it to that \
                     one's `aliases`"
                );
                return Err(self.in_table(id, why));
            };
            alias.canaries.push((id.clone(), *share));
            if alias.canaries.iter().map(|(_, share)| share).sum::<f64>() > 1.0 + 1e-9 {
                return Err(self.in_table(
                    id,
                    format!("the canaries of `{name}` take more than all of it; lower a share"),
                ));
            }
        }
        Ok(aliases)
    }
}

fn stem(path: &Path) -> String {
    path.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// Paths are made absolute so that two names of one file compare equal.
fn absolute(path: PathBuf) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path)
}

impl ConfigLoader for ServeConfig {
    fn reread(&self) -> Result<(Arc<dyn ConfigLoader>, ServerConfig), String> {
        let next = Self::read(&self.given)?;
        next.serve.check_usage().map_err(|usage| usage.0)?;
        if let Some(name) = self.serve.flag_needing_restart(&next.serve) {
            return Err(format!(
                "`{name}` cannot change while the server runs; restart it, or put the old value \
                 back"
            ));
        }
        let setup = next.setup()?;
        Ok((Arc::new(next), setup))
    }

    fn entry(
        &self,
        file: &str,
        id: Option<&str>,
        flags: &BTreeMap<String, String>,
    ) -> Result<(String, ModelEntry), String> {
        let (usual_id, path) = self.locate(file.as_ref())?;
        let id = id
            .filter(|id| !id.is_empty())
            .map_or(usual_id, str::to_owned);
        let flags = flags
            .iter()
            .map(|(name, value)| (name.replace('_', "-"), vec![value.into()]))
            .collect();
        let settings = self.settings(Some(&id), flags)?;
        Ok((id, ModelEntry { path, settings }))
    }
}
