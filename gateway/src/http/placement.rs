//! `place`: budgets and devices, changes to them, and what a change would do.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jitllm_devices::Choice;
use jitllm_proto::pager::{PlaceRequest, StatsReply};
use jitllm_sys::units::parse_size;
use serde_json::Value;

use super::control::{Reply, frames_of};
use super::fields::{Fields, Parameters, expected};
use super::operations::to_the_end;
use crate::api::{Placement, Placements, UnloadedBudget};
use crate::model::predict;
use crate::model::{Model, Source, survey};
use crate::{ApiError, DeviceSettings, Server};

pub async fn show(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Reply<Placements> {
    let asked = query
        .get("model")
        .map(|name| server.registry.get(name))
        .transpose()?;
    Ok(Json(
        table(
            &server,
            asked.as_ref(),
            &server.registry.pager.stats().await?,
        )
        .await,
    ))
}

async fn table(server: &Server, asked: Option<&Model>, pager: &StatsReply) -> Placements {
    let mut entries = server.registry.entries();
    let mut models = Vec::new();
    entries.retain(|id, _| asked.is_none_or(|asked| asked.source.id == *id));
    for (model, now) in server.registry.snapshots().await {
        if let Some(loaded) = now.loaded.filter(|_| !now.is_outgoing)
            && entries.remove(&model.source.id).is_some()
        {
            let frames = frames_of(pager, &loaded);
            models.push(Placement {
                model: loaded.summary(&model.source, &now.blocks),
                resident_bytes: frames.resident_bytes,
                budget_bytes: frames.budget_bytes,
                fits: frames.host_bytes <= frames.budget_bytes,
                read_bytes_per_token: frames.read_bytes_per_token,
                least_bytes: frames.least_bytes,
                maxmem_bytes: model.source.settings.maxmem,
                recent_demand_seconds: frames.recent_demand_seconds,
            });
        }
    }
    let unloaded = entries.into_iter().map(|(id, entry)| UnloadedBudget {
        id,
        maxmem_bytes: entry.settings.maxmem,
        pinned: entry.settings.pin,
        devices: entry.settings.devices.devices.to_string(),
        gpu_layers: entry.settings.devices.gpu_layers,
    });
    Placements {
        pager: pager.into(),
        models,
        unloaded: unloaded.collect(),
        predictions: Vec::new(),
    }
}

/// `None` for `auto`.
fn budget(value: Value) -> Result<Option<u64>, ApiError> {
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

/// `None` for `all`.
fn layers(value: Value) -> Result<Option<u32>, ApiError> {
    match &value {
        Value::String(text) if text.eq_ignore_ascii_case("all") => Ok(None),
        other => (other
            .as_u64()
            .and_then(|count| count.try_into().ok())
            .map(Some))
        .ok_or_else(|| expected("gpu_layers", "a number of blocks, or \"all\"", &value)),
    }
}

/// What a request asks of one model. `None` leaves a setting as it is.
struct Changes {
    maxmem: Option<Option<u64>>,
    devices: Option<Choice>,
    gpu_layers: Option<Option<u32>>,
}

impl Changes {
    fn moves_blocks(&self) -> bool {
        self.devices.is_some() || self.gpu_layers.is_some()
    }

    /// Refuses what cannot work.
    async fn applied_to(&self, model: &Model, server: &Server) -> Result<Source, ApiError> {
        let mut source = Source::clone(&model.source);
        source.settings.maxmem = self.maxmem.unwrap_or(source.settings.maxmem);
        if !self.moves_blocks() {
            return Ok(source);
        }
        let old = source.settings.devices;
        let configured = server
            .registry
            .directory()
            .configured(&source.id)
            .devices
            .gpu_layers;
        // A count that was set for other devices does not carry over.
        let gpu_layers = self
            .gpu_layers
            .unwrap_or(configured.filter(|_| self.devices != Some(Choice::Cpu)));
        source.settings.devices = DeviceSettings {
            devices: self.devices.clone().unwrap_or(old.devices),
            gpu_layers,
            ..old
        };
        source
            .settings
            .devices
            .check()
            .map_err(|why| ApiError::engine(why).into_refusal())?;
        if let named @ Choice::Named(_) = &source.settings.devices.devices
            && let Some(why) = named.missing(&survey(false).await?)
        {
            return Err(ApiError::engine(why).into_refusal().about("devices"));
        }
        source
            .check_required_gpu(model.snapshot().await.loaded.as_deref())
            .await
            .map_err(ApiError::into_refusal)?;
        Ok(source)
    }
}

pub async fn change(State(server): State<Arc<Server>>, mut body: Fields) -> Reply<Placements> {
    let name = body.string("model")?;
    let choice = |text: String| {
        text.parse()
            .map_err(|why| ApiError::invalid("devices", format!("is not valid: {why}")))
    };
    let changes = Changes {
        maxmem: body.take("maxmem").map(budget).transpose()?,
        devices: body.string("devices")?.map(choice).transpose()?,
        gpu_layers: body.take("gpu_layers").map(layers).transpose()?,
    };
    let rebalance = body.flag("rebalance")? == Some(true);
    let dry_run = body.flag("dry_run")? == Some(true);
    let is_change = changes.maxmem.is_some() || changes.moves_blocks();
    if is_change && name.is_none() {
        return Err(body.missing("model", "the id of the model to change"));
    }
    body.refuse_rest()?;
    to_the_end(async move {
        let registry = &server.registry;
        let mut predictions = Vec::new();
        let mut request = PlaceRequest {
            rebalance,
            dry_run,
            ..PlaceRequest::default()
        };
        if let Some(name) = name.as_ref().filter(|_| is_change && !dry_run) {
            let devices = changes
                .applied_to(&registry.get(name)?, &server)
                .await?
                .settings
                .devices;
            server
                .operator
                .place(
                    name,
                    changes.maxmem,
                    changes.moves_blocks().then_some(devices),
                )
                .await?;
            if changes.moves_blocks() {
                registry.get(name)?.place(true).await?;
            }
        }
        if rebalance && !dry_run {
            // These ask the drivers again, and try devices that have failed.
            for (model, _) in registry
                .snapshots()
                .await
                .into_iter()
                .filter(|(_, now)| now.blocks.is_short)
            {
                model.place(false).await?;
            }
        }
        let asked = name.map(|name| registry.get(&name)).transpose()?;
        let concerned = asked
            .clone()
            .map_or_else(|| registry.known(), |model| vec![model]);
        for model in concerned
            .iter()
            .filter(|model| dry_run && (asked.is_some() || model.has_worker()))
        {
            let source = changes.applied_to(model, &server).await?;
            let now = model.snapshot().await;
            request.changes.extend(
                now.loaded
                    .as_ref()
                    .map(|loaded| (loaded.ready.pager_session, source.settings.terms())),
            );
            predictions.push(predict(source, now).await.map_err(ApiError::into_refusal)?);
        }
        let pager = registry.pager.place(request).await?;
        Ok(Placements {
            predictions,
            ..table(&server, asked.as_ref(), &pager).await
        })
    })
    .await
}
