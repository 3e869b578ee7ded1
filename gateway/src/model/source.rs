//! What a model is loaded from, and what loading it would take.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use jitllm_container::{ModelFile, ModelSpec};
use jitllm_devices::Survey;
use jitllm_proto::pager::{PredictReply, PredictRequest, QueryDevicesRequest};
use jitllm_proto::worker::{LayerPlacement, Load};
use jitllm_worker::Wish;
use tokio::sync::Mutex;

use super::Loaded;
use crate::error::blocking;
use crate::{ApiError, Entry, ModelSettings, Observer, PagerLink};

/// One at a time, since each starts a process that loads every driver.
pub async fn survey(measure: bool) -> Result<Survey, ApiError> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    blocking(move || Ok((Survey::take(measure), turn).0)).await
}

#[derive(Clone)]
pub struct Source {
    pub id: String,
    pub path: PathBuf,
    pub settings: ModelSettings,
    pub pager: Arc<PagerLink>,
    pub observer: Arc<Observer>,
}

impl Source {
    pub fn entry(&self) -> Entry {
        Entry {
            path: self.path.clone(),
            settings: self.settings.clone(),
        }
    }

    /// Without the digest and the end tokens.
    pub(super) fn load_command(&self, spec: &ModelSpec) -> Load {
        let pager = self.pager.address().to_owned();
        let path = self.path.as_os_str().as_bytes().to_vec();
        Load {
            pager,
            path,
            ..self.settings.load_command(spec)
        }
    }

    /// Where the blocks would be while this model alone is busy.
    pub async fn foresee(
        &self,
        file: &ModelFile,
        loaded: Option<&Loaded>,
        survey: Survey,
    ) -> Result<LayerPlacement, ApiError> {
        let wish = Wish::new(self.settings.devices.place(), || survey)
            .map_err(|error| ApiError::engine(error.to_string()))?;
        let session = loaded.map_or(0, |loaded| loaded.ready.pager_session);
        let rooms = self
            .pager
            .query_devices(QueryDevicesRequest {
                session,
                devices: wish.views(),
                dry_run: true,
            })
            .await?
            .rooms;
        let load = self.settings.load_command(file.spec());
        let budget = self.pager.stats().await?.budget_bytes;
        Ok(jitllm_worker::foresee(file, &load, budget, wish, &rooms))
    }

    /// Refuses settings under which `-require-gpu` would fail every request.
    pub async fn check_required_gpu(&self, loaded: Option<&Loaded>) -> Result<(), ApiError> {
        if !self.settings.devices.require_gpu {
            return Ok(());
        }
        let path = self.path.clone();
        let file = blocking(move || Ok(ModelFile::open(&path)?)).await?;
        match self.foresee(&file, loaded, survey(false).await?).await? {
            blocks if blocks.is_short => Err(ApiError::no_device(format!(
                "-require-gpu is set, but {}",
                blocks.note()
            ))),
            _ => Ok(()),
        }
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
