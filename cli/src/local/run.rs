use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use jitllm_gateway::{
    Arrival, Entry, Generation, ModelSettings, Prompt, Registry, Request, SamplingOptions, Setup,
    TextSettings, WorkerSettings,
};
use serde_json::json;

use super::Resources;
use crate::args::{Usage, between};
use crate::output;

#[derive(Args)]
pub struct Run {
    #[arg(value_name = "MODEL.jlm")]
    model: PathBuf,
    /// The text to continue, or with -chat the user's message [default: standard input]
    #[arg(allow_negative_numbers = true)]
    prompt: Option<String>,
    /// The most tokens to generate [default: 16, or with -chat until the reply ends]
    #[arg(long, value_parser = between::<u32>(1, u32::MAX.into()))]
    n: Option<u32>,
    /// The temperature; 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temp: f32,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Use the model's chat template
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    resources: Resources,
    /// Print the text, the tokens and the timings as JSON
    #[arg(long)]
    json: bool,
}

impl Run {
    pub fn run(mut self) -> anyhow::Result<()> {
        if !(0.0..=100.0).contains(&self.temp) {
            return Err(Usage(format!("-temp is {}; use a number from 0 to 100", self.temp)).into());
        }
        let devices = self.resources.devices.settings().map_err(Usage)?;
        let file = jitllm_container::ModelFile::open(&self.model)?;
        if self.chat && file.read_text()?.chat_template.is_none() {
            anyhow::bail!(
                "{} has no chat template, so it is probably a base model; leave out -chat",
                self.model.display()
            );
        }
        let text = super::text_or_stdin(self.prompt.take())?;
        let worker = WorkerSettings {
            threads: self.resources.threads() as u32,
            max_seq: None,
            kv_bytes: None,
            max_batch: 1,
            max_batch_tokens: None,
            itl_target: None,
            prefix_cache: false,
            disk_cache: None,
        };
        let settings = ModelSettings {
            worker,
            devices,
            text: TextSettings::default(),
            maxmem: self.resources.maxmem.0,
            pin: false,
            idle_unload: None,
            max_queue: 1,
            queue_timeout: Duration::MAX,
        };
        let id = self.model.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let models = [(id.clone(), Entry { path: self.model.clone(), settings: settings.clone() })].into();
        let setup = Setup { folder: None, defaults: settings, models, aliases: Default::default() };
        crate::runtime()?.block_on(async {
            let registry = Registry::new(setup, self.resources.start_pager().await?);
            let result = self.generate(&registry, id, text).await;
            registry.stop().await;
            result
        })
    }

    async fn generate(&self, registry: &Registry, model: String, text: String) -> anyhow::Result<()> {
        registry.load(&model).await?;
        let prompt = if self.chat {
            let messages = vec![json!({"role": "user", "content": text})];
            Prompt::Chat { messages, variables: Default::default(), add_generation_prompt: true }
        } else {
            Prompt::Text(text)
        };
        let request = Request {
            model,
            prompt,
            sampling: SamplingOptions {
                temperature: Some(self.temp),
                seed: self.seed,
                ..SamplingOptions::default()
            },
            max_tokens: self.n.or((!self.chat).then_some(16)),
            choices: 1,
            stop: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            priority: 0,
        };
        let mut generation = Generation::start(registry, Arrival::now(None), request).await?;
        let (mut text, mut tokens, mut finish) = (String::new(), Vec::new(), None);
        while let Some(delta) = generation.next().await? {
            if !self.json {
                output::write(&delta.text);
            }
            text += &delta.text;
            tokens.push(delta.token.id);
            finish = delta.finish;
        }
        let timings = generation.timings();
        output::report(
            self.json,
            &json!({"text": text, "tokens": tokens, "finish_reason": finish, "jitllm": timings}),
            |_| {
                output::line("");
                let (count, first, rate) = (tokens.len(), timings.ttft_ms, timings.decode_tokens_per_second);
                output::note(format_args!(
                    "{count} tokens: the first after {first:.1} ms, then {rate:.1} a second"
                ));
            },
        )
    }
}
