//! `jitllm-cli compare` says whether a canary is worse than the stable model or revision.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use jiff::Timestamp;
use jitllm_journal::{Comparison, Scope, compare_in_folder};
use jitllm_sys::units::parse_duration;

use super::connection::Connection;
use super::evidence;
use super::stored_log::{earlier, last_arrival, unreadable};
use crate::args::UsageError;
use crate::output;

#[derive(Args)]
pub struct Compare {
    /// A model's id, or a revision's label
    stable: String,
    /// The same for the one that is on trial
    canary: String,
    /// How far to look back; with -state, from the log's last request
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    since: Duration,
    /// Read this state folder, and ask no server
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

impl Compare {
    pub async fn run(self) -> anyhow::Result<()> {
        if self.stable == self.canary {
            let why = format!(
                "{} is named twice; name the stable one, and then the canary",
                self.stable
            );
            return Err(UsageError(why).into());
        }
        let found: Comparison = if let Some(folder) = &self.state {
            let since = earlier(last_arrival(folder, &Scope::default())?, self.since);
            compare_in_folder(folder, since, [&self.stable, &self.canary]).map_err(unreadable)?
        } else {
            let query = [
                ("stable", self.stable),
                ("canary", self.canary),
                ("since", earlier(Timestamp::now(), self.since).to_string()),
            ];
            let asking = self.connection.control_with_query("compare", &query);
            asking.await?
        };
        output::report(self.connection.json, &found, print)?;
        match found.worse {
            Some(false) => Ok(()),
            Some(true) => bail!("{} is worse than {}", found.canary, found.stable),
            // A pipeline must not take this for a pass, nor for a verdict against the canary.
            None => Err(UsageError(found.next).into()),
        }
    }
}

fn print(found: &Comparison) {
    let Some(is_worse) = found.worse else {
        return;
    };
    let [of_stable, of_canary] = found.requests;
    output::line(format_args!(
        "{} ({of_canary} requests) is {} than {} ({of_stable})",
        found.canary,
        if is_worse { "WORSE" } else { "no worse" },
        found.stable,
    ));
    if is_worse {
        let causes: Vec<_> = found.causes.iter().map(|one| &one.cause[..]).collect();
        output::line(format_args!("symptom  {}   {}", found.symptom, found.rise));
        output::line(format_args!("cause    {}", causes.join(", ")));
        output::line(format_args!("next     {}", found.next));
    }
    output::line("");
    evidence::print_signals(&found.evidence, ["stable", "canary"]);
}
