//! `jitllm-cli loadtest` streams requests to an OpenAI-compatible server, and times them.

mod exchange;
mod prompts;
mod replay;
mod slo;
mod summary;
mod sweep;
mod target;

use std::time::Duration;

use anyhow::bail;
use clap::Args;
use jitllm_journal::Record;
use jitllm_sys::units::parse_duration;
use prompts::{PromptFormat, Prompts};
use serde::Serialize;
use slo::Slo;
use summary::Summary;
use sweep::Sweep;
use target::{Plan, Target};

use super::connection::{Connection, base_url};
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
    /// Play that log so many times as fast
    #[arg(long, value_name = "FACTOR", requires = "replay")]
    speed: Option<f64>,
    /// Find the highest rate that meets -slo; -requests is then for each rate that is tried
    #[arg(long, requires = "slo", conflicts_with_all = ["rate", "concurrency", "replay"])]
    sweep: bool,
    /// Targets for the 95th percentiles, such as ttft=2s,itl=100ms,total=30s. Without -sweep, a
    /// run that misses one exits with 1
    #[arg(long, value_name = "TARGETS")]
    slo: Option<Slo>,
    /// Then send the same traffic to this server too, which may be of any make
    #[arg(long, value_name = "ADDR", value_parser = base_url)]
    compare: Option<reqwest::Url>,
    /// The model to ask that server for [default: the same, or else the first that it lists]
    #[arg(long, value_name = "ID", requires = "compare")]
    compare_model: Option<String>,
    /// That server's API key. It gets no other
    #[arg(long, value_name = "KEY", requires = "compare")]
    compare_api_key: Option<String>,
    /// Repeats a run's prompts and arrivals [default: new ones, which no cache holds]
    #[arg(long)]
    seed: Option<u64>,
    /// The longest that one request may take
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
}

/// What `-compare -json` prints for each server.
#[derive(Serialize)]
struct OfServer<'a, T> {
    addr: String,
    #[serde(flatten)]
    result: &'a T,
}

impl Loadtest {
    pub async fn run(self) -> anyhow::Result<()> {
        self.check().map_err(|why| UsageError(why.into()))?;
        jitllm_sys::process::raise_open_file_limit();
        let logged = self
            .replay
            .as_ref()
            .map(|log| replay::read(log, self.model.as_deref(), self.requests.unwrap_or(100_000)))
            .transpose()?;
        let targets = self.open_targets(logged.as_deref()).await?;
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        match self.slo.as_ref().filter(|_| self.sweep) {
            Some(slo) => self.sweep_each(&targets, slo, seed).await,
            None => self.run_each(&targets, logged, seed).await,
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        let is_outside =
            |value: Option<f64>| value.is_some_and(|one| !(0.001..=1e6).contains(&one));
        if self.shared_prefix > self.prompt_tokens {
            Err("-shared-prefix is part of the prompt; make -prompt-tokens at least as large")
        } else if is_outside(self.rate) {
            Err("-rate is in requests a second; use a number from 0.001 to 1000000")
        } else if is_outside(self.speed) {
            Err("-speed is a factor, such as 2; use a number from 0.001 to 1000000")
        } else {
            Ok(())
        }
    }

    async fn open_targets(&self, logged: Option<&[Record]>) -> anyhow::Result<Vec<Target>> {
        let last_model = logged.and_then(<[_]>::last).map(|one| &one.model[..]);
        let connection = self.connection.clone();
        let model = self.model.clone();
        let first = Target::open(connection, model, last_model, self.chat, self.timeout).await?;
        let Some(addr) = self.compare.clone() else {
            return Ok(vec![first]);
        };
        let connection = Connection::to(addr, self.compare_api_key.clone());
        let model = self.compare_model.clone();
        let second = Target::open(
            connection,
            model,
            Some(&first.model),
            self.chat,
            self.timeout,
        );
        let second = second.await.map_err(|error| error.context("-compare"))?;
        let mut both = vec![first, second];
        // If one takes only text, both get the same text.
        let mut formats = both.iter().map(|target| target.format);
        if let Some(words) = formats.find(|format| !matches!(format, PromptFormat::Ids)) {
            both.iter_mut().for_each(|target| target.format = words);
        }
        Ok(both)
    }

    async fn run_each(
        &self,
        targets: &[Target],
        mut logged: Option<Vec<Record>>,
        seed: u64,
    ) -> anyhow::Result<()> {
        let is_own = |record: &Record| record.model == targets[0].model;
        if let Some(records) = logged.as_mut().filter(|all| all.iter().any(is_own)) {
            records.retain(is_own);
        }
        let is_open_loop = self.rate.is_some() || logged.is_some();
        let in_flight = self.concurrency.or((!is_open_loop).then_some(1));
        let usual_count = (4 * self.concurrency.unwrap_or(1)).max(16);
        let mut summaries = Vec::new();
        for target in targets {
            let plan = match &logged {
                Some(all) => replay::plan(all, self.speed.unwrap_or(1.0), target.format, seed),
                None => {
                    let count = self.requests.unwrap_or(usual_count);
                    self.random_plan(target.format, self.rate, count, seed)
                }
            };
            summaries.push(target.run(plan, in_flight, "requests").await);
        }
        self.report(targets, &summaries, Summary::print)?;
        if let ([first, second], false) = (&summaries[..], self.connection.json) {
            second.print_ratios_to(first);
        }
        for summary in &summaries {
            if let Some(warning) = &summary.warning {
                output::note(format_args!("warning: {warning}"));
            }
            summary.check_failures()?;
        }
        let missed = self.slo.iter().flat_map(|slo| slo.misses(&summaries[0]));
        match Vec::from_iter(missed).join(", ") {
            missed if missed.is_empty() => Ok(()),
            missed => bail!("the run missed -slo: {missed}"),
        }
    }

    async fn sweep_each(&self, targets: &[Target], slo: &Slo, seed: u64) -> anyhow::Result<()> {
        let mut sweeps = Vec::new();
        for target in targets {
            sweeps.push(Sweep::run(self, target, slo, seed).await?);
        }
        self.report(targets, &sweeps, |sweep| sweep.print(slo))?;
        if sweeps[0].rate.is_none() {
            bail!("no rate meets -slo; loosen it, or shorten the requests");
        }
        Ok(())
    }

    /// One result as it is, or a list with each server's.
    fn report<T: Serialize>(
        &self,
        targets: &[Target],
        results: &[T],
        print: impl Fn(&T),
    ) -> anyhow::Result<()> {
        if let [only] = results {
            return output::report(self.connection.json, only, print);
        }
        let of_server = |(target, result): (&Target, _)| OfServer {
            addr: target.connection.address(),
            result,
        };
        let all: Vec<_> = targets.iter().zip(results).map(of_server).collect();
        output::report(self.connection.json, &all, |all| {
            for one in all {
                output::line(&one.addr);
                print(one.result);
                output::line("");
            }
        })
    }

    fn random_plan(
        &self,
        format: PromptFormat,
        rate: Option<f64>,
        count: usize,
        seed: u64,
    ) -> Plan {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut prompts = Prompts::new(format, self.shared_prefix, rng.fork());
        let gap = |rng: &mut fastrand::Rng| -(1.0 - rng.f64()).ln();
        // The gaps are scaled to their mean, or a short run's rate could be a fifth off.
        let mut ahead = rng.clone();
        let total: f64 = (0..count).map(|_| gap(&mut ahead)).sum();
        let scale = rate.map_or(0.0, |rate| count as f64 / rate / total.max(1e-9));
        let mut due = Duration::ZERO;
        let prompt_tokens = self.prompt_tokens;
        let output_tokens = self.output_tokens;
        Box::new((0..count).map(move |_| {
            let at = due;
            due += Duration::from_secs_f64(scale * gap(&mut rng));
            (at, prompts.next(prompt_tokens), output_tokens)
        }))
    }
}
