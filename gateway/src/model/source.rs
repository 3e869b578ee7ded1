//! What a model is loaded from, and what loading it would take.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use jitllm_container::{ModelFile, ModelSpec};
use jitllm_proto::pager::{PredictReply, PredictRequest};
use jitllm_proto::worker::Load;

use super::Loaded;
use crate::error::blocking;
use crate::{ApiError, Entry, ModelSettings, PagerLink};

#[derive(Clone)]
pub struct Source {
    pub id: String,
    pub path: PathBuf,
    pub settings: ModelSettings,
    pub pager: Arc<PagerLink>,
}

impl Source {
    pub fn entry(&self) -> Entry {
        Entry { path: self.path.clone(), settings: self.settings.clone() }
    }

    /// Without the digest and the end tokens.
    pub(super) fn load_command(&self, spec: &ModelSpec) -> Load {
        let (pager, path) = (self.pager.address().to_owned(), self.path.as_os_str().as_bytes().to_vec());
        Load { pager, path, ..self.settings.load_command(spec) }
    }

    /// Asks the pager what these settings would get in place of those of `loaded`. It refuses what cannot work.
    pub async fn predict(
        &self,
        loaded: Option<&Loaded>,
        measure: bool,
    ) -> Result<(ModelFile, PredictReply), ApiError> {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        let file = blocking(move || Ok(ModelFile::open(&path)?)).await?;
        let budget = self.pager.stats().await?.budget_bytes;
        let request = PredictRequest {
            path: file.path().as_os_str().as_bytes().to_vec(),
            terms: Some(self.settings.terms()),
            session: loaded.map(|loaded| loaded.ready.pager_session),
            reserve_bytes: self.settings.scratch_bytes(file.spec(), budget),
            measure,
        };
        Ok((file, self.pager.predict(request).await?))
    }
}
