//! The registry knows which models requests may name, and keeps the actors of those that have been
//! asked for.

mod cache_folders;
pub mod directory;
mod faults;
pub mod file_cache;
mod health;
mod info_cache;
pub mod inheritance;
mod listing;
mod mark_store;
mod marks;
mod memory_check;
pub mod operator;
pub mod overrides;
mod update;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use directory::Directory;
use file_cache::FileCache;
use futures_util::future::join_all;
use health::SearchCache;
use info_cache::{CheckedModels, InfoCache};
use tokio::runtime::Handle;

use crate::access::key_limits::KeyLimits;
use crate::error::{ApiError, ErrorCode, excerpt};
use crate::images::cache::TileCache;
use crate::images::fetch::Fetcher;
use crate::memory::account::Account;
use crate::model::commands::RequestHandle;
use crate::model::config::ModelConfig;
use crate::model::events::Demand;
use crate::model::handle::ModelHandle;
use crate::model::snapshot::Snapshot;
use crate::observe::Observer;
use crate::pager::PagerLink;
use crate::request::Arrival;
use crate::settings::{ModelEntry, ServerConfig};

/// Ollama's clients add this tag to a name that has none.
pub const LATEST: &str = ":latest";
/// An error names at most this many models, and as many aliases.
const MAX_NAMES: usize = 32;

struct State {
    directory: Arc<Directory>,
    models: BTreeMap<String, ModelHandle>,
    /// These have been replaced or removed, and are finishing their requests.
    outgoing: Vec<ModelHandle>,
    /// This counts the requests to each alias, to give its canaries their shares.
    routed: HashMap<String, u32>,
}

pub struct Registry {
    pub(crate) pager: Arc<PagerLink>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) files: FileCache,
    pub(crate) tiles: TileCache,
    state: Mutex<State>,
    key_limits: KeyLimits,
    last_info: InfoCache,
    checked: CheckedModels,
    last_search: SearchCache,
    /// Actors run here, even when a large request's runtime asks for one.
    runtime: Handle,
}

impl Registry {
    pub fn new(config: ServerConfig, pager: PagerLink, observer: Arc<Observer>) -> Self {
        let directory = Arc::new(Directory::new(config));

        Self {
            pager: Arc::new(pager),
            observer,
            files: FileCache::default(),
            tiles: TileCache::default(),
            key_limits: KeyLimits::default(),
            last_info: InfoCache::default(),
            checked: CheckedModels::default(),
            last_search: SearchCache::default(),
            runtime: Handle::current(),
            state: Mutex::new(State {
                directory,
                models: BTreeMap::new(),
                outgoing: Vec::new(),
                routed: HashMap::new(),
            }),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn directory(&self) -> Arc<Directory> {
        self.state().directory.clone()
    }

    pub(crate) fn fetcher(&self, account: &Account) -> Fetcher {
        let hosts = self.directory().config.access.image_hosts.clone();
        Fetcher::new(hosts, self.runtime.clone(), account.clone())
    }

    fn model_config(&self, id: &str, entry: ModelEntry) -> ModelConfig {
        ModelConfig {
            id: id.to_owned(),
            path: entry.path,
            settings: entry.settings,
            pager: self.pager.clone(),
            observer: self.observer.clone(),
        }
    }

    pub async fn load(&self, id: &str) -> Result<(), ApiError> {
        self.get(id)?.load().await
    }

    /// Returns every model, whether or not it is disabled.
    pub(crate) fn entries(&self) -> BTreeMap<String, ModelEntry> {
        let mut entries = self.directory().entries();
        let running = self
            .state()
            .models
            .clone()
            .into_iter()
            .filter(|(_, model)| model.has_worker());
        entries.extend(running.map(|(id, model)| (id, model.config.entry())));
        entries
    }

    /// Returns the model of an id, or the main model of an alias.
    pub(crate) fn get(&self, name: &str) -> Result<ModelHandle, ApiError> {
        let mut state = self.state();
        let directory = state.directory.clone();
        let id = &directory.id_of(name);
        // A loaded model outlasts its file.
        if let Some(model) = state
            .models
            .get(id)
            .filter(|model| model.has_worker() || model.config.path.exists())
        {
            return Ok(model.clone());
        } else if let Some(entry) = directory.entry(id) {
            let new = || ModelHandle::new(self.model_config(id, entry));
            let _runtime = self.runtime.enter();
            return Ok(state
                .models
                .entry(id.to_owned())
                .or_insert_with(new)
                .clone());
        }
        drop(state);
        Err(self.not_found(id))
    }

    fn not_found(&self, name: &str) -> ApiError {
        let directory = self.directory();
        let running = self.actors().into_iter().filter(ModelHandle::has_worker);
        let ids: BTreeSet<_> = running
            .map(|model| model.config.id.clone())
            .take(MAX_NAMES)
            .chain(directory.files().map(|(id, _)| id).take(MAX_NAMES + 1))
            .collect();
        let aliases = directory.config.aliases.keys();
        let has_more = ids.len() > MAX_NAMES || aliases.len() > MAX_NAMES;
        let names: Vec<_> = ids
            .iter()
            .take(MAX_NAMES)
            .chain(aliases.take(MAX_NAMES))
            .map(String::as_str)
            .chain(has_more.then_some("and others that /v1/models lists"))
            .collect();
        let available = if names.is_empty() {
            "none is available, so add one to the -models folder with `jitllm pull` or `jitllm convert`".to_owned()
        } else {
            format!("available: {}", names.join(", "))
        };
        let message = format!("there is no model `{}`; {available}", excerpt(name));
        ApiError::new(ErrorCode::ModelNotFound, message).with_param("model")
    }

    /// The id for a request that names no model: of the only loaded one, or else the only one.
    pub(crate) fn only_model(&self) -> Option<String> {
        let loaded = self.actors().into_iter().filter(ModelHandle::has_worker);
        let mut ids: BTreeSet<_> = loaded.map(|model| model.config.id.clone()).collect();
        if ids.is_empty() {
            ids.extend(self.entries().into_keys());
        }
        ids.pop_first().filter(|_| ids.is_empty())
    }

    /// Returns the model that the next request for `name` goes to.
    fn route(&self, name: &str) -> Result<ModelHandle, ApiError> {
        let directory = self.directory();
        let name = &directory.untagged(name);
        let mut canary = None;
        if directory.config.aliases.contains_key(name) {
            let mut state = self.state();
            let count = state.routed.entry(name.to_owned()).or_default();
            canary = directory.canary(name, *count);
            *count = count.wrapping_add(1);
        }
        let model = self.get(canary.unwrap_or(name))?;
        directory.check_enabled(&model.config.id)?;
        Ok(model)
    }

    pub(crate) async fn admit(
        &self,
        name: &str,
        arrival: &Arrival,
        demand: Demand,
    ) -> Result<RequestHandle, ApiError> {
        // A reload may end the actor between the lookup and the call, and the second lookup finds
        // its successor.
        for _ in 0..2 {
            let model = self.route(name)?;
            arrival
                .trace
                .note(|record, _| record.model.clone_from(&model.config.id));
            let key_permit = arrival
                .key
                .as_ref()
                .map(|key| self.key_limits.acquire(key))
                .transpose()?;
            self.retire_outdated_worker(&model).await;
            if let Some(result) = model.admit(arrival.clone(), demand).await {
                let mut handle = result?;
                handle.key_permit = key_permit;
                return Ok(handle);
            }
        }
        Err(ApiError::draining())
    }

    /// Returns every actor, with the outgoing ones last.
    pub(crate) fn actors(&self) -> Vec<ModelHandle> {
        let mut state = self.state();
        state.outgoing.retain(|model| !model.has_ended());
        state
            .models
            .values()
            .chain(&state.outgoing)
            .cloned()
            .collect()
    }

    pub(crate) async fn snapshots(&self) -> Vec<(ModelHandle, Snapshot)> {
        // An async closure here crashes incremental builds with rustc 1.95.
        let models = self.actors();
        let snapshots = join_all(models.iter().map(ModelHandle::snapshot)).await;
        models.into_iter().zip(snapshots).collect()
    }

    pub(crate) async fn stop_workers(&self) {
        join_all(self.actors().iter().map(ModelHandle::stop)).await;
    }

    /// Ends every child process, and waits until they are gone.
    pub async fn stop(&self) {
        self.stop_workers().await;
        self.pager.close().await;
    }
}
