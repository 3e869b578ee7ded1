//! Reports each loaded model's counters, and each device's memory.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jitllm_api::{Devices, GatewayStats, ModelStats, Stats};
use jitllm_proto::pager::StatsReply;

use crate::http::state::{AppState, JsonResult};
use crate::model::planning::survey_devices;
use crate::model::snapshot::Snapshot;
use crate::to_api::{device_list, layer_split, pager_stats};

/// Returns `None` for a model that is not loaded.
fn model_stats(snapshot: Snapshot, pager: &StatsReply) -> Option<ModelStats> {
    let loaded = snapshot.loaded?;
    let counters = snapshot.counters;
    let outcomes = snapshot.outcomes;
    let paging = loaded.paging_stats(pager).unwrap_or_default();
    let model = &loaded.model;
    let draft = model.draft.as_ref();
    let draft = draft.and_then(|draft| pager.models.iter().find(|one| one.digest == draft.digest));
    Some(ModelStats {
        id: model.id.clone(),
        worker_pid: loaded.worker_pid,
        workers: snapshot.workers,
        sessions: counters.live,
        tokens_generated: counters.tokens_generated,
        tokens_prefilled: counters.tokens_prefilled,
        tokens_restored: counters.tokens_restored,
        drafted_tokens: counters.tokens_drafted,
        accepted_tokens: counters.tokens_accepted,
        draft_resident_bytes: draft.map(|draft| draft.resident_bytes),
        weight_bytes: model.weight_bytes,
        resident_bytes: paging.resident_bytes,
        budget_bytes: paging.budget_bytes,
        fits: paging.host_bytes <= paging.budget_bytes,
        read_bytes_per_token: paging.read_bytes_per_token,
        paging_ms: counters.paging_seconds * 1e3,
        layer_count: model.spec.layers.len(),
        resident_layers: paging.resident_layers,
        frames: paging.frames,
        page_ins: paging.page_ins,
        evictions: paging.evictions,
        read_bytes: paging.read_bytes,
        read_requests: paging.read_requests,
        live: counters.live,
        waiting: counters.waiting,
        max_batch: loaded.ready.width,
        steps: counters.steps,
        joint_steps: counters.joint_steps,
        preemptions: counters.preemptions,
        kv_bytes: counters.kv_used_bytes,
        kv_used_bytes: counters.kv_used_bytes,
        kv_cached_bytes: counters.kv_cached_bytes,
        kv_budget_bytes: loaded.ready.kv_bytes,
        layers: layer_split(&snapshot.placement),
        device_submissions: counters.device_submissions,
        device_read_backs: counters.device_read_backs,
        device_allocations: counters.device_allocations,
        device_fallbacks: counters.device_fallbacks,
        requests_in_flight: snapshot.requests.len(),
        requests_completed: outcomes.completed,
        requests_cancelled: outcomes.cancelled,
        requests_refused: outcomes.refused,
        requests_failed: outcomes.failed,
    })
}

#[utoipa::path(get, path = "/jitllm/v1/stats", summary = "What `jitllm-cli stats -json` prints",
    responses((status = 200, body = Stats)),
)]
pub async fn stats(State(app): State<Arc<AppState>>) -> JsonResult<Stats> {
    let snapshots = app.registry.snapshots().await;
    let pager = app.registry.pager.stats().await?;
    let mut models: Vec<_> = snapshots
        .into_iter()
        .filter_map(|(_, snapshot)| model_stats(snapshot, &pager))
        .collect();
    for model in &mut models {
        let incident = &app.registry.observer.incident;
        incident.judge_workers(&model.id, &mut model.workers);
    }
    let memory = app.memory.usage();
    Ok(Json(Stats {
        gateway: GatewayStats {
            memory_bytes: memory.used_bytes as u64,
            memory_limit_bytes: memory.limit_bytes as u64,
        },
        pager: pager_stats(&pager),
        models,
    }))
}

#[utoipa::path(get, path = "/jitllm/v1/devices", summary = "What `jitllm-cli devices -json` prints",
    responses((status = 200, body = Devices)),
)]
pub async fn devices(State(app): State<Arc<AppState>>) -> JsonResult<Devices> {
    let survey = survey_devices(false).await?;
    let pager = app.registry.pager.stats().await?;
    let devices = device_list(pager.spendable_bytes, survey, &pager.devices);
    Ok(Json(devices))
}
