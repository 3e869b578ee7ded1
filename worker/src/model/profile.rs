//! Where the forward pass spends its time.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub enum Op {
    Embed,
    Norm,
    Qkv,
    RopeAndStore,
    Attention,
    AttentionOut,
    Route,
    GateUp,
    Activate,
    Down,
    Logits,
    Sample,
}

const NAMES: [&str; 12] = [
    "embed",
    "norm",
    "qkv",
    "rope_store",
    "attention",
    "attention_out",
    "route",
    "gate_up",
    "activate",
    "down",
    "logits",
    "sample",
];

pub struct Profile {
    totals: [Duration; NAMES.len()],
    last: Instant,
}

impl Profile {
    pub fn new() -> Self {
        Self {
            totals: Default::default(),
            last: Instant::now(),
        }
    }

    pub fn resume(&mut self) {
        self.last = Instant::now();
    }

    /// Charges the time since the previous call to `op`.
    pub fn charge(&mut self, op: Op) {
        let now = Instant::now();
        self.totals[op as usize] += now - std::mem::replace(&mut self.last, now);
    }

    pub fn take(&mut self) -> Vec<(&'static str, Duration)> {
        NAMES
            .into_iter()
            .zip(std::mem::take(&mut self.totals))
            .filter(|(_, time)| !time.is_zero())
            .collect()
    }
}
