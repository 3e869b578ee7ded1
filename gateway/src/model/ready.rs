//! A [`ReadyModel`] is what a request needs to know of a model whose workers are running.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use jitllm_api::LoadedModel;
use jitllm_proto::pager::{self, WeightLimits};
use jitllm_proto::worker::{Counters, LayerPlacement, Ready};

use super::config::ModelConfig;
use super::info::ModelInfo;
use super::recent_by_key::RecentByKey;
use super::tokenize::too_long;
use super::worker::Worker;
use crate::error::ApiError;
use crate::observe::model_metrics::ModelMetrics;
use crate::to_api::layer_split;

#[derive(Clone)]
pub struct ReadyModel {
    pub model: Arc<ModelInfo>,
    /// That of the first worker, with the KV and the batches of all.
    pub ready: Ready,
    pub worker_pid: u32,
    /// Of all its workers.
    pub(super) pids: Vec<u32>,
    threads: usize,
    /// Each worker's at the pager, and its draft model's.
    sessions: Vec<(u64, Option<u64>)>,
    pub reuses_prefixes: bool,
    pub recent: Arc<Mutex<RecentByKey>>,
    pub metrics: Arc<ModelMetrics>,
}

impl ReadyModel {
    /// `None` without a worker. `earlier` described the same load.
    pub(super) fn of(
        config: &ModelConfig,
        model: &Arc<ModelInfo>,
        workers: &[&Worker],
        earlier: Option<&Self>,
    ) -> Option<Self> {
        let first = workers.first()?;
        let all = || workers.iter().map(|worker| &worker.ready);
        Some(Self {
            model: model.clone(),
            ready: Ready {
                // Any worker may have to take over a request.
                kv_tokens: all().map(|ready| ready.kv_tokens).min()?,
                kv_bytes: all().map(|ready| ready.kv_bytes).sum(),
                width: all().map(|ready| ready.width).sum(),
                ..first.ready.clone()
            },
            worker_pid: first.pid(),
            pids: workers.iter().map(|worker| worker.pid()).collect(),
            threads: first.threads,
            sessions: all()
                .map(|ready| (ready.pager_session, ready.draft_session))
                .collect(),
            reuses_prefixes: config.settings.worker.prefix_cache && model.spec.is_causal(),
            recent: earlier
                .map(|earlier| earlier.recent.clone())
                .unwrap_or_default(),
            metrics: config.observer.metrics.for_model(&config.id),
        })
    }

    /// What the pager must be told to put these limits in force, by session.
    pub fn limits_by_session(&self, limits: WeightLimits) -> Vec<(u64, WeightLimits)> {
        let for_draft = WeightLimits {
            maxmem_bytes: None,
            ..limits
        };
        let own = self.sessions.iter().map(|(session, _)| (*session, limits));
        let drafts = self
            .sessions
            .iter()
            .filter_map(|(_, draft)| Some(((*draft)?, for_draft)));
        own.chain(drafts).collect()
    }

    pub fn longest_sequence(&self) -> usize {
        self.model.context.min(self.ready.kv_tokens as usize)
    }

    /// Returns how many tokens may follow a prompt.
    pub fn room_after(&self, prompt_tokens: usize, field: &str) -> Result<usize, ApiError> {
        let id = &self.model.id;
        let longest = self.longest_sequence();
        // An embedding counts as one token, but takes no position.
        let spare = usize::from(self.model.embeds());
        if prompt_tokens < longest + spare {
            return Ok(longest + spare - prompt_tokens);
        }
        let limit = if prompt_tokens >= self.model.context + spare {
            self.model.context_limit()
        } else if let workers @ 2.. = self.pids.len() {
            format!(
                "{id} has {workers} workers, and the KV pool of each holds {longest} tokens, reply \
                 included; shorten it, raise -kv-mem and -host-mem, or lower -workers"
            )
        } else {
            format!(
                "the KV pool of {id} holds {longest} tokens, reply included; shorten it, or raise \
                 -kv-mem and -host-mem"
            )
        };
        let error = too_long(field, &prompt_tokens.to_string(), &limit);
        Err(error.with_overflow(prompt_tokens, longest + spare - 1))
    }

    pub fn kv_usage(&self, counters: &Counters) -> f64 {
        counters.kv_used_bytes as f64 / self.ready.kv_bytes as f64
    }

    /// Picks this model's figures out of the pager's.
    pub fn paging_stats(&self, stats: &pager::StatsReply) -> Option<pager::ModelStats> {
        let own = stats
            .models
            .iter()
            .filter(|one| one.digest == self.model.digest);
        // A file that failed and was opened again is listed twice, with the newer first.
        let mut nodes = HashSet::new();
        let copies = own.filter(|copy| nodes.insert(copy.node)).cloned();
        copies.reduce(|sum, copy| pager::ModelStats {
            resident_bytes: sum.resident_bytes + copy.resident_bytes,
            budget_bytes: sum.budget_bytes + copy.budget_bytes,
            page_ins: sum.page_ins + copy.page_ins,
            evictions: sum.evictions + copy.evictions,
            read_bytes: sum.read_bytes + copy.read_bytes,
            read_requests: sum.read_requests + copy.read_requests,
            ..sum
        })
    }

    pub fn summary(&self, config: &ModelConfig, placement: &LayerPlacement) -> LoadedModel {
        let model = &self.model;
        let settings = &config.settings;
        LoadedModel {
            id: model.id.clone(),
            file: config.path.display().to_string(),
            architecture: model.spec.architecture.clone(),
            context: self.longest_sequence(),
            chat: model.template(false).is_ok(),
            layers: layer_split(placement),
            cpu_tier: self.ready.cpu_tier.clone(),
            threads: self.threads as u32,
            pinned: settings.pin,
            revision: model.revision.clone(),
            template_hash: model.template_hash.clone(),
            weight_bytes: model.weight_bytes,
            kv_budget_bytes: self.ready.kv_bytes,
            problem: None,
        }
    }
}
