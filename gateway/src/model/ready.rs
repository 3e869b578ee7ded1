//! A [`ReadyModel`] is what a request needs to know of a model whose worker is running.

use std::sync::{Arc, Mutex};

use jitllm_api::LoadedModel;
use jitllm_proto::pager;
use jitllm_proto::worker::{Counters, LayerPlacement, Ready};

use super::config::ModelConfig;
use super::info::ModelInfo;
use super::recent_by_key::RecentByKey;
use super::tokenize::too_long;
use crate::error::ApiError;
use crate::observe::model_metrics::ModelMetrics;
use crate::to_api::layer_split;

#[derive(Clone)]
pub struct ReadyModel {
    pub model: Arc<ModelInfo>,
    pub ready: Ready,
    pub worker_pid: u32,
    pub reuses_prefixes: bool,
    pub recent: Arc<Mutex<RecentByKey>>,
    pub metrics: Arc<ModelMetrics>,
}

impl ReadyModel {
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
        let mut models = stats.models.iter();
        models.find(|one| one.digest == self.model.digest).cloned()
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
            threads: settings.worker.threads,
            pinned: settings.pin,
            revision: model.revision.clone(),
            template_hash: model.template_hash.clone(),
            weight_bytes: model.weight_bytes,
            kv_budget_bytes: self.ready.kv_bytes,
            problem: None,
        }
    }
}
