//! Says whether models can be served. Anyone may ask, so the work does not grow with the folder.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::Registry;
use super::directory::Directory;
use super::file_cache::FileCache;
use crate::error::ApiError;
use crate::model::files::OpenedFiles;
use crate::model::handle::ModelHandle;
use crate::task::blocking;

/// Kubernetes gives a probe one second.
const PAGER_DEADLINE: Duration = Duration::from_millis(500);
const MAX_PROBLEMS: usize = 16;
/// A search that got past [`MAX_PROBLEMS`] holds for this many times as long as it took.
const SEARCH_REST: u32 = 50;

/// `Err` has the problems of some of the models, of which none can be served.
type Readiness = Result<(), Vec<String>>;

pub struct Health {
    pub readiness: Readiness,
    /// The faults in spite of which requests are answered.
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct LastSearch {
    /// It is tried first the next time.
    found: Option<String>,
    /// The problems that a long search found, and until when they stand.
    in_vain: Option<(Vec<String>, Instant)>,
}

#[derive(Clone, Default)]
pub struct SearchCache(Arc<Mutex<LastSearch>>);

/// Judges models that have no worker. One whose file opens loads on its first request.
struct StoredModels {
    directory: Arc<Directory>,
    files: FileCache,
    /// By id, what is already known to be wrong.
    problems: HashMap<String, String>,
}

impl StoredModels {
    fn check(&self, id: &str, path: &Path) -> Result<(), String> {
        let enabled = self.directory.check_enabled(id);
        enabled.map_err(|why| why.to_string())?;
        self.files.summary(path)?;
        self.problems.get(id).cloned().map_or(Ok(()), Err)
    }

    fn check_id(&self, id: &str) -> Readiness {
        match self.directory.entry(id) {
            Some(entry) => self.check(id, &entry.path).map_err(|why| vec![why]),
            None => Err(Vec::from_iter(self.problems.get(id).cloned())),
        }
    }

    /// Stops at the first model that can be served.
    fn search(&self, last: &mut LastSearch) -> Readiness {
        if last
            .found
            .as_ref()
            .is_some_and(|id| self.check_id(id).is_ok())
        {
            return Ok(());
        }
        let began = Instant::now();
        if let Some((problems, until)) = &last.in_vain
            && began < *until
        {
            return Err(problems.clone());
        }
        *last = LastSearch::default();
        let mut problems = Vec::new();
        for (id, path) in self.directory.files() {
            match self.check(&id, &path) {
                Ok(()) => {
                    last.found = Some(id);
                    return Ok(());
                }
                Err(why) if problems.len() < MAX_PROBLEMS => problems.push(why),
                Err(_) => {}
            }
        }
        if problems.len() == MAX_PROBLEMS {
            last.in_vain = Some((problems.clone(), began + began.elapsed() * SEARCH_REST));
        } else if problems.is_empty() {
            // A loaded model outlasts its file.
            problems.extend(self.problems.values().cloned());
        }
        Err(problems)
    }
}

impl Registry {
    /// Of the model that `name` stands for, or else of the server, which needs one model.
    pub(crate) async fn health(&self, name: Option<&str>) -> Result<Health, ApiError> {
        let directory = self.directory();
        let asked = name.map(|name| directory.id_of(name));
        let mut models = self.actors();
        models.retain(|model| asked.as_ref().is_none_or(|id| *id == model.config.id));
        // Only a model that has been loaded can have a fault that its file does not show.
        models.retain(|model| model.opened_files() != OpenedFiles::default());
        let has_worker = models.iter().any(ModelHandle::has_worker);
        if let Some(id) = &asked
            && !has_worker
            && directory.entry(id).is_none()
        {
            return Err(self.not_found(id));
        }
        let pager = match has_worker {
            true => self.pager_stats_within(PAGER_DEADLINE).await,
            false => None,
        };

        let mut warnings = Vec::from_iter(self.observer.faults_now().into_values());
        let mut problems = HashMap::new();
        let mut is_serving = false;
        for model in &models {
            let id = &model.config.id;
            if let Err(disabled) = directory.check_enabled(id) {
                problems.insert(id.clone(), disabled.to_string());
                continue;
            }
            let snapshot = model.snapshot().await;
            for (kind, why) in self.faults_of(model, &snapshot, pager.as_ref()).await {
                warnings.push(format!("{id}: {why}"));
                if kind.fails_requests() {
                    problems.insert(id.clone(), why);
                }
            }
            let has_worker = snapshot.loaded.is_some() && !snapshot.is_outgoing;
            is_serving |= has_worker && !problems.contains_key(id);
        }

        let stored = StoredModels {
            directory,
            files: self.files.clone(),
            problems,
        };
        let readiness = match asked {
            _ if is_serving => Ok(()),
            Some(id) => blocking(move || Ok(stored.check_id(&id))).await?,
            None => {
                let mut last = self.last_search.0.clone().lock_owned().await;
                blocking(move || Ok(stored.search(&mut last))).await?
            }
        };
        Ok(Health {
            readiness,
            warnings,
        })
    }
}
