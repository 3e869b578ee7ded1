//! Works out what loading a model would take, without starting a worker.

use std::os::unix::ffi::OsStrExt;

use jitllm_container::ModelFile;
use jitllm_devices::Survey;
use jitllm_proto::pager::{PredictReply, PredictRequest, QueryDevicesRequest};
use jitllm_proto::worker::LayerPlacement;
use jitllm_worker::Wish;
use tokio::sync::Mutex;

use super::config::ModelConfig;
use super::ready::ReadyModel;
use crate::error::ApiError;
use crate::task::blocking;

/// Lists the GPUs. Calls take turns, since each starts a process that loads every driver.
pub async fn survey_devices(measure: bool) -> Result<Survey, ApiError> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    blocking(move || {
        let survey = Survey::take(measure);
        drop(turn);
        Ok(survey)
    })
    .await
}

impl ModelConfig {
    /// Returns where the layers would run while this model alone is busy.
    pub async fn plan_placement(
        &self,
        file: &ModelFile,
        loaded: Option<&ReadyModel>,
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
    pub async fn check_required_gpu(&self, loaded: Option<&ReadyModel>) -> Result<(), ApiError> {
        if !self.settings.devices.require_gpu {
            return Ok(());
        }
        let path = self.path.clone();
        let file = blocking(move || Ok(ModelFile::open(&path)?)).await?;
        let survey = survey_devices(false).await?;
        let placement = self.plan_placement(&file, loaded, survey).await?;
        if placement.is_short {
            let message = format!("-require-gpu is set, but {}", placement.note());
            return Err(ApiError::no_device(message));
        }
        Ok(())
    }

    /// Asks the pager what these settings would get in place of those of `loaded`. It refuses what
    /// cannot work.
    pub async fn predict_budget(
        &self,
        loaded: Option<&ReadyModel>,
        measure: bool,
    ) -> Result<(ModelFile, PredictReply), ApiError> {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        let file = blocking(move || Ok(ModelFile::open(&path)?)).await?;
        let budget = self.pager.stats().await?.budget_bytes;
        let request = PredictRequest {
            path: file.path().as_os_str().as_bytes().to_vec(),
            terms: Some(self.settings.weight_limits()),
            session: loaded.map(|loaded| loaded.ready.pager_session),
            reserve_bytes: self.settings.scratch_bytes(file.spec(), budget),
            measure,
        };
        Ok((file, self.pager.predict(request).await?))
    }
}
