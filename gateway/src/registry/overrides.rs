//! Keeps what operators have set with `jitllm-cli` across restarts, in the state folder's
//! `models.json`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use jitllm_devices::{Choice, CpuExperts};
use jitllm_planner::DeviceSettings;
use serde::{Deserialize, Serialize};

use crate::state_folder::OVERRIDES_FILE;

const VERSION: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    pub disabled: bool,
    pub budget: Option<BudgetOverride>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<DeviceOverride>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DeviceChoice {
    pub devices: Choice,
    pub gpu_layers: Option<u32>,
    #[serde(default, skip_serializing_if = "CpuExperts::is_auto")]
    pub cpu_experts: CpuExperts,
}

impl From<&DeviceSettings> for DeviceChoice {
    fn from(settings: &DeviceSettings) -> Self {
        Self {
            devices: settings.devices.clone(),
            gpu_layers: settings.gpu_layers,
            cpu_experts: settings.cpu_experts,
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DeviceOverride {
    pub set: DeviceChoice,
    /// The override lapses once the configuration says something other than this.
    pub configured: DeviceChoice,
}

impl DeviceOverride {
    pub fn applied_to(&self, settings: &DeviceSettings) -> DeviceSettings {
        DeviceSettings {
            devices: self.set.devices.clone(),
            gpu_layers: self.set.gpu_layers,
            cpu_experts: self.set.cpu_experts,
            ..*settings
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct BudgetOverride {
    /// `None` shares by demand.
    pub maxmem_bytes: Option<u64>,
    /// The override lapses once the configuration says something other than this.
    pub configured_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    models: BTreeMap<String, Overrides>,
}

#[derive(Clone)]
pub struct OverridesFile {
    pub folder: PathBuf,
}

impl OverridesFile {
    fn path(&self) -> PathBuf {
        self.folder.join(OVERRIDES_FILE)
    }

    pub(super) fn read(&self) -> Result<BTreeMap<String, Overrides>, String> {
        let path = self.path();
        let refused = |why: String| format!("{}: {why}, or use another -state", path.display());
        let text = match fs::read_to_string(&path) {
            Ok(text) => text,
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                return Ok(BTreeMap::new());
            }
            Err(error) => {
                return Err(refused(format!(
                    "cannot read it: {error}; check its permissions"
                )));
            }
        };
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(Stored {
                version: ..=VERSION,
                models,
            }) => Ok(models),
            Ok(_) => Err(refused("a newer jitllm wrote it; upgrade".into())),
            Err(error) => Err(refused(format!(
                "it is damaged ({error}); repair or remove it"
            ))),
        }
    }

    /// Changes only one model's overrides, since servers may share the folder.
    pub(super) fn write(&self, id: &str, overrides: Overrides) -> Result<(), String> {
        let failed = |error: io::Error| {
            format!(
                "cannot write {}: {error}; give the server a writable -state folder",
                self.path().display()
            )
        };
        let folder = fs::create_dir_all(&self.folder)
            .and_then(|()| File::open(&self.folder))
            .map_err(failed)?;
        // Where the file system has no locks, write without one.
        let _ = folder.lock();
        let mut models = self.read()?;
        models.insert(id.to_owned(), overrides);
        models.retain(|_, overrides| *overrides != Overrides::default());
        let replace = || {
            let stored = Stored {
                version: VERSION,
                models,
            };
            let draft = self.path().with_added_extension("part");
            let mut file = File::create(&draft)?;
            writeln!(file, "{}", serde_json::to_string_pretty(&stored)?)?;
            file.sync_all()?;
            fs::rename(draft, self.path())?;
            folder.sync_all()
        };
        replace().map_err(failed)
    }
}
