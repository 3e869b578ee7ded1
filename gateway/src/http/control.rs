//! The control API behind `jitllm-cli`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use jitllm_proto::pager;

use super::fields::Parameters;
use crate::api::{Devices, ModelStats, Requests, Stats};
use crate::error::excerpt;
use crate::model::{Loaded, Snapshot, survey};
use crate::{ApiError, Server};

pub type Reply<T> = Result<Json<T>, ApiError>;

pub fn frames_of(pager: &pager::StatsReply, loaded: &Loaded) -> pager::ModelStats {
    pager
        .models
        .iter()
        .find(|frames| frames.digest == loaded.model.digest)
        .cloned()
        .unwrap_or_default()
}

pub async fn stats(State(server): State<Arc<Server>>) -> Reply<Stats> {
    let snapshots = server.registry.snapshots().await;
    let pager = server.registry.pager.stats().await?;
    let describe = |(
        _,
        Snapshot {
            loaded,
            counters,
            blocks,
            outcomes,
            requests,
            ..
        },
    )| {
        let loaded = loaded?;
        let frames = frames_of(&pager, &loaded);
        let model = &loaded.model;
        Some(ModelStats {
            id: model.id.clone(),
            worker_pid: loaded.worker_pid,
            sessions: counters.live,
            tokens_generated: counters.tokens_generated,
            tokens_prefilled: counters.tokens_prefilled,
            tokens_restored: counters.tokens_restored,
            weight_bytes: model.weight_bytes,
            resident_bytes: frames.resident_bytes,
            budget_bytes: frames.budget_bytes,
            fits: frames.host_bytes <= frames.budget_bytes,
            read_bytes_per_token: frames.read_bytes_per_token,
            paging_ms: counters.paging_seconds * 1e3,
            blocks: model.spec.layers,
            resident_blocks: frames.resident_layers,
            frames: frames.frames,
            page_ins: frames.page_ins,
            evictions: frames.evictions,
            read_bytes: frames.read_bytes,
            read_requests: frames.read_requests,
            live: counters.live,
            waiting: counters.waiting,
            width: loaded.ready.width,
            steps: counters.steps,
            joint_steps: counters.joint_steps,
            preemptions: counters.preemptions,
            kv_used_bytes: counters.kv_used_bytes,
            kv_cached_bytes: counters.kv_cached_bytes,
            kv_budget_bytes: loaded.ready.kv_bytes,
            whereabouts: (&blocks).into(),
            device_submissions: counters.device_submissions,
            device_read_backs: counters.device_read_backs,
            device_allocations: counters.device_allocations,
            device_fallbacks: counters.device_fallbacks,
            requests_held: requests.len(),
            requests_completed: outcomes.completed,
            requests_cancelled: outcomes.cancelled,
            requests_refused: outcomes.refused,
            requests_failed: outcomes.failed,
        })
    };
    let models = snapshots.into_iter().filter_map(describe).collect();
    Ok(Json(Stats {
        pager: (&pager).into(),
        models,
    }))
}

pub async fn devices(State(server): State<Arc<Server>>) -> Reply<Devices> {
    let survey = survey(false).await?;
    let pager = server.registry.pager.stats().await?;
    Ok(Json(Devices::new(
        pager.spendable_bytes,
        survey,
        &pager.devices,
    )))
}

pub async fn requests(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Reply<Requests> {
    let held = server
        .registry
        .snapshots()
        .await
        .into_iter()
        .flat_map(|(_, now)| now.requests);
    match query.get("id") {
        None => Ok(Json(Requests {
            requests: held.collect(),
            ended: Vec::new(),
        })),
        Some(id) => {
            let requests = held.filter(|request| request.id == *id).collect();
            found(
                id,
                Requests {
                    requests,
                    ended: super::observation::ended(&server, id).await?,
                },
                "held or in the log",
            )
        }
    }
}

pub async fn cancel(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Reply<Requests> {
    let id = query
        .get("id")
        .ok_or_else(|| ApiError::invalid("id", "is missing; name the request to cancel"))?;
    let mut requests = Vec::new();
    for model in server.registry.known() {
        requests.extend(model.cancel(id).await);
    }
    found(
        id,
        Requests {
            requests,
            ended: Vec::new(),
        },
        "held, so it may have ended",
    )
}

fn found(id: &str, requests: Requests, state: &str) -> Reply<Requests> {
    if requests.requests.is_empty() && requests.ended.is_empty() {
        let id = excerpt(id);
        let message = format!(
            "no request `{id}` is {state}; `jitllm-cli requests` lists those that are held"
        );
        return Err(ApiError::new(StatusCode::NOT_FOUND, "request_not_found", message).about("id"));
    }
    Ok(Json(requests))
}
