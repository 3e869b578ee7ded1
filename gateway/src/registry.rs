//! The models that requests may name: those loaded by name, and the files of the models folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use futures_util::future::join_all;

use crate::error::excerpt;
use crate::model::{Model, Snapshot, Source};
use crate::{ApiError, ModelSettings, PagerLink};

pub struct Registry {
    folder: Option<PathBuf>,
    pub(crate) settings: ModelSettings,
    pub(crate) pager: Arc<PagerLink>,
    /// Models that have been asked for.
    models: Mutex<BTreeMap<String, Model>>,
}

/// Each `NAME.jlm` of a folder, by name.
pub fn model_files(folder: &Path) -> BTreeMap<String, PathBuf> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let models =
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "jlm") && path.is_file());
    models.filter_map(|path| Some((path.file_stem()?.to_str()?.to_owned(), path))).collect()
}

impl Registry {
    pub fn new(folder: Option<PathBuf>, settings: ModelSettings, pager: PagerLink) -> Self {
        Self { folder, settings, pager: Arc::new(pager), models: Mutex::default() }
    }

    fn models(&self) -> MutexGuard<'_, BTreeMap<String, Model>> {
        self.models.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn register(&self, id: &str, path: PathBuf) -> Model {
        let source =
            || Source { id: id.to_owned(), path, settings: self.settings.clone(), pager: self.pager.clone() };
        self.models().entry(id.to_owned()).or_insert_with(|| Model::new(source())).clone()
    }

    /// Loads a file now, under an id of its own.
    pub async fn load(&self, id: &str, path: PathBuf) -> Result<(), ApiError> {
        self.register(id, path).load().await
    }

    /// Every id that a request may name, with its file.
    pub(crate) fn files(&self) -> BTreeMap<String, PathBuf> {
        let mut files = self.folder.as_deref().map(model_files).unwrap_or_default();
        files.extend(
            self.known()
                .iter()
                .filter(|model| model.exists())
                .map(|model| (model.source.id.clone(), model.source.path.clone())),
        );
        files
    }

    /// An id is only compared with a listing and never made into a path, so it cannot leave the folder.
    pub(crate) fn get(&self, id: &str) -> Result<Model, ApiError> {
        if let Some(model) = self.models().get(id).filter(|model| model.exists()) {
            return Ok(model.clone());
        }
        let mut files = self.files();
        if let Some(path) = files.remove(id) {
            return Ok(self.register(id, path));
        }
        let available = if files.is_empty() {
            "none is available, so add one to the -models folder with `jitllm convert`".to_owned()
        } else {
            format!("available: {}", files.into_keys().collect::<Vec<_>>().join(", "))
        };
        let message = format!("there is no model `{}`; {available}", excerpt(id));
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
    }

    pub(crate) fn known(&self) -> Vec<Model> {
        self.models().values().cloned().collect()
    }

    pub(crate) async fn snapshots(&self) -> Vec<(Model, Snapshot)> {
        // An async closure here crashes incremental builds with rustc 1.95.
        let models = self.known();
        let snapshots = join_all(models.iter().map(Model::snapshot)).await;
        models.into_iter().zip(snapshots).collect()
    }

    /// Ends every child process, and waits until they are gone.
    pub async fn stop(&self) {
        join_all(self.known().iter().map(Model::stop)).await;
        self.pager.close().await;
    }
}
