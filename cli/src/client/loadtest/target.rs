//! A server under test, and one run against it.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};

use super::exchange::{Exchange, Failure};
use super::prompts::{PromptFormat, Prompts};
use super::summary::Summary;
use crate::client::connection::Connection;
use crate::output;

/// Each request has its time, its prompt and its reply's length. They are made one by one, since a
/// long run's prompts would not fit in memory.
pub type Plan = Box<dyn ExactSizeIterator<Item = (Duration, Value, usize)>>;

pub struct Target {
    pub connection: Connection,
    client: reqwest::Client,
    pub model: String,
    pub format: PromptFormat,
    chat: bool,
    timeout: Duration,
}

/// `likely` comes first, if the server has it.
async fn choose_model(connection: &Connection, likely: Option<&str>) -> anyhow::Result<String> {
    let models: Value = connection.call(Method::GET, "v1/models", None).await?;
    let mut all = models["data"].as_array().into_iter().flatten();
    let listed = all.find(|model| model["id"].as_str() == likely);
    listed.unwrap_or(&models["data"][0])["id"]
        .as_str()
        .map(str::to_owned)
        .ok_or_else(|| anyhow!("the server lists no model; name one with -model"))
}

impl Target {
    pub async fn open(
        connection: Connection,
        model: Option<String>,
        likely_model: Option<&str>,
        chat: bool,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let mut target = Self {
            model: match model {
                Some(model) => model,
                None => choose_model(&connection, likely_model).await?,
            },
            client: connection.client()?,
            connection,
            format: PromptFormat::Ids,
            chat,
            timeout,
        };
        target.format = target.find_prompt_format().await?;
        Ok(target)
    }

    /// Without `in_flight`, each request is sent at its time, however many are waiting.
    pub async fn run(&self, plan: Plan, in_flight: Option<usize>, title: &str) -> Summary {
        let count = plan.len();
        let bar = output::bar(title, count as u64, "{pos}/{len}");
        let began = Instant::now();
        let arrivals = stream::iter(plan).then(|(at, prompt, tokens)| async move {
            if began + at > Instant::now() {
                tokio::time::sleep_until((began + at).into()).await;
            }
            (prompt, tokens)
        });
        let exchanges = arrivals
            .map(|(prompt, tokens)| self.send(prompt, tokens))
            .buffer_unordered(in_flight.unwrap_or(count));
        let results: Vec<_> = exchanges.inspect(|_| bar.inc(1)).collect().await;
        Summary::of(&self.model, &results, began.elapsed())
    }

    async fn send(&self, prompt: Value, max_tokens: usize) -> Result<Exchange, Failure> {
        let Self {
            connection,
            chat,
            timeout,
            ..
        } = self;
        let mut body = json!({
            "model": self.model,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if *chat {
            body["messages"] = json!([{"role": "user", "content": prompt}]);
        } else {
            body["prompt"] = prompt;
        }
        let path = if *chat {
            "v1/chat/completions"
        } else {
            "v1/completions"
        };
        let request = connection
            .request(&self.client, Method::POST, path)
            .map_err(|e| Failure::Error(e.to_string()))?;
        Exchange::run(connection, request.timeout(*timeout).json(&body)).await
    }

    /// Token ids give exact lengths. For a server that wants text, two probes tell how many tokens
    /// a word takes. The probes also load the model, so that the run does not.
    async fn find_prompt_format(&self) -> anyhow::Result<PromptFormat> {
        let probe = |format, len| {
            self.send(
                Prompts::new(format, 0, fastrand::Rng::with_seed(0)).next(len),
                1,
            )
        };
        if !self.chat && !matches!(probe(PromptFormat::Ids, 2).await, Err(Failure::Error(_))) {
            return Ok(PromptFormat::Ids);
        }
        let count = async |words| match probe(PromptFormat::Words { tokens_each: 1.0 }, words).await
        {
            Ok(exchange) => Ok(exchange.prompt_tokens),
            Err(Failure::Refused(_)) => Ok(None),
            Err(Failure::Error(message)) => Err(anyhow!(message)),
        };
        let extra = count(1)
            .await?
            .zip(count(49).await?)
            .and_then(|(few, many)| many.checked_sub(few));
        Ok(PromptFormat::Words {
            tokens_each: extra.map_or(1.0, |tokens| (tokens as f64 / 48.0).max(0.1)),
        })
    }
}
