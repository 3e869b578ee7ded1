//! The server that `run` and `bench` start for themselves: one model, and no HTTP.

use std::path::Path;
use std::time::Duration;

use jitllm_gateway::{
    ModelEntry, ModelSettings, Observer, Registry, ServerConfig, Speculation, TextSettings,
    WorkerSettings,
};

use super::Resources;
use crate::args::UsageError;

pub struct PrivateServer<'a> {
    pub model: &'a Path,
    pub resources: &'a Resources,
    pub speculation: Speculation,
    pub streams: usize,
    pub prefix_cache: bool,
}

impl PrivateServer<'_> {
    /// Gives `work` the registry, and the id of the model, which is loaded.
    pub fn serve<T>(
        self,
        work: impl AsyncFnOnce(&Registry, &str) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let worker = WorkerSettings {
            threads: self.resources.threads() as u32,
            has_stated_threads: true,
            max_seq: None,
            kv_bytes: None,
            kv_type: self.resources.kv.kv_type,
            max_batch: self.streams as u32,
            max_batch_tokens: None,
            itl_target: None,
            prefix_cache: self.prefix_cache,
            disk_cache: None,
            stall_timeout: Duration::from_secs(600),
            speculation: self.speculation,
        };
        let settings = ModelSettings {
            worker,
            devices: self.resources.devices.settings().map_err(UsageError)?,
            workers: Default::default(),
            text: TextSettings::default(),
            maxmem: self.resources.maxmem.0,
            pin: false,
            idle_unload: None,
            max_queue: 1,
            queue_timeout: Duration::MAX,
        };
        let id = self.model.file_stem().unwrap_or_default().to_string_lossy();
        let entry = ModelEntry {
            path: self.model.to_owned(),
            settings: settings.clone(),
        };
        let setup = ServerConfig {
            folder: None,
            defaults: settings,
            models: [(id.to_string(), entry)].into(),
            aliases: Default::default(),
            access: Default::default(),
        };
        crate::runtime()?.block_on(async {
            let pager = self.resources.start_pager().await?;
            let registry = Registry::new(setup, pager, Observer::new(None, None));
            let result = match registry.load(&id).await {
                Ok(_) => work(&registry, &id).await,
                Err(error) => Err(error.into()),
            };
            registry.stop().await;
            result
        })
    }
}
