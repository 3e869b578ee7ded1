//! The adapters of this machine, as a short-lived process found them.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::probe::probe;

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
    /// Those of `subgroups`, `f16`, `int8` and `coop` that kernels may use.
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

    /// It blocks, while another process asks the drivers.
    pub fn take(measure: bool) -> Self {
        match probe::<Vec<Adapter>>(measure.then_some("--measure").as_slice(), PROBE_DEADLINE) {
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
