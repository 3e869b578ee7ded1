//! `jitllm-cli chat` holds a conversation with a model of a running server.

use anyhow::{anyhow, bail};
use clap::Args;
use jitllm_api::Timings;
use jitllm_journal::code::CONTEXT_LENGTH_EXCEEDED;
use jitllm_text::Fragment;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connection::{Connection, read_error};
use super::events::{self, EventReader};
use crate::args::{UsageError, between};
use crate::conversation::{self, Printer, TooLong};
use crate::models_folder::names;

#[derive(Args)]
#[command(mut_arg("json", |flag| flag.hide(true)))]
pub struct Chat {
    /// A model of the server [default: its only model, or the only one that is loaded]
    model: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens in a reply [default: until it ends]
    #[arg(long, value_parser = between::<u32>(1, u32::MAX.into()))]
    n: Option<u32>,
    /// The temperature; 0 is greedy [default: the server's]
    #[arg(long, value_parser = conversation::temperature)]
    temp: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
struct ModelList {
    data: Vec<ListedModel>,
}

#[derive(Deserialize)]
struct ListedModel {
    id: String,
    #[serde(default)]
    loaded: bool,
    /// The model of an alias.
    root: Option<String>,
}

impl Chat {
    pub async fn run(self) -> anyhow::Result<()> {
        if self.connection.json {
            return Err(UsageError("chat prints no report; leave out -json".into()).into());
        }
        let model = self.choose_model().await?;
        let reply =
            async |messages, printer: &mut Printer| self.reply(&model, messages, printer).await;
        conversation::converse(&model, self.system.as_deref(), reply).await
    }

    async fn choose_model(&self) -> anyhow::Result<String> {
        let listed: ModelList = self.connection.call(Method::GET, "v1/models", None).await?;
        let ids = listed.data.iter().map(|model| &model.id);
        let known = names::list(ids.clone());
        let Some(typed) = &self.model else {
            let models = (listed.data.iter())
                .filter(|model| model.root.as_ref().is_none_or(|root| *root == model.id));
            let loaded = models.clone().filter(|model| model.loaded);
            return match names::only(models).or_else(|| names::only(loaded)) {
                Some(model) => Ok(model.id.clone()),
                None if listed.data.is_empty() => {
                    bail!("the server has no model; get one with `jitllm pull OWNER/REPO`")
                }
                None => bail!("the server has {known}; name one, as in `jitllm-cli chat MODEL`"),
            };
        };
        let pulled_as = jitllm_convert::repository_name(typed);
        let chosen = names::choose(typed, ids.clone()).or_else(|| names::choose(&pulled_as?, ids));
        chosen.cloned().ok_or_else(|| {
            anyhow!("there is no model `{typed}` on the server, which has {known}; check the name")
        })
    }

    async fn reply(
        &self,
        model: &str,
        messages: Vec<Value>,
        printer: &mut Printer,
    ) -> anyhow::Result<()> {
        let connection = &self.connection;
        let body = json!({
            "model": model,
            "messages": messages,
            "max_tokens": self.n,
            "temperature": self.temp,
            "seed": self.seed,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let request =
            connection.request(&connection.client()?, Method::POST, "v1/chat/completions")?;
        let broken = |error| connection.unreachable(&error);
        let mut response = request.json(&body).send().await.map_err(broken)?;
        if !response.status().is_success() {
            let (message, code) = read_error(response).await;
            return Err(failure(message, &code));
        }
        let mut reader = EventReader::default();
        let mut finished = false;
        let mut tokens = None;
        let mut timings = None;
        while let Some(bytes) = response.chunk().await.map_err(broken)? {
            for event in reader.push(&bytes) {
                if let Some(message) = events::error_in(&event) {
                    return Err(failure(message, &event["error"]["code"]));
                }
                let choice = &event["choices"][0];
                fragments(&choice["delta"]).for_each(|fragment| printer.take(fragment));
                finished |= choice["finish_reason"].is_string();
                tokens = event["usage"]["completion_tokens"].as_u64().or(tokens);
                timings = Timings::deserialize(&event["jitllm"]).ok().or(timings);
            }
        }
        if !finished {
            bail!(events::UNFINISHED);
        }
        printer.end_line();
        if let Some((tokens, timings)) = tokens.zip(timings) {
            conversation::sum_up(tokens as usize, &timings);
        }
        Ok(())
    }
}

fn fragments(delta: &Value) -> impl Iterator<Item = Fragment> {
    let text = |field: &str| {
        Some(
            delta[field]
                .as_str()
                .filter(|text| !text.is_empty())?
                .to_owned(),
        )
    };
    let reasoning = text("reasoning_content").map(Fragment::Reasoning);
    reasoning
        .into_iter()
        .chain(text("content").map(Fragment::Content))
}

fn failure(message: String, code: &Value) -> anyhow::Error {
    match code == CONTEXT_LENGTH_EXCEEDED {
        true => TooLong(message).into(),
        false => anyhow!(message),
    }
}
