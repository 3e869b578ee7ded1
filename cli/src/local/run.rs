//! The `run` verb, which generates from a prompt without a server.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::Args;
use jitllm_api::Timings;
use jitllm_gateway::{
    ApiError, Arrival, Conversation, Finish, Generation, Prompt, Registry, Request, SamplingOptions,
};
use serde_json::json;

use super::Resources;
use super::private_server::PrivateServer;
use crate::args::{UsageError, between};
use crate::conversation::{self, Printer, TooLong, message};
use crate::models_folder::ModelsFlag;
use crate::output;
use crate::speculation_flags::{Mode, SpeculationFlags};

#[derive(Args)]
pub struct Run {
    /// A name or a .jlm file. On a terminal, a name without a prompt starts a conversation
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The text to continue, or with -chat the user's message [default: standard input]
    #[arg(allow_negative_numbers = true)]
    prompt: Option<String>,
    /// The most tokens to generate [default: 16, or with -chat until the reply ends]
    #[arg(long, value_parser = between::<u32>(1, u32::MAX.into()))]
    n: Option<u32>,
    /// The temperature; 0 is greedy
    #[arg(long, default_value_t = 0.0, value_parser = conversation::temperature)]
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
    models: ModelsFlag,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    speculation: SpeculationFlags,
    /// Print the text, the tokens and the timings as JSON
    #[arg(long)]
    json: bool,
}

struct Reply {
    tokens: Vec<u32>,
    finish: Option<&'static str>,
    timings: Timings,
}

impl Run {
    pub fn run(mut self) -> anyhow::Result<()> {
        self.resources.devices.settings().map_err(UsageError)?;
        let speculation = self
            .speculation
            .settings(Mode::Auto, &self.models.folder())
            .map_err(UsageError)?;
        let path = self.models.find(&self.model)?;
        let file = jitllm_container::ModelFile::open(&path)?;
        let can_chat = || file.read_text().map(|text| text.chat_template.is_some());
        if self.chat && !can_chat()? {
            anyhow::bail!(
                "{} has no chat template, so it is probably a base model; leave out -chat",
                self.model.display()
            );
        }
        let is_waiting = self.prompt.is_none() && !self.json && std::io::stdin().is_terminal();
        // `run NAME` does what `ollama run NAME` does.
        self.chat |= is_waiting && path != self.model && can_chat()?;
        let converses = self.chat && is_waiting;
        let text = (!converses)
            .then(|| super::text_or_stdin(self.prompt.take()))
            .transpose()?;
        let server = PrivateServer {
            model: &path,
            resources: &self.resources,
            speculation,
            streams: 1,
            prefix_cache: converses,
        };
        server.serve(async |registry, id| match text {
            Some(text) => self.answer_once(registry, id, text).await,
            None => self.converse(registry, id).await,
        })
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

    async fn converse(&self, registry: &Registry, model: &str) -> anyhow::Result<()> {
        let reply = async |messages, printer: &mut Printer| {
            let prompt = Prompt::Chat(Conversation::of(messages).into());
            match self.generate(registry, model, prompt, printer).await {
                Ok(reply) => conversation::sum_up(reply.tokens.len(), &reply.timings),
                Err(error) if error.is_too_long() => return Err(TooLong(error.to_string()).into()),
                Err(error) => return Err(error.into()),
            }
            Ok(())
        };
        conversation::converse(model, self.system.as_deref(), reply).await
    }

    async fn answer_once(
        &self,
        registry: &Registry,
        model: &str,
        text: String,
    ) -> anyhow::Result<()> {
        let prompt = match self.chat {
            true => {
                let system = self.system.iter().map(|text| message("system", text));
                Prompt::Chat(
                    Conversation::of(system.chain([message("user", &text)]).collect()).into(),
                )
            }
            false => Prompt::Text(text),
        };
        let mut printer = Printer::new(!self.json);
        let reply = self.generate(registry, model, prompt, &mut printer).await?;
        let summary = json!({
            "text": printer.content,
            "reasoning": printer.reasoning,
            "tokens": reply.tokens,
            "finish_reason": reply.finish,
            "jitllm": reply.timings,
        });
        output::report(self.json, &summary, |_| {
            conversation::sum_up(reply.tokens.len(), &reply.timings)
        })
    }

    async fn generate(
        &self,
        registry: &Registry,
        model: &str,
        prompt: Prompt,
        printer: &mut Printer,
    ) -> Result<Reply, ApiError> {
        let mut generation =
            Generation::start(registry, Arrival::now(None), self.request(model, prompt)).await?;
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
        printer.end_line();
        Ok(Reply {
            tokens,
            finish,
            timings: generation.timings(),
        })
    }
}
