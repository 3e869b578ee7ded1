//! A model's config has all that is needed to start a worker for it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jitllm_model::ModelSpec;
use jitllm_proto::worker::Load;

use crate::observe::Observer;
use crate::pager::PagerLink;
use crate::settings::{ModelEntry, ModelSettings};

#[derive(Clone)]
pub struct ModelConfig {
    pub id: String,
    pub path: PathBuf,
    pub settings: ModelSettings,
    pub pager: Arc<PagerLink>,
    pub observer: Arc<Observer>,
}

impl ModelConfig {
    pub fn entry(&self) -> ModelEntry {
        ModelEntry {
            path: self.path.clone(),
            settings: self.settings.clone(),
        }
    }

    /// The model's own file, and then its draft's.
    pub fn files(&self) -> [Option<&Path>; 2] {
        let draft = self.settings.worker.speculation.draft.as_deref();
        [Some(&self.path), draft]
    }

    /// The caller adds the digest and the end tokens.
    pub(super) fn load_command(&self, spec: &ModelSpec) -> Load {
        let pager = self.pager.address().to_owned();
        let path = self.path.as_os_str().as_bytes().to_vec();
        Load {
            pager,
            path,
            ..self.settings.load_command(spec)
        }
    }
}
