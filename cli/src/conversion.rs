//! Converts a model while showing its progress, for `jitllm convert` and `jitllmd serve -pull`.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::ProgressBar;
use jitllm_convert::{Progress, Quant, Report};

use crate::output;

pub fn with_progress(
    source: &str,
    destination: &Path,
    quant: Option<Quant>,
) -> anyhow::Result<Report> {
    // The error's message is complete, so its chain of causes would only repeat it.
    let report = jitllm_convert::convert(source, destination, quant, &StageBar::default())
        .map_err(|error| anyhow::anyhow!("{error}"))?;
    for warning in &report.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    Ok(report)
}

/// Shows a bar for the current stage of a conversion, or prints a line where there is no terminal.
#[derive(Default)]
struct StageBar(Mutex<Option<ProgressBar>>);

impl StageBar {
    fn current(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for StageBar {
    fn start(&self, what: &str, total_bytes: u64) {
        let mut current = self.current();
        // Dropping the last bar clears it, which must happen before the next is drawn.
        *current = None;
        let bar = output::bar(what, total_bytes, "{binary_bytes}/{binary_total_bytes}");
        if bar.is_hidden() {
            output::note(what);
        }
        *current = Some(bar);
    }

    fn advance(&self, bytes: u64) {
        if let Some(bar) = &*self.current() {
            bar.inc(bytes);
        }
    }

    fn notice(&self, line: &str) {
        // A bar that stayed would be drawn over the line.
        *self.current() = None;
        output::note(format_args!("note: {line}"));
    }
}
