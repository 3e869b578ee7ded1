//! The adapters of this machine, as a short-lived process found them.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const PROBE_DEADLINE: Duration = Duration::from_secs(30);
/// Left to the driver, the desktop and the allocator's rounding: this part of the memory, or
/// `MIN_MARGIN`.
const MARGIN_SHARE: u64 = 20;
const MIN_MARGIN: u64 = 256 << 20;

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Discrete,
    Virtual,
    Integrated,
    Software,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adapter {
    pub index: usize,
    pub name: String,
    pub kind: Kind,
    pub driver: String,
    /// Empty if the driver does not say.
    pub bus_id: String,
    pub total_bytes: u64,
    /// Only drivers with `VK_EXT_memory_budget` say.
    pub free_bytes: Option<u64>,
    /// The largest buffer that a kernel can read.
    pub binding_bytes: u64,
    /// Those of `subgroups`, `f16` and `int8` that kernels use.
    pub features: Vec<String>,
    /// Only if the probe was asked to measure it.
    pub read_bytes_per_second: Option<f64>,
}

impl Adapter {
    pub fn id(&self) -> String {
        format!("vulkan:{}", self.index)
    }

    /// Its name in the pager's books. Containers that share a pager may number the same GPUs
    /// differently.
    pub fn key(&self) -> String {
        if self.bus_id.is_empty() {
            self.id()
        } else {
            self.bus_id.clone()
        }
    }

    /// Whether its memory is the host's, and so under `-host-mem` too.
    pub fn shares_host_memory(&self) -> bool {
        matches!(self.kind, Kind::Integrated | Kind::Software)
    }

    /// What models may take of the memory that is free.
    pub fn usable_bytes(&self) -> u64 {
        let margin = (self.total_bytes / MARGIN_SHARE).max(MIN_MARGIN);
        self.free_bytes
            .unwrap_or(self.total_bytes)
            .saturating_sub(margin)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub adapters: Vec<Adapter>,
    /// Why a GPU that this machine seems to have is not among them, and what to do.
    pub obstacle: Option<String>,
}

impl Survey {
    /// While a GPU is missing, a software driver has its number, and is not what the name means.
    pub(crate) fn named(&self, index: usize) -> Option<&Adapter> {
        self.adapters
            .get(index)
            .filter(|adapter| adapter.kind != Kind::Software || self.obstacle.is_none())
    }

    /// Runs this program's `probe` verb, so that a driver can neither crash nor swell the caller.
    /// It blocks.
    pub fn take(measure: bool) -> Self {
        match probe(measure) {
            Ok(adapters) => {
                let has_gpu = adapters
                    .iter()
                    .any(|adapter: &Adapter| adapter.kind <= Kind::Virtual);
                let has_any = has_gpu
                    || adapters
                        .iter()
                        .any(|adapter| adapter.kind == Kind::Integrated);
                let variable = |name: &str| std::env::var(name).ok();
                let obstacle =
                    (!has_gpu).then(|| crate::find_obstacle(Path::new("/"), has_any, &variable));
                Self {
                    adapters,
                    obstacle: obstacle.flatten(),
                }
            }
            Err(error) => {
                let why = format!(
                    "the Vulkan driver failed ({error}); check it with `vulkaninfo`, or use -devices cpu"
                );
                Self {
                    adapters: Vec::new(),
                    obstacle: Some(why),
                }
            }
        }
    }
}

fn probe(measure: bool) -> io::Result<Vec<Adapter>> {
    let mut command = jitllm_sys::process::tied_child();
    command.arg("probe").args(measure.then_some("--measure"));
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut stdout = child.stdout.take();
    let (sender, output) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut text = String::new();
        let _ = sender.send(
            stdout
                .as_mut()
                .map(|stdout| stdout.read_to_string(&mut text))
                .map(|_| text),
        );
    })?;
    let Ok(text) = output.recv_timeout(PROBE_DEADLINE) else {
        // A process that is stuck in a driver may not end even now, so it is not waited for.
        let _ = child.kill();
        return Err(io::Error::other(format!(
            "it did not answer in {PROBE_DEADLINE:?}"
        )));
    };
    let status = child.wait()?;
    // Drivers may print too.
    let found = text
        .unwrap_or_default()
        .lines()
        .rev()
        .find_map(|line| serde_json::from_str(line).ok());
    found.ok_or_else(|| io::Error::other(format!("its probe ended with {status}")))
}
