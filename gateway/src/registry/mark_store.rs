//! Keeps marks in the state folder's `models.json`, which several servers may share, and which may
//! be deleted under them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::marks::Marks;
use super::overrides::{OverrideChanges, Overrides};
use crate::observe::Observer;
use crate::observe::fault::FaultKind;
use crate::state_folder::{self, LockedFolder, OVERRIDES_FILE};

const VERSION: u32 = 1;
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const RESTORE_PAUSE: Duration = Duration::from_secs(2);

type MarksById = BTreeMap<String, Marks>;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    models: MarksById,
}

pub struct MarkStore {
    folder: PathBuf,
    /// What the file held when this server started, or last wrote it.
    known: Mutex<MarksById>,
}

impl MarkStore {
    pub fn open(folder: PathBuf, observer: Arc<Observer>) -> Result<Arc<Self>, String> {
        let known = Mutex::new(read(&folder)?);
        let store = Arc::new(Self { folder, known });
        tokio::spawn(keep_restored(Arc::downgrade(&store), observer));
        Ok(store)
    }

    fn known(&self) -> MutexGuard<'_, MarksById> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn overrides(&self) -> BTreeMap<String, Overrides> {
        self.known()
            .iter()
            .map(|(id, marks)| (id.clone(), marks.overrides.clone()))
            .collect()
    }

    /// Returns the changes that take these back. It blocks.
    pub fn save(&self, changes: OverrideChanges) -> Result<OverrideChanges, String> {
        let failed = |error: io::Error| {
            let path = self.folder.join(OVERRIDES_FILE);
            let remedy = state_folder::remedy(&error);
            format!("cannot write {}: {error}; {remedy}", path.display())
        };
        let locked = LockedFolder::new(&self.folder, LOCK_PATIENCE).map_err(failed)?;
        let mut models = read(&self.folder)?;
        self.add_lost_marks(&mut models);
        let mut undo = OverrideChanges::new();
        for (id, change) in changes {
            undo.insert(id.clone(), models.entry(id).or_default().set(change));
        }
        let stored = Stored {
            version: VERSION,
            models,
        };
        locked.replace(OVERRIDES_FILE, &stored).map_err(failed)?;
        *self.known() = stored.models;
        Ok(undo)
    }

    /// Says whether `stored` had lost any.
    fn add_lost_marks(&self, stored: &mut MarksById) -> bool {
        let mut has_lost = false;
        for (id, marks) in self.known().iter() {
            has_lost |= stored.entry(id.clone()).or_default().merge(marks);
        }
        has_lost
    }

    fn restore(&self) -> Result<(), String> {
        if self.add_lost_marks(&mut read(&self.folder)?) {
            self.save(OverrideChanges::new())?;
        }
        Ok(())
    }
}

impl Drop for MarkStore {
    /// The folder may have been deleted just before the server stops.
    fn drop(&mut self) {
        if let Err(why) = self.restore() {
            tracing::warn!("{why}");
        }
    }
}

async fn keep_restored(store: Weak<MarkStore>, observer: Arc<Observer>) -> Option<()> {
    loop {
        tokio::time::sleep(RESTORE_PAUSE).await;
        let store = store.upgrade()?;
        let restored = tokio::task::spawn_blocking(move || store.restore()).await;
        observer.faults.set(FaultKind::Marks, restored.ok()?.err());
    }
}

fn read(folder: &Path) -> Result<MarksById, String> {
    let path = folder.join(OVERRIDES_FILE);
    let refused = |why: String| format!("{}: {why}, or use another -state", path.display());
    let text = match fs::read_to_string(&path) {
        Ok(text) => text,
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            return Ok(MarksById::new());
        }
        Err(error) => {
            return Err(refused(format!(
                "cannot read it: {error}; check its permissions"
            )));
        }
    };
    let mut stored: Stored = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| refused(format!("it is damaged ({error}); repair or remove it")))?;
    if stored.version > VERSION {
        return Err(refused("a newer jitllm wrote it; upgrade".into()));
    }
    let modified = path.metadata().and_then(|file| file.modified()).ok();
    let written_at = modified.and_then(|time| Timestamp::try_from(time).ok());
    for marks in stored.models.values_mut() {
        marks.date(written_at.unwrap_or_default());
    }
    Ok(stored.models)
}
