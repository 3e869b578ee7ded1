//! Lists the settings of a model whose changes go to the change log.

use jitllm_api::LayerSplit;
use jitllm_sys::units::size;

use super::config::ModelConfig;
use super::info::ModelInfo;

impl ModelConfig {
    pub fn record_settings(&self, model: &ModelInfo) {
        let settings = &self.settings;
        let or_default = |value: Option<String>| value.unwrap_or("default".into());
        let worker = &settings.worker;
        let speculation = &worker.speculation;
        let time = |time: std::time::Duration| format!("{time:?}");
        let flags = [
            ("-threads", worker.threads.to_string()),
            (
                "-max-seq",
                or_default(worker.max_seq.map(|limit| limit.to_string())),
            ),
            ("-max-batch", worker.max_batch.to_string()),
            (
                "-max-batch-tokens",
                or_default(worker.max_batch_tokens.map(|limit| limit.to_string())),
            ),
            ("-itl-target", or_default(worker.itl_target.map(time))),
            ("-kv-type", worker.kv_type.to_string()),
            ("-no-prefix-cache", (!worker.prefix_cache).to_string()),
            (
                "-kv-cache",
                or_default(
                    worker
                        .disk_cache
                        .as_ref()
                        .map(|cache| cache.folder.display().to_string()),
                ),
            ),
            ("-speculate", speculation.mode_name()),
            (
                "-draft",
                or_default(
                    speculation
                        .draft
                        .as_ref()
                        .map(|path| path.display().to_string()),
                ),
            ),
            (
                "-draft-tokens",
                or_default(speculation.draft_tokens.map(|most| most.to_string())),
            ),
            ("-max-queue", settings.max_queue.to_string()),
            ("-queue-timeout", time(settings.queue_timeout)),
            ("-idle-unload", or_default(settings.idle_unload.map(time))),
            ("-revision", or_default(model.revision.clone())),
            ("-workers", settings.workers.to_string()),
            ("-devices", settings.devices.devices.to_string()),
            (
                "-gpu-layers",
                or_default(settings.devices.gpu_layers.map(|limit| limit.to_string())),
            ),
            ("-cpu-experts", settings.devices.cpu_experts.to_string()),
        ];
        let others = [
            (
                jitllm_journal::code::TEMPLATE_CHANGE,
                "chat template",
                model.template_hash.clone().unwrap_or("none".into()),
            ),
            ("model_file", "model file", model.digest.clone()),
            ("budget", "-maxmem", or_default(settings.maxmem.map(size))),
            ("budget", "-kv-mem", or_default(worker.kv_bytes.map(size))),
            ("budget", "-pin", settings.pin.to_string()),
        ];
        let flags = flags.map(|(name, value)| ("flags", name, value));
        self.observer
            .settings(&self.id, others.into_iter().chain(flags));
    }

    pub fn record_placement(&self, layers: &LayerSplit) {
        let setting = ("placement", "placement", layers.list("cpu"));
        self.observer.settings(&self.id, [setting]);
    }
}
