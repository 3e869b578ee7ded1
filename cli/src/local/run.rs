//! The `run` verb, which generates from a prompt without a server.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use jitllm_gateway::{
    Arrival, Conversation, Finish, Generation, ModelEntry, ModelSettings, Prompt, Registry,
    Request, SamplingOptions, ServerConfig, TextSettings, WorkerSettings,
};
use serde_json::{Value, json};

use super::Resources;
use crate::args::{UsageError, between};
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
    /// Use the model's chat template. On a terminal and without a prompt, it starts a conversation
    #[arg(long)]
    chat: bool,
    /// The system message of a chat
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    #[command(flatten)]
    resources: Resources,
    /// Print the text, the tokens and the timings as JSON
    #[arg(long)]
    json: bool,
}

impl Run {
    pub fn run(mut self) -> anyhow::Result<()> {
        if !(0.0..=100.0).contains(&self.temp) {
            return Err(UsageError(format!(
                "-temp is {}; use a number from 0 to 100",
                self.temp
            ))
            .into());
        }
        let devices = self.resources.devices.settings().map_err(UsageError)?;
        let file = jitllm_container::ModelFile::open(&self.model)?;
        if self.chat && file.read_text()?.chat_template.is_none() {
            anyhow::bail!(
                "{} has no chat template, so it is probably a base model; leave out -chat",
                self.model.display()
            );
        }
        let converses =
            self.chat && self.prompt.is_none() && !self.json && std::io::stdin().is_terminal();
        let text = (!converses)
            .then(|| super::text_or_stdin(self.prompt.take()))
            .transpose()?;
        let worker = WorkerSettings {
            threads: self.resources.threads() as u32,
            max_seq: None,
            kv_bytes: None,
            max_batch: 1,
            max_batch_tokens: None,
            itl_target: None,
            prefix_cache: converses,
            disk_cache: None,
            stall_timeout: Duration::from_secs(600),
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
        let id = self
            .model
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let models = [(
            id.clone(),
            ModelEntry {
                path: self.model.clone(),
                settings: settings.clone(),
            },
        )]
        .into();
        let setup = ServerConfig {
            folder: None,
            defaults: settings,
            models,
            aliases: Default::default(),
            access: Default::default(),
        };
        crate::runtime()?.block_on(async {
            let registry = Registry::new(
                setup,
                self.resources.start_pager().await?,
                jitllm_gateway::Observer::new(None, None),
            );
            let result = match (registry.load(&id).await, text) {
                (Err(error), _) => Err(error.into()),
                (_, Some(text)) => self.generate(&registry, &id, text).await,
                (_, None) => {
                    super::chat::converse(&registry, self.opening(), |prompt| {
                        self.request(&id, prompt)
                    })
                    .await
                }
            };
            registry.stop().await;
            result
        })
    }

    fn opening(&self) -> Vec<Value> {
        self.system
            .iter()
            .map(|text| json!({"role": "system", "content": text}))
            .collect()
    }

    fn request(&self, model: &str, prompt: Prompt) -> Request {
        Request {
            sampling: SamplingOptions {
                temperature: Some(self.temp),
                seed: self.seed,
                ..SamplingOptions::default()
            },
            max_tokens: self.n.or((!self.chat).then_some(16)),
            ..Request::new(model.into(), vec![prompt])
        }
    }

    async fn generate(&self, registry: &Registry, model: &str, text: String) -> anyhow::Result<()> {
        let prompt = match self.chat {
            true => Prompt::Chat(Conversation::of(
                [
                    self.opening(),
                    vec![json!({"role": "user", "content": text})],
                ]
                .concat(),
            )),
            false => Prompt::Text(text),
        };
        let mut generation =
            Generation::start(registry, Arrival::now(None), self.request(model, prompt)).await?;
        let mut printer = super::chat::Printer::new(!self.json);
        let mut tokens = Vec::new();
        let mut finish = None;
        while let Some(delta) = generation.next().await? {
            delta
                .fragments
                .into_iter()
                .for_each(|fragment| printer.take(fragment));
            tokens.push(delta.token.id);
            finish = delta.finish.as_ref().map(Finish::name);
        }
        let timings = generation.timings();
        let reply = json!({
            "text": printer.content, "reasoning": printer.reasoning, "tokens": tokens, "finish_reason": finish, "jitllm": timings,
        });
        output::report(self.json, &reply, |_| {
            super::chat::sum_up(tokens.len(), &timings)
        })
    }
}
