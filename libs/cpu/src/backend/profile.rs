//! Where the CPU backend spends its time.

use std::time::{Duration, Instant};

/// In the order in which `jitllm bench` prints them.
const LABELS: [&str; 15] = [
    "embed",
    "norm",
    "qkv",
    "rope_store",
    "attention",
    "latent",
    "convolution",
    "scan",
    "attention_out",
    "route",
    "gate_up",
    "activate",
    "down",
    "logits",
    "sample",
];

pub struct Profile {
    totals: [Duration; LABELS.len()],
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

    /// Counts the time since the previous call under one of the labels above.
    pub fn charge(&mut self, label: &str) {
        let now = Instant::now();
        let index = LABELS
            .iter()
            .position(|known| *known == label)
            .expect("a known label");
        self.totals[index] += now - self.last;
        self.last = now;
    }

    pub fn take(&mut self) -> Vec<(&'static str, Duration)> {
        let totals = LABELS.into_iter().zip(std::mem::take(&mut self.totals));
        totals.filter(|(_, time)| !time.is_zero()).collect()
    }
}
