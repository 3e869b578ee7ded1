//! Plans a model's workers, and refuses an arrangement that cannot work.

use jitllm_container::ModelFile;
use jitllm_devices::Survey;
use jitllm_paging::{HEADROOM_DIVISOR, WeightLayout};
use jitllm_planner::WorkerPlan;
use jitllm_sys::cores::Cores;
use jitllm_sys::units::size;

use super::config::ModelConfig;
use super::planning::survey_devices;
use crate::error::ApiError;
use crate::task::blocking;

/// Copies of the weights for NUMA nodes may take this part of the budget. The rest is for KV.
const COPIES_SHARE: f64 = 0.75;

impl ModelConfig {
    pub async fn plan_workers(&self) -> Result<Vec<WorkerPlan>, ApiError> {
        let settings = &self.settings;
        let choice = settings.worker_choice();
        let plan = |survey, most_copies| {
            let plans = choice.plan(survey, &Cores::now(), most_copies);
            plans.map_err(ApiError::invalid_setting)
        };
        let no_gpus = Survey::default();
        if settings.workers.is_one() {
            return plan(&no_gpus, 0);
        }
        choice.check().map_err(ApiError::invalid_setting)?;
        let survey = match choice.needs_survey() {
            true => &survey_devices(false).await?,
            false => &no_gpus,
        };
        let path = self.path.clone();
        let file = blocking(move || Ok(ModelFile::open(&path)?)).await?;
        let budget = self.pager.stats().await?.budget_bytes;
        let count = plan(survey, 0)?.len() as u64;
        let scratch = count * settings.scratch_bytes(file.spec(), budget);
        let left = budget.saturating_sub(scratch);
        let floor = WeightLayout::of(&file).floor(settings.maxmem, settings.pin, left);
        if count > 1 && floor + budget / HEADROOM_DIVISOR > left {
            return Err(ApiError::no_memory(format!(
                "the budget of {} has no room for {count} workers of {}, which need {} for weights \
                 and {} to compute; raise -host-mem, or lower -workers or -max-batch",
                size(budget),
                self.id,
                size(floor),
                size(scratch)
            )));
        }
        let most_copies = match settings.maxmem {
            Some(_) => 0,
            None => (COPIES_SHARE * left as f64) as u64 / file.weight_bytes().max(1),
        };
        plan(survey, most_copies as usize)
    }
}
