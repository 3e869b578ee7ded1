use std::path::PathBuf;

use clap::Args;
use jitllm_container::ModelFile;
use jitllm_worker::Error;
use jitllm_worker::bench::{Bench, Timing};
use serde::Serialize;
use serde_json::{Map, Value};

use super::Resources;
use crate::args::{Usage, between};
use crate::output;

#[derive(Args)]
pub struct Benchmark {
    #[arg(value_name = "MODEL.jlm")]
    model: PathBuf,
    /// Prompt tokens to prefill; 0 skips the test
    #[arg(long, default_value_t = 512, value_parser = between::<usize>(0, 1 << 26))]
    p: usize,
    /// Tokens to decode in each stream; 0 skips the test
    #[arg(long, default_value_t = 64, value_parser = between::<usize>(0, 1 << 26))]
    n: usize,
    /// Tokens already in the context when either test starts
    #[arg(long, default_value_t = 0, value_parser = between::<usize>(0, 1 << 26))]
    depth: usize,
    /// Streams decoded together
    #[arg(long, default_value_t = 1, value_parser = between::<usize>(1, 4096))]
    streams: usize,
    /// Runs of each test, of which the median is reported
    #[arg(long, default_value_t = 3, value_parser = between::<usize>(1, 1000))]
    r: usize,
    #[command(flatten)]
    resources: Resources,
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Results {
    cpu_tier: &'static str,
    threads: usize,
    depth: usize,
    streams: usize,
    bytes_per_token: u64,
    prefill: Option<Rate>,
    decode: Option<Rate>,
}

#[derive(Serialize)]
struct Rate {
    tokens: usize,
    tokens_per_second: f64,
    runs: Vec<f64>,
    /// Each operation's time in the median run.
    profile_ms: Map<String, Value>,
}

impl Rate {
    fn of(tokens: usize, mut runs: Vec<Timing>) -> Self {
        let rate = |run: &Timing| tokens as f64 / run.elapsed.as_secs_f64();
        let rates = runs.iter().map(rate).collect();
        runs.sort_by_key(|run| run.elapsed);
        let median = &runs[runs.len() / 2];
        let profile = median
            .operations
            .iter()
            .map(|(name, time)| (name.to_string(), (time.as_secs_f64() * 1e3).into()));
        Self { tokens, tokens_per_second: rate(median), runs: rates, profile_ms: profile.collect() }
    }

    fn print(&self, title: &str) {
        output::line(format_args!("{title}: {:.1} tokens/s", self.tokens_per_second));
        let times = || self.profile_ms.iter().map(|(name, ms)| (name, ms.as_f64().unwrap_or(0.0)));
        let total: f64 = times().map(|(_, ms)| ms).sum();
        output::table(
            "  ",
            times().map(|(name, ms)| {
                [name.clone(), format!("{ms:9.2} ms"), format!("{:5.1}%", 100.0 * ms / total)]
            }),
        );
    }
}

impl Benchmark {
    pub fn run(self) -> anyhow::Result<()> {
        let file = ModelFile::open(&self.model)?;
        let (context, most) = (self.depth + self.p.max(self.n), file.spec().context);
        if context > most {
            return Err(Usage(format!(
                "the tests need {context} positions, and the model has {most}; lower -p, -n or -depth"
            ))
            .into());
        } else if context == self.depth {
            return Err(
                Usage("-p and -n are both 0; raise one, or there is nothing to measure".into()).into()
            );
        }
        let threads = self.resources.threads();
        let results = self.resources.with_bench(&file, self.streams, context, |bench| {
            let (prefill, decode) = self.measure(bench)?;
            let (depth, streams, bytes_per_token) = (self.depth, self.streams, file.bytes_per_token());
            Ok(Results {
                cpu_tier: bench.cpu_tier(),
                threads,
                depth,
                streams,
                bytes_per_token,
                prefill,
                decode,
            })
        })?;
        output::report(self.json, &results, |results| {
            output::line(format_args!(
                "{}, {threads} threads, depth {}, median of {}",
                results.cpu_tier, self.depth, self.r
            ));
            results.prefill.iter().for_each(|rate| rate.print(&format!("prefill {}", self.p)));
            results
                .decode
                .iter()
                .for_each(|rate| rate.print(&format!("decode {} x {} stream(s)", self.n, self.streams)));
        })
    }

    fn measure(&self, bench: &mut Bench) -> Result<(Option<Rate>, Option<Rate>), Error> {
        let bar = output::bar("measuring", (self.streams + 2 * self.r) as u64, "");
        for stream in bar.wrap_iter(0..self.streams) {
            bench.prefill(stream, 0, self.depth)?;
        }
        let (mut prefill, mut decode) = (None, None);
        // Each test first runs once unmeasured, which takes the page faults of its buffers.
        if self.p > 0 {
            bench.prefill(0, self.depth, self.p)?;
            let runs = bar.wrap_iter(0..self.r).map(|_| bench.prefill(0, self.depth, self.p));
            prefill = Some(Rate::of(self.p, runs.collect::<Result<_, _>>()?));
        }
        if self.n > 0 {
            bench.decode(self.depth, 1)?;
            let runs = bar.wrap_iter(0..self.r).map(|_| bench.decode(self.depth, self.n));
            decode = Some(Rate::of(self.n * self.streams, runs.collect::<Result<_, _>>()?));
        }
        Ok((prefill, decode))
    }
}
