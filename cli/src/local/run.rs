//! The `run` verb, which generates from a prompt without a server.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::Args;
use jitllm_gateway::{
    Arrival, Conversation, Finish, Generation, Prompt, Registry, Request, SamplingOptions,
};
use serde_json::{Value, json};

use super::Resources;
use super::private_server::PrivateServer;
use crate::args::{UsageError, between};
use crate::daemon::model_files::default_models_folder;
use crate::output;
use crate::speculation_flags::{Mode, SpeculationFlags};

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
    #[command(flatten)]
    speculation: SpeculationFlags,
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
        self.resources.devices.settings().map_err(UsageError)?;
        let speculation = self
            .speculation
            .settings(Mode::Auto, &default_models_folder())
            .map_err(UsageError)?;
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
        let server = PrivateServer {
            model: &self.model,
            resources: &self.resources,
            speculation,
            streams: 1,
            prefix_cache: converses,
        };
        server.serve(async |registry, id| match text {
            Some(text) => self.generate(registry, id, text).await,
            None => {
                super::chat::converse(registry, self.opening(), |prompt| self.request(id, prompt))
                    .await
            }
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
