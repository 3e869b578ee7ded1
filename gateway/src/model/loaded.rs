//! A model whose worker is ready.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jitllm_proto::worker::{LayerPlacement, Ready};

use super::description::too_long;
use super::{Description, Recent, Source};
use crate::ApiError;
use crate::api::LoadedModel;
use crate::observe::ModelMeters;

#[derive(Clone)]
pub struct Loaded {
    pub model: Arc<Description>,
    pub ready: Ready,
    pub worker_pid: u32,
    pub reuses_prefixes: bool,
    /// By owner, or a reply would tell of other keys' prompts.
    pub recent: Arc<Mutex<HashMap<u64, Recent>>>,
    pub meters: Arc<ModelMeters>,
}

impl Loaded {
    pub fn longest_sequence(&self) -> usize {
        self.model.context.min(self.ready.kv_tokens as usize)
    }

    /// How many tokens may follow a prompt.
    pub fn room_after(&self, prompt_tokens: usize, field: &str) -> Result<usize, ApiError> {
        let id = &self.model.id;
        let most = self.longest_sequence();
        // An embedding counts as one token, but takes no position.
        let spare = usize::from(self.model.embeds());
        let limit = if prompt_tokens < most + spare {
            return Ok(most + spare - prompt_tokens);
        } else if prompt_tokens >= self.model.context + spare {
            self.model.context_limit()
        } else {
            format!(
                "the KV pool of {id} holds {most} tokens, reply included; shorten it, or raise -kv-mem and -host-mem"
            )
        };
        Err(too_long(field, &prompt_tokens.to_string(), &limit))
    }

    pub fn summary(
        &self,
        Source { path, settings, .. }: &Source,
        blocks: &LayerPlacement,
    ) -> LoadedModel {
        let Self { model, ready, .. } = self;
        LoadedModel {
            id: model.id.clone(),
            file: path.display().to_string(),
            architecture: model.spec.architecture.clone(),
            context: self.longest_sequence(),
            chat: model.template(false).is_ok(),
            blocks: blocks.into(),
            cpu_tier: ready.cpu_tier.clone(),
            threads: settings.worker.threads,
            pinned: settings.pin,
            revision: model.revision.clone(),
            template_hash: model.template_hash.clone(),
            weight_bytes: model.weight_bytes,
            kv_budget_bytes: ready.kv_bytes,
            problem: None,
        }
    }
}
