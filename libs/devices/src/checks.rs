//! What the first-use check of a device has found out about its kernels.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::probe::probe;

/// Far more than the check takes, since it may have to wait for another process's.
const DEADLINE: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelChecks {
    /// The variant in use, for each kernel that has a right one.
    pub chosen: BTreeMap<String, String>,
    /// There are none if the device had no memory for them.
    pub trials: Vec<Trial>,
    /// How long the trials took.
    pub seconds: f64,
}

/// One variant of one kernel, against plain arithmetic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub kernel: String,
    pub variant: String,
    /// The largest difference from the reference, over the reference's root mean square.
    pub error: Option<f32>,
    /// Only a right variant is timed.
    pub gflop_per_second: Option<f64>,
    /// Why it is dropped.
    pub problem: Option<String>,
}

impl KernelChecks {
    /// From the saved check of an adapter, or else from a new one in a short-lived process.
    pub fn of(adapter: usize) -> Result<Self, String> {
        let ask = || probe(&["--check", &adapter.to_string()], DEADLINE);
        // A variant that crashes the driver is dropped after the second time.
        let answer = ask().or_else(|_| ask()).or_else(|_| ask());
        answer.map_err(|error| error.to_string())?
    }

    /// Why the device cannot be used. Some weights and some shapes of attention have only the plain
    /// variant, so that must be right too.
    pub fn failure(&self) -> Option<String> {
        let is_needed = |trial: &&Trial| {
            !self.chosen.contains_key(&trial.kernel)
                || trial.variant == "plain" && trial.kernel != "reduce"
        };
        self.trials.iter().filter(is_needed).find_map(|trial| {
            let why = trial.problem.as_ref()?;
            Some(format!(
                "its plain {} kernel does not pass the check, as {why}",
                trial.kernel
            ))
        })
    }

    /// One for each dropped variant, or one that there was no check.
    pub fn warnings(&self, device: &str) -> impl Iterator<Item = String> {
        let unchecked = self.trials.is_empty().then(|| {
            format!(
                "{device} had no memory for checking its kernels, so it uses the plain ones; free \
                 some, and load the model again"
            )
        });
        let dropped = self.trials.iter().filter_map(move |trial| {
            let Trial {
                kernel, variant, ..
            } = trial;
            Some(format!(
                "{device} drops the {variant} variant of its {kernel} kernel, as {}; update the \
                 driver, and if that does not help, report it with `jitllm bench -report`",
                trial.problem.as_ref()?
            ))
        });
        unchecked.into_iter().chain(dropped)
    }
}
