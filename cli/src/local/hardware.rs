//! The `hardware` verb, which describes this machine and measures its memory.

use anyhow::anyhow;
use clap::Args;
use jitllm_cpu::Cpu;
use jitllm_devices::{Adapter, Survey};
use jitllm_sys::cores::Cores;
use jitllm_sys::host::{self, Memory};
use jitllm_sys::pool::Pool;
use jitllm_sys::units::size;
use serde_json::{Value, json};

use crate::args::{self, MAX_THREADS, between};
use crate::output;

/// Several times the largest caches.
const BANDWIDTH_BYTES: u64 = 1 << 30;

#[derive(Args)]
pub struct Hardware {
    /// Threads that measure the bandwidth [default: one for each core]
    #[arg(long, value_parser = between::<usize>(1, MAX_THREADS))]
    threads: Option<usize>,
    #[arg(long)]
    json: bool,
}

pub fn describe_host(cpu: Option<Cpu>) -> Value {
    let cores = Cores::of_process();
    json!({
        "os": "linux", "kernel": host::kernel(), "arch": std::env::consts::ARCH, "cpu": host::cpu_name(),
        "threads": host::threads(), "cpu_tier": cpu.map(Cpu::name), "cpu_tiers": tier_names(),
        "compute_threads": cores.compute_threads(), "compute_threads_reason": cores.reason(),
        "numa_nodes": cores.nodes.len().max(1), "numa_reason": cores.numa_reason(cores.compute_threads()),
    })
}

pub fn describe_adapter(adapter: &Adapter) -> String {
    let Adapter {
        name,
        kind,
        features,
        ..
    } = adapter;
    let rate = adapter
        .read_bytes_per_second
        .map(|rate| format!(", reads {:.1} GB/s", rate / 1e9));
    let features: String = features
        .iter()
        .map(|feature| format!(", {feature}"))
        .collect();
    format!(
        "{name}: {kind}, {}{features}{}",
        size(adapter.total_bytes),
        rate.unwrap_or_default()
    )
}

fn tier_names() -> Vec<&'static str> {
    Cpu::available().into_iter().map(Cpu::name).collect()
}

impl Hardware {
    pub fn run(self) -> anyhow::Result<()> {
        let cpu = Cpu::select().map_err(|why| anyhow!(why))?;
        let memory = Memory::now();
        let threads = args::threads_or_default(self.threads);
        let bandwidth = jitllm_sys::bandwidth::read_bandwidth(
            &mut Pool::new(threads)?,
            BANDWIDTH_BYTES.min(memory.available_bytes / 2) as usize,
        )?;
        let Survey { adapters, obstacle } = Survey::take(true);
        let report = json!({
            "host": describe_host(Some(cpu)), "memory": memory, "read_bytes_per_second": bandwidth,
            "adapters": adapters, "gpu_problem": obstacle,
        });
        output::report(self.json, &report, |_| {
            let limit = memory
                .cgroup_limit_bytes
                .map(|limit| format!(", cgroup limit {}", size(limit)))
                .unwrap_or_default();
            let cores = Cores::of_process();
            let rows = [
                (
                    "cpu",
                    format!("{}, {} threads", host::cpu_name(), host::threads()),
                ),
                (
                    "compute",
                    format!("{} threads: {}", cores.compute_threads(), cores.reason()),
                ),
                ("numa", cores.numa_reason(cores.compute_threads())),
                (
                    "kernels",
                    format!("{} (this CPU runs {})", cpu.name(), tier_names().join(", ")),
                ),
                (
                    "memory",
                    format!(
                        "{} available of {}{limit}",
                        size(memory.available_bytes),
                        size(memory.total_bytes)
                    ),
                ),
                (
                    "bandwidth",
                    format!("{:.1} GB/s read by {threads} threads", bandwidth / 1e9),
                ),
            ];
            let gpus = adapters
                .iter()
                .map(|adapter| [adapter.id(), describe_adapter(adapter)]);
            let problem = obstacle.map(|why| ["gpu".into(), why]);
            output::table(
                "",
                rows.map(|(name, value)| [name.to_owned(), value])
                    .into_iter()
                    .chain(gpus)
                    .chain(problem),
            );
        })
    }
}
