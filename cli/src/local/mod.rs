//! The `jitllm` program, whose verbs need no server.

mod bench;
mod bench_report;
pub mod convert;
mod doctor;
mod hardware;
mod info;
mod list;
mod manual;
mod perplexity;
mod private_server;
mod pull;
mod remove;
mod run;
mod speculative_bench;
mod synthetic;
mod template;
mod tokenize;
mod verify;

use std::io::Read;

use anyhow::anyhow;
use clap::Parser;
use jitllm_container::ModelFile;
use jitllm_gateway::{PagerLink, PagerSource};
use jitllm_gpu::Purpose;
use jitllm_worker::bench::{Bench, Setup};

use crate::Program;
use crate::args::{self, MAX_THREADS, UsageError, between};
use crate::daemon::process;
use crate::model_flags::{Budget, DeviceFlags, KvTypeFlag, budget};

/// Gets, converts, inspects and runs models, with no server. Flags take one dash or two.
#[derive(Parser)]
#[command(name = "jitllm", version, args_override_self = true)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
pub enum Local {
    /// Get a model from Hugging Face, to use by its name
    Pull(pull::Pull),
    /// List the models that have names
    #[command(alias = "ls")]
    List(list::List),
    /// Remove a model, and what an unfinished pull left
    Rm(remove::Remove),
    /// Make a .jlm from a GGUF file, a checkpoint folder or a hub repository
    Convert(convert::Convert),
    /// Describe a model
    Info(info::Info),
    /// Check every byte of a model against its checksums
    Verify(verify::Verify),
    /// Print the token ids of a text, as a JSON array
    Tokenize(tokenize::Tokenize),
    /// Generate from one prompt, or chat in the terminal
    Run(run::Run),
    /// Measure prefill and decode speed
    Bench(bench::Benchmark),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Perplexity),
    /// Check a chat template against a lock file, or show the prompt that it gives
    #[command(subcommand)]
    Template(template::Template),
    /// Check this machine, and a model, for problems; prints JSON
    Doctor(doctor::Doctor),
    /// Describe this machine, and measure its memory bandwidth
    Hardware(hardware::Hardware),
    /// Write man pages and shell completions for the three programs
    Manual(manual::Manual),
    // `run` and `bench` start these, so that they need no other program.
    #[command(hide = true)]
    Pager(process::Pager),
    #[command(hide = true)]
    Worker(process::Worker),
    #[command(hide = true)]
    Probe(process::Probe),
}

impl Program for Local {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Pull(verb) => verb.run(),
            Self::List(verb) => verb.run(),
            Self::Rm(verb) => verb.run(),
            Self::Convert(verb) => verb.run(),
            Self::Info(verb) => verb.run(),
            Self::Verify(verb) => verb.run(),
            Self::Tokenize(verb) => verb.run(),
            Self::Run(verb) => verb.run(),
            Self::Bench(verb) => verb.run(),
            Self::Perplexity(verb) => verb.run(),
            Self::Template(verb) => verb.run(),
            Self::Doctor(verb) => verb.run(),
            Self::Hardware(verb) => verb.run(),
            Self::Manual(verb) => verb.run(),
            Self::Pager(verb) => verb.run(),
            Self::Worker(verb) => verb.run(),
            Self::Probe(verb) => verb.run(),
        }
    }
}

/// The argument, or else standard input.
fn text_or_stdin(text: Option<String>) -> anyhow::Result<String> {
    text.map(Ok).unwrap_or_else(|| {
        let mut text = String::new();
        std::io::stdin()
            .read_to_string(&mut text)
            .map_err(|error| anyhow!("cannot read stdin: {error}; send UTF-8 text"))?;
        Ok(text)
    })
}

/// The flags of the verbs that run a model, with a pager of their own.
#[derive(clap::Args)]
struct Resources {
    /// Compute threads [default: one for each core]
    #[arg(long, value_parser = between::<usize>(1, MAX_THREADS))]
    threads: Option<usize>,
    /// The cap on weights, KV and scratch [default: 80% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = jitllm_sys::units::parse_size)]
    host_mem: Option<u64>,
    /// The budget of the weights. What does not fit is paged
    #[arg(long, value_name = "SIZE", default_value = "auto", value_parser = budget)]
    maxmem: Budget,
    #[command(flatten)]
    kv: KvTypeFlag,
    #[command(flatten)]
    devices: DeviceFlags,
}

impl Resources {
    fn threads(&self) -> usize {
        args::threads_or_default(self.threads)
    }

    async fn start_pager(&self) -> anyhow::Result<PagerLink> {
        let budget_bytes = args::budget_or_default(self.host_mem);
        Ok(PagerLink::open(PagerSource::Private { budget_bytes }).await?)
    }

    /// Lends `work` the bare forward pass, with room for some streams of `context` positions.
    fn with_bench<T>(
        &self,
        file: &ModelFile,
        streams: usize,
        context: usize,
        purpose: Purpose,
        work: impl FnOnce(&mut Bench) -> Result<T, jitllm_worker::Error>,
    ) -> anyhow::Result<T> {
        let devices = self.devices.settings().map_err(UsageError)?;
        let runtime = crate::runtime()?;
        let pager = runtime.block_on(self.start_pager())?;
        let setup = Setup {
            threads: self.threads(),
            maxmem_bytes: self.maxmem.0,
            kv_type: self.kv.kv_type,
            devices,
            streams,
            context,
            purpose,
        };
        let result = Bench::open(runtime.handle().clone(), pager.address(), file, setup).and_then(
            |mut bench| {
                if let Some(note) = &bench.placement.note {
                    crate::output::note(note);
                }
                work(&mut bench)
            },
        );
        runtime.block_on(pager.close());
        Ok(result?)
    }
}
