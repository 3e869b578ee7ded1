//! Works out what loading a model would take, without starting a worker.

use std::os::unix::ffi::OsStrExt;

use jitllm_container::ModelFile;
use jitllm_devices::Survey;
use jitllm_planner::{DeviceMemory, DeviceSelection, predict_placement};
use jitllm_proto::pager::{DeviceView, PredictReply, PredictRequest, QueryDevicesRequest};
use jitllm_proto::worker::LayerPlacement;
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
        let selection = DeviceSelection::new(self.settings.devices.clone(), || survey);
        let session = loaded.map_or(0, |loaded| loaded.ready.pager_session);
        let rooms = self
            .pager
            .query_devices(QueryDevicesRequest {
                session,
                devices: selection
                    .candidates()
                    .iter()
                    .map(DeviceView::from)
                    .collect(),
                dry_run: true,
            })
            .await?
            .rooms;
        let memory: Vec<_> = rooms.into_iter().map(DeviceMemory::from).collect();
        let limits = self.settings.worker_limits(file.spec());
        let budget = self.pager.stats().await?.budget_bytes;
        Ok(predict_placement(file, limits, budget, selection, &memory).into())
    }

    /// Refuses settings under which `-require-gpu` would fail every request.
    pub async fn check_required_gpu(&self, loaded: Option<&ReadyModel>) -> Result<(), ApiError> {
        // Each of several workers has devices of its own, and says so itself.
        if !self.settings.devices.require_gpu || !self.settings.workers.is_one() {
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
            limits: Some(self.settings.weight_limits()),
            session: loaded.map(|loaded| loaded.ready.pager_session),
            reserve_bytes: self.settings.scratch_bytes(file.spec(), budget),
            measure,
        };
        Ok((file, self.pager.predict(request).await?))
    }
}
