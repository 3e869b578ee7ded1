//! `place`: the budgets, changes to them, and what a change would do.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jitllm_paging::Geometry;
use jitllm_proto::pager::{PlaceRequest, StatsReply};
use jitllm_sys::units::parse_size;
use serde_json::Value;

use super::control::{Reply, frames_of};
use super::fields::{Fields, Parameters, expected};
use super::operations::to_the_end;
use crate::api::{Placement, Placements, Prediction, UnloadedBudget};
use crate::model::{Model, Source};
use crate::{ApiError, Server};

pub async fn show(State(server): State<Arc<Server>>, Parameters(query): Parameters) -> Reply<Placements> {
    let asked = query.get("model").map(|name| server.registry.get(name)).transpose()?;
    Ok(Json(table(&server, asked.as_ref(), &server.registry.pager.stats().await?).await))
}

async fn table(server: &Server, asked: Option<&Model>, pager: &StatsReply) -> Placements {
    let (mut entries, mut models) = (server.registry.entries(), Vec::new());
    entries.retain(|id, _| asked.is_none_or(|asked| asked.source.id == *id));
    for (model, now) in server.registry.snapshots().await {
        if let Some(loaded) = now.loaded.filter(|_| !now.is_outgoing)
            && entries.remove(&model.source.id).is_some()
        {
            let frames = frames_of(pager, &loaded);
            models.push(Placement {
                model: loaded.summary(&model.source),
                resident_bytes: frames.resident_bytes,
                budget_bytes: frames.budget_bytes,
                fits: loaded.model.weight_bytes <= frames.budget_bytes,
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
    });
    Placements { pager: pager.into(), models, unloaded: unloaded.collect(), predictions: Vec::new() }
}

/// `None` for `auto`.
fn budget(value: Value) -> Result<Option<u64>, ApiError> {
    let bytes = match &value {
        Value::String(text) if text.eq_ignore_ascii_case("auto") => return Ok(None),
        Value::String(text) => parse_size(text).ok(),
        other => other.as_u64(),
    };
    bytes
        .map(Some)
        .ok_or_else(|| expected("maxmem", "a number of bytes, a size such as \"1.5G\", or \"auto\"", &value))
}

pub async fn change(State(server): State<Arc<Server>>, mut body: Fields) -> Reply<Placements> {
    let name = body.string("model")?;
    let maxmem = body.take("maxmem").map(budget).transpose()?;
    let (rebalance, dry_run) = (body.flag("rebalance")? == Some(true), body.flag("dry_run")? == Some(true));
    if maxmem.is_some() && name.is_none() {
        return Err(body.missing("model", "the id whose budget `maxmem` sets"));
    }
    body.refuse_rest()?;
    to_the_end(async move {
        let (registry, mut predictions) = (&server.registry, Vec::new());
        let mut request = PlaceRequest { rebalance, dry_run, ..PlaceRequest::default() };
        if let (Some(name), Some(maxmem), false) = (&name, maxmem, dry_run) {
            server.operator.set_budget(name, maxmem).await?;
        }
        let asked = name.map(|name| registry.get(&name)).transpose()?;
        let concerned = asked.clone().map_or_else(|| registry.known(), |model| vec![model]);
        for model in concerned.iter().filter(|model| dry_run && (asked.is_some() || model.has_worker())) {
            predictions.push(predict(model, maxmem, &mut request).await.map_err(ApiError::into_refusal)?);
        }
        let pager = registry.pager.place(request).await?;
        Ok(Placements { predictions, ..table(&server, asked.as_ref(), &pager).await })
    })
    .await
}

/// Also adds the change to `request`, if the model is loaded.
async fn predict(
    model: &Model,
    maxmem: Option<Option<u64>>,
    request: &mut PlaceRequest,
) -> Result<Prediction, ApiError> {
    let (mut source, now) = (Source::clone(&model.source), model.snapshot().await);
    source.settings.maxmem = maxmem.unwrap_or(source.settings.maxmem);
    let (file, rates) = source.predict(now.loaded.as_deref(), true).await?;
    request
        .changes
        .extend(now.loaded.as_ref().map(|loaded| (loaded.ready.pager_session, source.settings.terms())));

    let geometry = Geometry::of(&file);
    let read_bytes_per_token = geometry.read_per_token(&geometry.plan(rates.budget_bytes));
    let compute = match now.loaded {
        Some(_) => now.counters.token_compute_seconds,
        None => file.bytes_per_token() as f64 / rates.memory_bytes_per_second,
    };
    let disk = read_bytes_per_token as f64 / rates.disk_bytes_per_second.max(1.0);
    // Layers are read ahead of their turn, but an expert only once its router has chosen it.
    let seconds = if file.spec().experts.is_some() { compute + disk } else { compute.max(disk) };
    let fits = geometry.weight_bytes <= rates.budget_bytes;
    Ok(Prediction {
        id: source.id,
        weight_bytes: geometry.weight_bytes,
        budget_bytes: rates.budget_bytes,
        fits,
        read_bytes_per_token,
        tokens_per_second: 1.0 / seconds.max(1e-9),
        resident_tokens_per_second: 1.0 / compute.max(1e-9),
        disk_bytes_per_second: (!fits).then_some(rates.disk_bytes_per_second),
    })
}
