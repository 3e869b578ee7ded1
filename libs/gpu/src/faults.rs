//! Failures that a drill asks for.

use crate::variants::{KernelKind, Variant};

/// `lose=N` destroys a device at its Nth step, `memory=SIZE` fails allocations beyond that, and
/// `wrong=KERNEL:VARIANT` plants an error in that variant's results.
pub const FAULT_VARIABLE: &str = "JITLLM_GPU_FAULT";

#[derive(Clone, Default)]
pub struct Faults {
    pub lost_at_step: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// Each as `KERNEL:VARIANT`.
    pub wrong: Vec<String>,
}

impl Faults {
    pub fn asked() -> Self {
        let text = std::env::var(FAULT_VARIABLE).unwrap_or_default();
        let values = |name| {
            let faults = text.split(',');
            faults.filter_map(move |fault: &str| fault.trim().strip_prefix(name))
        };
        let number = |name| jitllm_sys::units::parse_size(values(name).next()?).ok();
        Self {
            lost_at_step: number("lose="),
            memory_bytes: number("memory="),
            wrong: values("wrong=").map(String::from).collect(),
        }
    }

    pub fn is_planted(&self, kind: KernelKind, variant: Variant) -> bool {
        let name = format!("{}:{}", kind.name(), variant.name());
        self.wrong.contains(&name)
    }
}
