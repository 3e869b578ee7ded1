//! The `bench` verb, which measures prefill and decode speed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use jitllm_api::LayerSplit;
use jitllm_container::ModelFile;
use jitllm_devices::{Adapter, KernelChecks, Kind, Survey};
use jitllm_gateway::Speculate;
use jitllm_gpu::Purpose;
use jitllm_worker::Error;
use jitllm_worker::bench::{Bench, Timing};
use serde::Serialize;
use serde_json::{Map, Value};

use super::Resources;
use super::bench_report::Report;
use super::private_server::PrivateServer;
use super::speculative_bench::{SpeculativeRate, SpeculativeTest};
use super::synthetic::Shape;
use crate::args::{UsageError, between};
use crate::models_folder::ModelsFlag;
use crate::output;
use crate::speculation_flags::{Mode, SpeculationFlags, flattery};

const DEFAULT_REPORT: &str = "jitllm-report.json";
/// A card that has idled while its kernels compiled runs at a third of its speed at first.
const GPU_WARM_UP: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Benchmark {
    /// A name or a .jlm file
    #[arg(value_name = "MODEL", required_unless_present_any = ["synthetic", "report"])]
    model: Option<PathBuf>,
    #[command(flatten)]
    models: ModelsFlag,
    /// Measure seeded weights instead: 1b, 8b, hybrid, moe or latent, and a weight type, as in 8b-q4_k
    #[arg(long, value_name = "SHAPE", conflicts_with = "model")]
    synthetic: Option<Shape>,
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
    #[command(flatten)]
    speculation: SpeculationFlags,
    /// Write the machine, its GPUs' kernel checks and all times to a file, for a bug report
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = DEFAULT_REPORT)]
    report: Option<PathBuf>,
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
    kv_type: String,
    kv_bytes_per_token: u64,
    #[serde(flatten)]
    layers: LayerSplit,
    /// Those that have layers, with their measured bandwidth.
    adapters: Vec<Adapter>,
    /// By device.
    gpu_kernels: BTreeMap<String, KernelChecks>,
    prefill: Option<Rate>,
    decode: Option<Rate>,
    /// The same test with -speculate.
    #[serde(skip_serializing_if = "Option::is_none")]
    speculative_decode: Option<SpeculativeRate>,
    /// The weights and KV that decoding reads in a second, over what the devices can. Only with no
    /// layer on the host.
    bandwidth_share: Option<f64>,
}

#[derive(Serialize)]
struct Rate {
    tokens: usize,
    tokens_per_second: f64,
    runs: Vec<f64>,
    /// Each operation's time on the host, in the median run.
    profile_ms: Map<String, Value>,
    /// Each kernel's time on the devices, in a run of its own.
    kernel_ms: Map<String, Value>,
}

fn milliseconds(times: &[(&str, Duration)]) -> Map<String, Value> {
    times
        .iter()
        .map(|(name, time)| (name.to_string(), (time.as_secs_f64() * 1e3).into()))
        .collect()
}

fn print_times(indent: &str, times: &Map<String, Value>) {
    let times = || {
        times
            .iter()
            .map(|(name, ms)| (name, ms.as_f64().unwrap_or(0.0)))
    };
    let total: f64 = times().map(|(_, ms)| ms).sum();
    let row = |(name, ms): (&String, f64)| {
        [
            name.clone(),
            format!("{ms:9.2} ms"),
            format!("{:5.1}%", 100.0 * ms / total),
        ]
    };
    output::table(indent, times().map(row));
}

impl Rate {
    fn measure(
        bench: &mut Bench,
        tokens: usize,
        repeats: usize,
        test: impl Fn(&mut Bench) -> Result<Timing, Error>,
    ) -> Result<Self, Error> {
        let mut runs = (0..repeats)
            .map(|_| test(bench))
            .collect::<Result<Vec<_>, _>>()?;
        let rate = |run: &Timing| tokens as f64 / run.elapsed.as_secs_f64();
        let rates = runs.iter().map(rate).collect();
        runs.sort_by_key(|run| run.elapsed);
        let median = &runs[runs.len() / 2];
        let kernel_ms = milliseconds(&bench.profile_kernels(test)?);
        Ok(Self {
            tokens,
            tokens_per_second: rate(median),
            runs: rates,
            profile_ms: milliseconds(&median.operations),
            kernel_ms,
        })
    }

    fn print(&self, title: &str, share: Option<f64>) {
        let share = share.map(|share| format!(", {:.1}% of the measured bandwidth", 100.0 * share));
        output::line(format_args!(
            "{title}: {:.1} tokens/s{}",
            self.tokens_per_second,
            share.unwrap_or_default()
        ));
        if self.kernel_ms.is_empty() {
            return print_times("  ", &self.profile_ms);
        }
        for (place, times) in [
            ("host", &self.profile_ms),
            ("device kernels", &self.kernel_ms),
        ] {
            output::line(format_args!("  {place}"));
            print_times("    ", times);
        }
    }
}

/// Runs a test unmeasured, which takes the page faults of its buffers.
fn warm_up(
    bench: &mut Bench,
    test: impl Fn(&mut Bench) -> Result<Timing, Error>,
) -> Result<(), Error> {
    let mut spent = test(bench)?.elapsed;
    while bench.kernel_checks().next().is_some() && spent < GPU_WARM_UP {
        spent += test(bench)?.elapsed;
    }
    Ok(())
}

impl Benchmark {
    pub fn run(mut self) -> anyhow::Result<()> {
        // In `bench -report chat.jlm`, the name is the model's.
        if self.model.is_none() && self.synthetic.is_none() {
            let named = self.report.replace(DEFAULT_REPORT.into());
            let model = named.filter(|path| path.extension() == Some("jlm".as_ref()));
            let missing = || {
                UsageError(
                    "there is nothing to measure; name a model, or add -synthetic 1b-q4_k".into(),
                )
            };
            self.model = Some(model.ok_or_else(missing)?);
        }
        let report = self.report.as_deref().map(Report::prepare).transpose()?;
        let results = self.results();
        if let Some(report) = report {
            report.write(&results)?;
        }
        output::report(self.json, &results?, |results| self.print(results))
    }

    fn results(&self) -> anyhow::Result<Results> {
        let context = self.depth + self.p.max(self.n);
        if context == self.depth {
            return Err(UsageError(
                "-p and -n are both 0; raise one, or there is nothing to measure".into(),
            )
            .into());
        }
        let speculation = self
            .speculation
            .settings(Mode::Off, &self.models.folder())
            .map_err(UsageError)?;
        let check = |most: usize| match context > most {
            true => Err(UsageError(format!(
                "the tests need {context} positions, and the model has {most}; lower -p, -n or -depth"
            ))),
            false => self.resources.devices.settings().map_err(UsageError),
        };
        let (file, folder) = match &self.synthetic {
            Some(_) if speculation.mode != Speculate::Off => {
                return Err(UsageError("-synthetic weights write no text to draft; name a model, or leave out -speculate and -draft".into()).into());
            }
            Some(shape) => {
                let wanted = check(shape.spec.context)?;
                if wanted.require_gpu
                    && let selection = wanted.devices.select(&Survey::take(false))
                    && selection.candidates.is_empty()
                {
                    return Err(Error::NoDevice(
                        selection.note.unwrap_or(jitllm_devices::NO_GPU.into()),
                    )
                    .into());
                }
                shape.write().map(|(file, folder)| (file, Some(folder)))?
            }
            None => (
                ModelFile::open(
                    &self
                        .models
                        .find(self.model.as_deref().unwrap_or("".as_ref()))?,
                )?,
                None,
            ),
        };
        check(file.spec().context)?;
        let mut speculative_decode = None;
        if speculation.mode != Speculate::Off && self.n > 0 {
            let test = SpeculativeTest {
                depth: self.depth,
                tokens: self.n,
                repeats: self.r,
                vocab_size: file.spec().vocab_size,
            };
            speculative_decode = Some(test.measure(PrivateServer {
                model: file.path(),
                resources: &self.resources,
                speculation,
                streams: self.streams,
                prefix_cache: false,
            })?);
        }
        let mut results =
            self.resources
                .with_bench(&file, self.streams, context, Purpose::Timing, |bench| {
                    // The pager has the file open, so that even a killed run leaves nothing behind.
                    drop(folder);
                    self.measure(bench, &file)
                })?;
        self.compare_with_bandwidth(&mut results, &file);
        if let Some(warning) = speculative_decode
            .as_ref()
            .and_then(|rate| flattery(rate.accepted_tokens, rate.tokens))
        {
            output::note(format_args!("warning: {warning}"));
        }
        results.speculative_decode = speculative_decode;
        Ok(results)
    }

    fn measure(&self, bench: &mut Bench, file: &ModelFile) -> Result<Results, Error> {
        let Self {
            p,
            n,
            depth,
            streams,
            r,
            ..
        } = *self;
        let _spinner = output::spinner("measuring");
        for stream in 0..streams {
            bench.prefill(stream, 0, depth)?;
        }
        let mut prefill = None;
        let mut decode = None;
        if p > 0 {
            warm_up(bench, |bench| bench.prefill(0, depth, p))?;
            prefill = Some(Rate::measure(bench, p, r, |bench| {
                bench.prefill(0, depth, p)
            })?);
        }
        if n > 0 {
            warm_up(bench, |bench| bench.decode(depth, 1))?;
            decode = Some(Rate::measure(bench, n * streams, r, |bench| {
                bench.decode(depth, n)
            })?);
        }
        let kv_type = self.resources.kv.kv_type;
        Ok(Results {
            cpu_tier: bench.cpu_tier(),
            threads: self.resources.threads(),
            depth,
            streams,
            bytes_per_token: file.bytes_per_token(),
            kv_type: kv_type.to_string(),
            kv_bytes_per_token: jitllm_planner::kv_bytes_per_token(file.spec(), kv_type),
            layers: jitllm_gateway::to_api::layer_split(&bench.placement.clone().into()),
            adapters: Vec::new(),
            gpu_kernels: bench
                .kernel_checks()
                .map(|(device, checks)| (device, checks.clone()))
                .collect(),
            prefill,
            decode,
            bandwidth_share: None,
            speculative_decode: None,
        })
    }

    fn compare_with_bandwidth(&self, results: &mut Results, file: &ModelFile) {
        let Results {
            layers,
            adapters,
            decode,
            kv_bytes_per_token,
            ..
        } = results;
        if layers.devices.is_empty() {
            return;
        }
        let all = Survey::take(true).adapters;
        adapters.extend(
            layers
                .devices
                .iter()
                .filter_map(|device| all.iter().find(|one| one.id() == device.id).cloned()),
        );
        let kv_bytes = *kv_bytes_per_token as usize * self.streams * (self.depth + self.n / 2);
        let layer_bytes =
            (file.bytes_per_token() as f64 + kv_bytes as f64) / file.spec().layers.len() as f64;
        let seconds = layers
            .devices
            .iter()
            .zip(adapters)
            .map(|(device, adapter)| {
                Some(device.layers as f64 * layer_bytes / adapter.read_bytes_per_second?)
            });
        let least_step = seconds
            .sum::<Option<f64>>()
            .filter(|least| *least > 0.0 && layers.host_layers + layers.host_expert_layers == 0);
        results.bandwidth_share = decode
            .as_ref()
            .zip(least_step)
            .map(|(rate, least)| least * rate.tokens_per_second / self.streams as f64);
    }

    fn print(&self, results: &Results) {
        let layers = results
            .layers
            .describe(results.cpu_tier, results.threads as u32);
        output::line(format_args!(
            "{layers}, depth {}, median of {}",
            self.depth, self.r
        ));
        for adapter in &results.adapters {
            let warning = if adapter.kind == Kind::Software {
                "; a software driver, so these are not a GPU's figures"
            } else {
                ""
            };
            output::line(format_args!(
                "{}  {}{warning}",
                adapter.id(),
                super::hardware::describe_adapter(adapter)
            ));
            if let Some(checks) = results.gpu_kernels.get(&adapter.id())
                && !checks.chosen.is_empty()
            {
                let chosen = checks.chosen.iter();
                let names: Vec<_> = chosen
                    .map(|(kernel, variant)| format!("{kernel}:{variant}"))
                    .collect();
                output::line(format_args!("  variants {}", names.join(", ")));
            }
        }
        results
            .prefill
            .iter()
            .for_each(|rate| rate.print(&format!("prefill {}", self.p), None));
        let title = format!("decode {} x {} stream(s)", self.n, self.streams);
        results
            .decode
            .iter()
            .for_each(|rate| rate.print(&title, results.bandwidth_share));
        if let Some(rate) = &results.speculative_decode {
            output::line(format_args!(
                "{title} with drafts: {:.1} tokens/s, {} of {} accepted",
                rate.tokens_per_second, rate.accepted_tokens, rate.drafted_tokens
            ));
        }
    }
}
