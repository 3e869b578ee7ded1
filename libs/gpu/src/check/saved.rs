//! Keeps a device's trials in the cache folder. Losing them costs only another check.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::PathBuf;

use jitllm_devices::{Adapter, Trial};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::adapter::Features;
use crate::faults::Faults;
use crate::kernel::TEMPLATES;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// Only for whoever reads the file.
    device: String,
    pub trials: Vec<Trial>,
    /// At the trial after those, none of which has ended.
    pub attempts: u32,
    pub seconds: f64,
}

/// It is locked, so that processes which start together check once, and time undisturbed.
pub struct SavedChecks {
    /// `None` during a drill, and where the folder cannot be written.
    file: Option<File>,
    pub record: Record,
}

impl SavedChecks {
    pub fn open(adapter: &Adapter, features: Features) -> Self {
        let device = format!("{}, {}", adapter.name, adapter.driver);
        let version = env!("CARGO_PKG_VERSION");
        let key = xxh3_64(format!("{device} {features:?} {version} {TEMPLATES:?}").as_bytes());
        let folder = jitllm_sys::host::xdg_folder("XDG_CACHE_HOME", ".cache").join("gpu");
        let is_drill = !Faults::asked().wrong.is_empty();
        let mut file = (!is_drill).then(|| open_locked(folder, key)).flatten();
        let mut text = Vec::new();
        if let Some(file) = &mut file {
            let _ = file.read_to_end(&mut text);
        }
        Self {
            file,
            record: Record {
                device,
                ..serde_json::from_slice(&text).unwrap_or_default()
            },
        }
    }

    pub fn write(&mut self) {
        if let Some(file) = &mut self.file
            && file.set_len(0).and_then(|()| file.rewind()).is_ok()
        {
            let _ = serde_json::to_writer_pretty(file, &self.record);
        }
    }
}

fn open_locked(folder: PathBuf, key: u64) -> Option<File> {
    fs::create_dir_all(&folder).ok()?;
    let mut options = File::options();
    let options = options.read(true).write(true).create(true);
    let file = options.open(folder.join(format!("{key:016x}.json"))).ok()?;
    // Where the file system has no locks, go on without one.
    let _ = file.lock();
    Some(file)
}
