//! `jitllm-cli loadtest` streams requests to an OpenAI-compatible server, and times them.

mod exchange;
mod prompts;
mod replay;
mod summary;

use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use clap::Args;
use exchange::{Exchange, Failure};
use futures_util::{StreamExt, stream};
use jitllm_sys::units::parse_duration;
use prompts::{PromptFormat, Prompts};
use reqwest::Method;
use serde_json::{Value, json};
use summary::Summary;

use super::connection::Connection;
use crate::args::{UsageError, between};
use crate::output;

#[derive(Args)]
pub struct Loadtest {
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "ID")]
    model: Option<String>,
    /// Requests in flight at once [default: 1, or no limit with -rate]
    #[arg(long, value_name = "N", value_parser = between::<usize>(1, 1 << 16))]
    concurrency: Option<usize>,
    /// Arrivals a second, at random (Poisson) times
    #[arg(long, value_name = "N")]
    rate: Option<f64>,
    /// Requests in all [default: 4 for each unit of concurrency, and at least 16]
    #[arg(long, value_name = "N", value_parser = between::<usize>(1, 1 << 24))]
    requests: Option<usize>,
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    #[arg(value_parser = between::<usize>(1, 1 << 22))]
    prompt_tokens: usize,
    /// Tokens in each reply
    #[arg(long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = between::<usize>(1, 1 << 22))]
    output_tokens: usize,
    /// How many of a prompt's tokens are the same in all requests
    #[arg(long, value_name = "N", default_value_t = 0)]
    shared_prefix: usize,
    /// Use /v1/chat/completions; the template's tokens come on top of the prompt's
    #[arg(long)]
    chat: bool,
    /// Send the arrivals, lengths and shared prefixes of a request log: a -state folder, or one
    /// file of it
    #[arg(long, value_name = "LOG")]
    #[arg(conflicts_with_all = ["rate", "prompt_tokens", "output_tokens", "shared_prefix", "chat"])]
    replay: Option<std::path::PathBuf>,
    /// Repeats a run's prompts and arrivals [default: new ones, which no cache holds]
    #[arg(long)]
    seed: Option<u64>,
    /// The longest that one request may take
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
}

struct Target<'a> {
    test: &'a Loadtest,
    client: reqwest::Client,
    model: String,
}

/// Each request has its time, its prompt and its reply's length. They are made one by one, since a
/// long run's prompts would not fit in memory.
type Plan = Box<dyn ExactSizeIterator<Item = (Duration, Value, usize)>>;

fn replayed_plan(
    mut records: Vec<jitllm_journal::Record>,
    model: &str,
    format: PromptFormat,
    mut rng: fastrand::Rng,
) -> anyhow::Result<Plan> {
    if matches!(format, PromptFormat::Words { .. }) {
        bail!("-replay sends token ids, and this server takes none; replay against another");
    }
    if records.iter().any(|record| record.model == model) {
        records.retain(|record| record.model == model);
    }
    let plan = replay::plan(&records, &mut rng).into_iter();
    Ok(Box::new(plan.map(|(at, prompt, tokens)| {
        (at, prompt[..].into(), tokens)
    })))
}

impl Loadtest {
    pub async fn run(self) -> anyhow::Result<()> {
        if self.shared_prefix > self.prompt_tokens {
            return Err(UsageError(
                "-shared-prefix is part of the prompt; make -prompt-tokens at least as large"
                    .into(),
            )
            .into());
        } else if self.rate.is_some_and(|rate| !(0.001..=1e6).contains(&rate)) {
            return Err(UsageError(
                "-rate is in requests a second; use a number from 0.001 to 1000000".into(),
            )
            .into());
        }
        jitllm_sys::process::raise_open_file_limit();
        let logged = self
            .replay
            .as_ref()
            .map(|log| replay::read(log, self.model.as_deref(), self.requests.unwrap_or(100_000)))
            .transpose()?;
        let target = Target {
            test: &self,
            client: self.connection.client()?,
            model: self.choose_model(logged.as_deref()).await?,
        };
        let rng = fastrand::Rng::with_seed(self.seed.unwrap_or_else(|| fastrand::u64(..)));
        let format = target.find_prompt_format().await?;
        let plan = match logged {
            Some(records) => replayed_plan(records, &target.model, format, rng)?,
            None => self.random_plan(format, rng),
        };
        let count = plan.len();
        let in_flight =
            self.concurrency
                .unwrap_or(if self.rate.is_some() || self.replay.is_some() {
                    count
                } else {
                    1
                });
        let bar = output::bar("requests", count as u64, "{pos}/{len}");
        let began = Instant::now();
        let arrivals = stream::iter(plan).then(|(at, prompt, tokens)| async move {
            if began + at > Instant::now() {
                tokio::time::sleep_until((began + at).into()).await;
            }
            (prompt, tokens)
        });
        let exchanges = arrivals
            .map(|(prompt, tokens)| target.send(prompt, tokens))
            .buffer_unordered(in_flight);
        let results: Vec<_> = exchanges.inspect(|_| bar.inc(1)).collect().await;
        drop(bar);

        let summary = Summary::of(&target.model, &results, began.elapsed());
        output::report(self.connection.json, &summary, Summary::print)?;
        if let Some(warning) = &summary.warning {
            output::note(format_args!("warning: {warning}"));
        }
        if let Some(error) = &summary.first_error {
            bail!(
                "{} of {count} requests failed, the first with: {error}",
                summary.failed
            );
        }
        Ok(())
    }

    fn random_plan(&self, format: PromptFormat, mut rng: fastrand::Rng) -> Plan {
        let count = self
            .requests
            .unwrap_or((4 * self.concurrency.unwrap_or(1)).max(16));
        let mut prompts = Prompts::new(format, self.shared_prefix, rng.fork());
        let mut due = Duration::ZERO;
        let rate = self.rate;
        let prompt_tokens = self.prompt_tokens;
        let output_tokens = self.output_tokens;
        Box::new((0..count).map(move |_| {
            let at = due;
            if let Some(rate) = rate {
                due += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / rate);
            }
            (at, prompts.next(prompt_tokens), output_tokens)
        }))
    }

    /// A log's last model comes first, if the server has it.
    async fn choose_model(
        &self,
        logged: Option<&[jitllm_journal::Record]>,
    ) -> anyhow::Result<String> {
        if let Some(model) = &self.model {
            return Ok(model.clone());
        }
        let models: Value = self.connection.call(Method::GET, "v1/models", None).await?;
        let last = logged
            .and_then(<[_]>::last)
            .map(|record| record.model.as_str());
        let listed = models["data"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|model| model["id"].as_str() == last);
        listed.unwrap_or(&models["data"][0])["id"]
            .as_str()
            .map(str::to_owned)
            .ok_or_else(|| anyhow!("the server lists no model; name one with -model"))
    }
}

impl Target<'_> {
    async fn send(&self, prompt: Value, max_tokens: usize) -> Result<Exchange, Failure> {
        let Loadtest {
            connection,
            chat,
            timeout,
            ..
        } = self.test;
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
        if !self.test.chat && !matches!(probe(PromptFormat::Ids, 2).await, Err(Failure::Error(_))) {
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
