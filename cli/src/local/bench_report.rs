//! The file that `bench -report` writes, for a user to attach to a bug report.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::anyhow;
use jitllm_cpu::Cpu;
use jitllm_devices::{KernelChecks, Kind, Survey};
use jitllm_gpu::{FAULT_VARIABLE, FEATURES_VARIABLE};
use serde::Serialize;
use serde_json::json;

use super::hardware::describe_host;
use crate::args::UsageError;
use crate::output;

pub struct Report<'a> {
    path: &'a Path,
}

impl<'a> Report<'a> {
    /// Finds out before the benchmark whether the file can be written.
    pub fn prepare(path: &'a Path) -> anyhow::Result<Self> {
        if path.extension() == Some("jlm".as_ref()) {
            let why = format!(
                "-report would overwrite the model {}; name another file",
                path.display()
            );
            return Err(UsageError(why).into());
        }
        let report = Self { path };
        let opened = File::options().append(true).create(true).open(path);
        opened.map_err(|error| report.unwritable(error))?;
        Ok(report)
    }

    /// A benchmark that has failed is reported too, with its error.
    pub fn write(self, results: &anyhow::Result<impl Serialize>) -> anyhow::Result<()> {
        let survey = Survey::take(false);
        let gpus = survey
            .adapters
            .iter()
            .filter(|one| one.kind != Kind::Software);
        let kernels = || -> BTreeMap<_, _> {
            let checks = gpus.map(|adapter| (adapter.id(), KernelChecks::of(adapter.index).ok()));
            checks.collect()
        };
        let mut report = match results {
            Ok(results) => json!(results),
            Err(error) => {
                json!({"error": format!("{error:#}"), "adapters": survey.adapters, "gpu_kernels": kernels()})
            }
        };
        let variables =
            [FEATURES_VARIABLE, FAULT_VARIABLE].map(|name| (name, std::env::var(name).ok()));
        let arguments = std::env::args_os().skip(1);
        report["version"] = env!("CARGO_PKG_VERSION").into();
        report["arguments"] = arguments
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        report["environment"] = json!(BTreeMap::from(variables));
        report["host"] = describe_host(Cpu::select().ok());
        report["gpu_problem"] = json!(survey.obstacle);
        fs::write(self.path, format!("{report:#}\n")).map_err(|error| self.unwritable(error))?;
        output::note(format_args!("wrote {}", self.path.display()));
        Ok(())
    }

    fn unwritable(&self, error: std::io::Error) -> anyhow::Error {
        anyhow!(
            "cannot write {}: {error}; give -report another file",
            self.path.display()
        )
    }
}
