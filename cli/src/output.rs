//! Prints lines, tables and progress bars, and exits quietly when the output's pipe is closed.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

pub fn write(text: impl Display) {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Ok(()) => {}
        // The reader has had enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            note(format_args!(
                "cannot write the output: {error}; check where it is redirected"
            ));
            std::process::exit(1)
        }
    }
}

pub fn line(text: impl Display) {
    write(format_args!("{text}\n"));
}

/// A line on stderr.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints `value` as JSON, or else lets `as_text` describe it.
pub fn report<T: Serialize>(json: bool, value: &T, as_text: impl FnOnce(&T)) -> anyhow::Result<()> {
    if json {
        line(serde_json::to_string_pretty(value)?);
    } else {
        as_text(value);
    }
    Ok(())
}

pub fn table<const N: usize>(indent: &str, rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] = std::array::from_fn(|i| {
        rows.iter()
            .map(|row| row[i].chars().count())
            .max()
            .unwrap_or(0)
    });
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        line(format_args!("{indent}{}", cells.join("   ").trim_end()));
    }
}

pub fn local_time(time: Timestamp) -> String {
    format!("{:.0}", TimeZone::system().to_datetime(time)).replace('T', " ")
}

/// Shown only on a terminal. `counter` is an indicatif template for the right-hand side.
pub fn bar(what: &str, total: u64, counter: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counter} {{eta}}"));
    let bar = ProgressBar::new(total)
        .with_message(what.to_owned())
        .with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// For work of unknown length. Shown only on a terminal.
pub fn spinner(what: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner()
        .with_message(what)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(std::time::Duration::from_millis(100));
    spinner
}
