//! `jitllm-cli diagnose` says why latency has changed, from a server or from its state folder.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::Args;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use jitllm_api::History;
use jitllm_journal::{Diagnosis, DiagnosisQuery, REQUESTS, Record, Role};
use jitllm_sys::units::parse_duration;
use serde_json::Value;

use super::connection::Connection;
use crate::output;

#[derive(Args)]
pub struct Diagnose {
    /// Only this model [default: the one that has fared worst]
    #[arg(long, value_name = "ID")]
    model: Option<String>,
    /// How far to look back; with -state, from the log's last request
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    since: Duration,
    /// Where the baseline ends: RFC 3339, 14:05, or 10m (ago) [default: the latest change, else the
    /// clearest change point]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    split: Option<Timestamp>,
    /// Read this state folder, and ask no server
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_sub(by)
        .unwrap_or(Timestamp::UNIX_EPOCH)
        .max(Timestamp::UNIX_EPOCH)
}

fn parse_time(text: &str) -> Result<Timestamp, String> {
    let now = Timestamp::now();
    let zone = TimeZone::system();
    // A time of day means the last time that the clock showed it.
    let on_the_clock = || {
        let time = format!("{text:0>5}")
            .parse()
            .ok()
            .filter(|_| text.contains(':') && text.len() <= 8)?;
        let today = zone
            .to_timestamp(zone.to_datetime(now).date().to_datetime(time))
            .ok()?;
        Some(if today > now {
            earlier(today, Duration::from_secs(86_400))
        } else {
            today
        })
    };
    let found = text
        .parse()
        .ok()
        .or_else(on_the_clock)
        .or_else(|| Some(earlier(now, parse_duration(text).ok()?)));
    found.ok_or_else(|| {
        "write a time such as 2026-01-31T14:05:00Z or 14:05, or 10m for that long ago".into()
    })
}

impl Diagnose {
    pub async fn run(self) -> anyhow::Result<()> {
        // A split that is further back gets a baseline too.
        let start = |end: Timestamp| {
            let start = earlier(end, self.since);
            self.split
                .filter(|split| *split <= start)
                .map_or(start, |split| earlier(split, self.since))
        };
        let diagnosis = if let Some(folder) = &self.state {
            let unreadable = |error| anyhow!("cannot read the request log: {error}; check -state");
            let is_wanted = |record: &Record| {
                self.model
                    .as_ref()
                    .is_none_or(|model| *model == record.model)
            };
            let last = REQUESTS
                .read(folder, 1, "", is_wanted)
                .map_err(unreadable)?
                .pop();
            if !folder.join("requests.jsonl").exists() && last.is_none() {
                bail!(
                    "{} holds no requests.jsonl; name the server's -state folder",
                    folder.display()
                );
            }
            let since = start(last.unwrap_or_default().timings.received_at);
            let history =
                History::read(folder, since, self.model.as_deref()).map_err(unreadable)?;
            jitllm_journal::diagnose(
                history.requests,
                &history.changes,
                &DiagnosisQuery {
                    model: None,
                    split: self.split,
                },
            )
        } else {
            let query = [
                ("model", self.model.clone()),
                ("since", Some(start(Timestamp::now()).to_string())),
                ("split", self.split.map(|split| split.to_string())),
            ];
            self.connection
                .control_with_query(
                    "diagnose",
                    &query
                        .into_iter()
                        .filter_map(|(name, value)| Some((name, value?)))
                        .collect::<Vec<_>>(),
                )
                .await?
        };
        output::report(self.connection.json, &diagnosis, print)
    }
}

fn cell(value: &Value) -> String {
    match value.as_f64() {
        Some(number) => format!(
            "{number:.*}",
            if number >= 100.0 {
                0
            } else if number >= 10.0 {
                1
            } else {
                2
            }
        ),
        None => value.as_str().unwrap_or_default().into(),
    }
}

fn local_time(time: Timestamp) -> String {
    format!("{:.0}", TimeZone::system().to_datetime(time)).replace('T', " ")
}

fn print(diagnosis: &Diagnosis) {
    let Diagnosis {
        symptom,
        cause,
        model,
        ..
    } = diagnosis;
    let [before, after] = diagnosis.requests;
    let split = diagnosis
        .split
        .map(|split| format!(" {}", local_time(split)))
        .unwrap_or_default();
    output::line(format_args!(
        "model {model}   {before} requests before{split}, {after} after\nsymptom  {symptom}\n\
         cause    {cause}"
    ));
    let titles = |names: [&str; 4]| names.map(String::from);
    if let Some(recovery) = &diagnosis.recovery {
        output::line(format_args!(
            "\nsince {}, which began at {}",
            recovery.cause,
            local_time(recovery.began_at)
        ));
        let rows = recovery.signals.iter().map(|one| {
            [
                one.signal.clone(),
                cell(&one.baseline),
                cell(&one.incident),
                cell(&one.now),
                if one.recovered {
                    "recovered"
                } else {
                    "NOT recovered"
                }
                .into(),
            ]
        });
        output::table(
            "  ",
            [["signal", "baseline", "incident", "now", ""].map(String::from)]
                .into_iter()
                .chain(rows),
        );
    } else if !diagnosis.evidence.is_empty() {
        let mut evidence: Vec<_> = diagnosis.evidence.iter().collect();
        evidence.sort_by_key(|one| one.role);
        let role = |role| match role {
            Role::Cause => "CAUSE",
            Role::Symptom => "symptom",
            Role::RuledOut => "ruled out",
        };
        output::line("");
        let rows = evidence.iter().map(|one| {
            [
                one.signal.clone(),
                cell(&one.before),
                cell(&one.after),
                role(one.role).into(),
            ]
        });
        output::table(
            "  ",
            [titles(["signal", "before", "after", ""])]
                .into_iter()
                .chain(rows),
        );
    }
    if !diagnosis.groups.is_empty() {
        let pair = |[before, after]: [f64; 2]| {
            format!("{} -> {}", cell(&before.into()), cell(&after.into()))
        };
        let rows = diagnosis.groups.iter().map(|group| {
            let counts = [group.requests, group.errors]
                .map(|[before, after]| format!("{before} -> {after}"));
            [
                format!("{} {}", group.by, group.value),
                counts[0].clone(),
                counts[1].clone(),
                pair(group.ttft_p95_ms),
                pair(group.itl_p95_ms),
            ]
        });
        output::line("");
        output::table(
            "  ",
            [["by", "requests", "errors", "ttft ms, p95", "itl ms, p95"].map(String::from)]
                .into_iter()
                .chain(rows),
        );
    }
    output::line(if diagnosis.changes.is_empty() {
        "\nchanged  nothing that the server records"
    } else {
        "\nchanged"
    });
    output::table(
        "  ",
        diagnosis
            .changes
            .iter()
            .map(|change| [local_time(change.at), change.to_string()]),
    );
    output::line(format_args!("next     {}", diagnosis.next));
}
