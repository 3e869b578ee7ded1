//! Shows the progress of a conversion or a pull.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use jitllm_convert::{Error, Progress, Report};
use jitllm_sys::units::size;

use crate::output;

/// How often a log is told how far a stage has come.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub fn with_progress(
    convert: impl FnOnce(&dyn Progress) -> Result<Report, Error>,
) -> anyhow::Result<Report> {
    // The error's message is complete, so its chain of causes would only repeat it.
    let report = convert(&StageBar::default()).map_err(|error| anyhow::anyhow!("{error}"))?;
    for warning in &report.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    Ok(report)
}

/// Shows a bar for the current stage of a conversion, or prints lines where there is no terminal.
#[derive(Default)]
struct StageBar(Mutex<Option<Stage>>);

struct Stage {
    bar: ProgressBar,
    logged_at: Instant,
}

impl StageBar {
    fn current(&self) -> MutexGuard<'_, Option<Stage>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for StageBar {
    fn start(&self, what: &str, total_bytes: u64) {
        let mut current = self.current();
        // Dropping the last bar clears it, which must happen before the next is drawn.
        let is_repeated = current
            .take()
            .is_some_and(|last| last.bar.message() == what);
        let bar = output::bar(what, total_bytes, "{binary_bytes}/{binary_total_bytes}");
        if bar.is_hidden() && !is_repeated {
            output::note(what);
        }
        *current = Some(Stage {
            bar,
            logged_at: Instant::now(),
        });
    }

    fn advance(&self, bytes: u64) {
        if let Some(Stage { bar, logged_at }) = &mut *self.current() {
            bar.inc(bytes);
            if bar.is_hidden() && logged_at.elapsed() > LOG_INTERVAL {
                *logged_at = Instant::now();
                let total = bar.length().filter(|total| *total > 0);
                let total = total.map(|total| format!(" of {}", size(total)));
                let done = size(bar.position());
                output::note(format_args!(
                    "{}: {done}{}",
                    bar.message(),
                    total.unwrap_or_default()
                ));
            }
        }
    }

    fn notice(&self, line: &str) {
        // A bar that stayed would be drawn over the line.
        *self.current() = None;
        output::note(format_args!("note: {line}"));
    }
}
