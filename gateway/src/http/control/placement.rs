//! Shows each model's memory budget and devices, changes them, and predicts what a change would do.

use std::str::FromStr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jitllm_api::{ModelName, Placement, PlacementRequest, Placements, UnloadedBudget};
use jitllm_devices::{Choice, CpuExperts, Workers};
use jitllm_planner::DeviceSettings;
use jitllm_proto::pager::{PlaceRequest, StatsReply};
use jitllm_sys::units::parse_size;
use serde_json::Value;

use crate::error::ApiError;
use crate::http::common::fields::{Fields, QueryParams, expected};
use crate::http::state::{AppState, JsonResult};
use crate::model::config::ModelConfig;
use crate::model::handle::{ModelHandle, MoveError};
use crate::model::planning::survey_devices;
use crate::model::prediction::predict_speed;

use crate::task::run_to_completion;
use crate::to_api::pager_stats;

#[utoipa::path(get, path = "/jitllm/v1/place", operation_id = "show_placement",
    summary = "What `jitllm-cli place -json` prints",
    params(("model" = Option<ModelName>, Query)),
    responses((status = 200, body = Placements)),
)]
pub async fn show(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Placements> {
    let asked = query
        .get("model")
        .map(|name| app.registry.get(name))
        .transpose()?;
    let pager = app.registry.pager.stats().await?;
    Ok(Json(current_placements(&app, asked.as_ref(), &pager).await))
}

async fn current_placements(
    app: &AppState,
    asked: Option<&ModelHandle>,
    pager: &StatsReply,
) -> Placements {
    let mut entries = app.registry.entries();
    let mut models = Vec::new();
    entries.retain(|id, _| asked.is_none_or(|asked| asked.config.id == *id));
    for (model, snapshot) in app.registry.snapshots().await {
        if let Some(loaded) = snapshot.loaded.filter(|_| !snapshot.is_outgoing)
            && entries.remove(&model.config.id).is_some()
        {
            let paging = loaded.paging_stats(pager).unwrap_or_default();
            models.push(Placement {
                model: loaded.summary(&model.config, &snapshot.placement),
                resident_bytes: paging.resident_bytes,
                budget_bytes: paging.budget_bytes,
                fits: paging.host_bytes <= paging.budget_bytes,
                read_bytes_per_token: paging.read_bytes_per_token,
                min_bytes: paging.least_bytes,
                maxmem_bytes: model.config.settings.maxmem,
                recent_demand_seconds: paging.recent_demand_seconds,
                workers: snapshot.workers,
            });
        }
    }
    let unloaded = entries.into_iter().map(|(id, entry)| UnloadedBudget {
        id,
        maxmem_bytes: entry.settings.maxmem,
        pinned: entry.settings.pin,
        devices: entry.settings.devices.devices.to_string(),
        gpu_layers: entry.settings.devices.gpu_layers,
        cpu_experts: entry.settings.devices.cpu_experts.to_string(),
    });
    Placements {
        pager: pager_stats(pager),
        models,
        unloaded: unloaded.collect(),
        predictions: Vec::new(),
    }
}

/// Returns `None` for `auto`.
fn parse_maxmem(value: Value) -> Result<Option<u64>, ApiError> {
    let bytes = match &value {
        Value::String(text) if text.eq_ignore_ascii_case("auto") => return Ok(None),
        Value::String(text) => parse_size(text).ok(),
        other => other.as_u64(),
    };
    bytes.map(Some).ok_or_else(|| {
        expected(
            "maxmem",
            "a number of bytes, a size such as \"1.5G\", or \"auto\"",
            &value,
        )
    })
}

/// Returns `None` for `all`.
fn parse_gpu_layers(value: Value) -> Result<Option<u32>, ApiError> {
    match &value {
        Value::String(text) if text.eq_ignore_ascii_case("all") => Ok(None),
        other => (other
            .as_u64()
            .and_then(|count| count.try_into().ok())
            .map(Some))
        .ok_or_else(|| expected("gpu_layers", "a number of blocks, or \"all\"", &value)),
    }
}

/// Reads a number or a text as its flag would.
fn parse_as_flag<T: FromStr>(value: &Value) -> Result<T, T::Err> {
    match value {
        Value::String(text) => text.parse(),
        other => other.to_string().parse(),
    }
}

fn parse_cpu_experts(value: Value) -> Result<CpuExperts, ApiError> {
    let wanted = "a number of blocks, \"auto\", \"all\" or \"none\"";
    parse_as_flag(&value).map_err(|_| expected("cpu_experts", wanted, &value))
}

fn parse_workers(value: Value) -> Result<Workers, ApiError> {
    parse_as_flag(&value)
        .map_err(|why| ApiError::invalid("workers", format!("is not valid: {why}")))
}

/// A request asks these of one model. `None` leaves a setting as it is.
struct Changes {
    maxmem: Option<Option<u64>>,
    devices: Option<Choice>,
    gpu_layers: Option<Option<u32>>,
    cpu_experts: Option<CpuExperts>,
    workers: Option<Workers>,
}

impl Changes {
    fn is_empty(&self) -> bool {
        self.maxmem.is_none() && !self.moves_layers()
    }

    fn moves_layers(&self) -> bool {
        self.devices.is_some()
            || self.gpu_layers.is_some()
            || self.cpu_experts.is_some()
            || self.workers.is_some()
    }

    /// Returns the model's config with these changes, and refuses what cannot work.
    async fn applied_to(
        &self,
        model: &ModelHandle,
        app: &AppState,
    ) -> Result<ModelConfig, ApiError> {
        let mut config = ModelConfig::clone(&model.config);
        config.settings.maxmem = self.maxmem.unwrap_or(config.settings.maxmem);
        if !self.moves_layers() {
            return Ok(config);
        }
        let old = config.settings.devices;
        let configured = app
            .registry
            .directory()
            .configured(&config.id)
            .devices
            .gpu_layers;
        let unchanged = match self.devices {
            None => old.gpu_layers,
            Some(Choice::Cpu) => None,
            // A count that was set for other devices does not carry over.
            Some(_) => configured,
        };
        config.settings.devices = DeviceSettings {
            devices: self.devices.clone().unwrap_or(old.devices),
            gpu_layers: self.gpu_layers.unwrap_or(unchanged),
            cpu_experts: self.cpu_experts.unwrap_or(old.cpu_experts),
            ..old
        };
        if let Some(workers) = &self.workers {
            config.settings.workers = workers.clone();
        }
        config
            .settings
            .check_placement()
            .map_err(ApiError::invalid_setting)?;
        config
            .plan_workers()
            .await
            .map_err(ApiError::into_invalid_setting)?;
        if let named @ Choice::Named(_) = &config.settings.devices.devices
            && let Some(why) = named.missing(&survey_devices(false).await?)
        {
            return Err(ApiError::invalid_setting(why).with_param("devices"));
        }
        config
            .check_required_gpu(model.snapshot().await.loaded.as_deref())
            .await
            .map_err(ApiError::into_invalid_setting)?;
        Ok(config)
    }
}

pub struct PlacementTask {
    model: Option<String>,
    changes: Changes,
    rebalance: bool,
    dry_run: bool,
}

pub fn parse_placement_request(mut body: Fields) -> Result<PlacementTask, ApiError> {
    let choice = |text: String| {
        text.parse()
            .map_err(|why| ApiError::invalid("devices", format!("is not valid: {why}")))
    };
    let task = PlacementTask {
        model: body.string("model")?,
        changes: Changes {
            maxmem: body.take("maxmem").map(parse_maxmem).transpose()?,
            devices: body.string("devices")?.map(choice).transpose()?,
            gpu_layers: body.take("gpu_layers").map(parse_gpu_layers).transpose()?,
            cpu_experts: body
                .take("cpu_experts")
                .map(parse_cpu_experts)
                .transpose()?,
            workers: body.take("workers").map(parse_workers).transpose()?,
        },
        rebalance: body.flag("rebalance")? == Some(true),
        dry_run: body.flag("dry_run")? == Some(true),
    };
    if !task.changes.is_empty() && task.model.is_none() {
        return Err(body.missing("model", "the id of the model to change"));
    }
    body.refuse_rest()?;
    Ok(task)
}

async fn apply(app: &AppState, task: &PlacementTask) -> Result<(), ApiError> {
    let registry = &app.registry;
    let changes = &task.changes;
    if let Some(name) = &task.model
        && !changes.is_empty()
    {
        let model = registry.get(name)?;
        let config = changes.applied_to(&model, app).await?;
        let devices = changes.moves_layers().then(|| (&config.settings).into());
        app.operator.place(name, changes.maxmem, devices).await?;
        if changes.moves_layers()
            && let Err(error) = registry.get(name)?.move_layers(true).await
        {
            // Workers that cannot start now would fail the model's next load too.
            if matches!(error, MoveError::Refused(_))
                && config.settings.workers != model.config.settings.workers
            {
                let before = (&model.config.settings).into();
                app.operator.place(name, None, Some(before)).await?;
            }
            return Err(error.into());
        }
    }
    if task.rebalance {
        for (model, snapshot) in registry.snapshots().await {
            // A move asks the drivers again, and tries devices that have failed.
            if snapshot.placement.is_short {
                model.move_layers(false).await?;
            }
        }
    }
    Ok(())
}

async fn carry_out(app: Arc<AppState>, task: PlacementTask) -> Result<Placements, ApiError> {
    let registry = &app.registry;
    if !task.dry_run {
        apply(&app, &task).await?;
    }
    let asked = task.model.map(|name| registry.get(&name)).transpose()?;
    let mut request = PlaceRequest {
        rebalance: task.rebalance,
        dry_run: task.dry_run,
        ..PlaceRequest::default()
    };
    let mut predictions = Vec::new();
    if task.dry_run {
        let models = match &asked {
            Some(model) => vec![model.clone()],
            None => registry
                .actors()
                .into_iter()
                .filter(ModelHandle::has_worker)
                .collect(),
        };
        for model in models {
            let config = task.changes.applied_to(&model, &app).await?;
            let snapshot = model.snapshot().await;
            if let Some(loaded) = &snapshot.loaded {
                let limits = config.settings.weight_limits();
                request.changes.extend(loaded.limits_by_session(limits));
            }
            let prediction = predict_speed(config, snapshot).await;
            predictions.push(prediction.map_err(ApiError::into_invalid_setting)?);
        }
    }
    let pager = registry.pager.place(request).await?;
    Ok(Placements {
        predictions,
        ..current_placements(&app, asked.as_ref(), &pager).await
    })
}

#[utoipa::path(post, path = "/jitllm/v1/place", operation_id = "change_placement",
    summary = "Move a budget or blocks",
    request_body = PlacementRequest,
    responses((status = 200, body = Placements)),
)]
pub async fn change(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<Placements> {
    let task = parse_placement_request(body)?;
    run_to_completion(carry_out(app, task)).await.map(Json)
}
