//! The models that requests may name, and the actors of those that have been asked for.

mod change;
mod directory;
mod marks;
mod operations;
mod room;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
pub(crate) use directory::Directory;
pub use directory::model_files;
use futures_util::future::join_all;
pub(crate) use marks::FILE as MARKS_FILE;
pub use marks::MarksFile;
pub(crate) use operations::Operator;
use tokio::runtime::Handle;

use crate::access::Slots;
use crate::error::excerpt;
use crate::model::{Model, Snapshot, Source, Ticket};
use crate::{ApiError, Arrival, Entry, Observer, PagerLink, Setup};

struct Book {
    directory: Arc<Directory>,
    models: BTreeMap<String, Model>,
    /// Those that have been replaced or removed, while they finish their requests.
    outgoing: Vec<Model>,
    /// Requests so far to each alias.
    routed: HashMap<String, u32>,
}

pub struct Registry {
    pub(crate) pager: Arc<PagerLink>,
    pub(crate) observer: Arc<Observer>,
    book: Mutex<Book>,
    slots: Slots,
    /// Where actors run, whoever asks for them.
    runtime: Handle,
}

impl Registry {
    pub fn new(setup: Setup, pager: PagerLink, observer: Arc<Observer>) -> Self {
        let directory = Arc::new(Directory::new(setup));
        let (models, outgoing, routed) = Default::default();
        Self {
            pager: Arc::new(pager),
            observer,
            slots: Slots::default(),
            runtime: Handle::current(),
            book: Mutex::new(Book {
                directory,
                models,
                outgoing,
                routed,
            }),
        }
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn directory(&self) -> Arc<Directory> {
        self.book().directory.clone()
    }

    fn source(&self, id: &str, Entry { path, settings }: Entry) -> Source {
        Source {
            id: id.to_owned(),
            path,
            settings,
            pager: self.pager.clone(),
            observer: self.observer.clone(),
        }
    }

    pub async fn load(&self, id: &str) -> Result<(), ApiError> {
        self.get(id)?.load().await
    }

    /// Every model, whether or not it is disabled.
    pub(crate) fn entries(&self) -> BTreeMap<String, Entry> {
        let mut entries = self.directory().entries();
        let running = self
            .book()
            .models
            .clone()
            .into_iter()
            .filter(|(_, model)| model.has_worker());
        entries.extend(running.map(|(id, model)| (id, model.source.entry())));
        entries
    }

    /// The model of an id, or the main one of an alias.
    pub(crate) fn get(&self, name: &str) -> Result<Model, ApiError> {
        let mut book = self.book();
        let directory = book.directory.clone();
        let id = directory
            .setup
            .aliases
            .get(name)
            .map_or(name, |alias| &alias.model);
        // A loaded model outlasts its file.
        if let Some(model) = book
            .models
            .get(id)
            .filter(|model| model.has_worker() || model.source.path.exists())
        {
            return Ok(model.clone());
        } else if let Some(entry) = directory.entry(id) {
            let new = || Model::new(self.source(id, entry));
            let _runtime = self.runtime.enter();
            return Ok(book.models.entry(id.to_owned()).or_insert_with(new).clone());
        }
        drop(book);
        let names: Vec<_> = self
            .entries()
            .into_keys()
            .chain(directory.setup.aliases.keys().cloned())
            .collect();
        let available = if names.is_empty() {
            "none is available, so add one to the -models folder with `jitllm convert`".to_owned()
        } else {
            format!("available: {}", names.join(", "))
        };
        let message = format!("there is no model `{}`; {available}", excerpt(name));
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
    }

    /// The model that the next request for `name` goes to.
    fn route(&self, name: &str) -> Result<Model, ApiError> {
        let directory = self.directory();
        let canary = directory.setup.aliases.contains_key(name).then(|| {
            let mut book = self.book();
            let count = book.routed.entry(name.to_owned()).or_default();
            directory.canary(name, std::mem::replace(count, count.wrapping_add(1)))
        });
        let model = self.get(canary.flatten().unwrap_or(name))?;
        directory.check_enabled(&model.source.id).map(|()| model)
    }

    pub(crate) async fn admit(
        &self,
        name: &str,
        arrival: &Arrival,
        priority: i32,
    ) -> Result<Ticket, ApiError> {
        // A reload may end the actor between the look and the call, and the second look finds its successor.
        for _ in 0..2 {
            let model = self.route(name)?;
            arrival
                .trace
                .note(|record, _| record.model.clone_from(&model.source.id));
            let slot = arrival
                .key
                .as_ref()
                .map(|key| self.slots.take(key))
                .transpose()?;
            if let Some(result) = model.admit(arrival.clone(), priority).await {
                let mut ticket = result?;
                ticket.slot = slot;
                return Ok(ticket);
            }
        }
        Err(ApiError::draining())
    }

    /// Every actor, the outgoing ones last.
    pub(crate) fn known(&self) -> Vec<Model> {
        let mut book = self.book();
        book.outgoing.retain(|model| !model.has_ended());
        book.models
            .values()
            .chain(&book.outgoing)
            .cloned()
            .collect()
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
