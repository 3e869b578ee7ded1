//! `jitllm-cli diagnose` says why latency has changed, from a server or from its state folder.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use jitllm_journal::{Diagnosis, DiagnosisQuery, Scope};
use jitllm_sys::units::parse_duration;

use super::connection::Connection;
use super::evidence;
use super::stored_log::{earlier, last_arrival, unreadable};
use crate::output::{self, local_time};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub struct Diagnose {
    /// Only this model [default: the one that has fared worst]
    #[arg(long, value_name = "ID")]
    model: Option<String>,
    /// Only the requests of this API key
    #[arg(long, value_name = "LABEL")]
    key: Option<String>,
    /// Only the requests to this route, such as /v1/messages
    #[arg(long)]
    route: Option<String>,
    /// Only the requests that this revision served
    #[arg(long, value_name = "LABEL")]
    revision: Option<String>,
    /// Only the requests that this worker served, such as worker-1
    #[arg(long, value_name = "NAME")]
    worker: Option<String>,
    /// Exit with 1 while an incident lasts
    #[arg(long)]
    check: bool,
    /// How far to look back; with -state, from the log's last request [default: 1h, and a day for
    /// what began earlier]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Where the baseline ends: RFC 3339, 14:05, or 10m (ago) [default: where the rise began]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    split: Option<Timestamp>,
    /// Read this state folder, and ask no server
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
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
        let filter = Scope {
            key: self.key.clone(),
            model: self.model.clone(),
            revision: self.revision.clone(),
            route: self.route.clone(),
            worker: self.worker.clone(),
        };
        let diagnosis: Diagnosis = if let Some(folder) = &self.state {
            let now = last_arrival(folder, &filter)?;
            let query = DiagnosisQuery {
                filter,
                since: self.start(now),
                split: self.split,
                now,
            };
            query.answer(folder).map_err(unreadable)?
        } else {
            let times = [
                ("since", self.start(Timestamp::now())),
                ("split", self.split),
            ];
            let times = times.into_iter();
            let query: Vec<_> = times
                .filter_map(|(name, time)| Some((name, time?.to_string())))
                .chain(filter.values().map(|(name, value)| (name, value.into())))
                .collect();
            let asking = self.connection.control_with_query("diagnose", &query);
            asking.await?
        };
        output::report(self.connection.json, &diagnosis, print)?;
        if self.check && diagnosis.ongoing {
            bail!("there is an incident: {}", diagnosis.why());
        }
        Ok(())
    }

    /// A split that is further back gets a baseline too.
    fn start(&self, end: Timestamp) -> Option<Timestamp> {
        let length = self.since.or(self.split.map(|_| HOUR))?;
        let start = earlier(end, length);
        let early_split = self.split.filter(|split| *split <= start);
        Some(early_split.map_or(start, |split| earlier(split, length)))
    }
}

fn print_verdict(diagnosis: &Diagnosis) {
    let Diagnosis { symptom, rise, .. } = diagnosis;
    output::line(format!("symptom  {symptom}   {rise}").trim_end());
    if let Some(began) = diagnosis.split.filter(|_| diagnosis.is_incident()) {
        let how = diagnosis.how_it_began();
        output::line(format_args!("since    {}, {how}", local_time(began)));
        output::line(format_args!("for      {}", diagnosis.for_whom()));
    }
    output::line(format_args!("cause    {}", diagnosis.why()));
    output::line(format_args!("next     {}", diagnosis.next));
}

fn print(diagnosis: &Diagnosis) {
    print_verdict(diagnosis);
    let [before, after] = diagnosis.requests;
    let split = diagnosis
        .split
        .map(|split| format!(" {}", local_time(split)))
        .unwrap_or_default();
    let model = &diagnosis.model;
    output::line(format_args!(
        "\nmodel {model}   {before} requests before{split}, {after} after"
    ));
    if let Some(recovery) = &diagnosis.recovery {
        output::line(format_args!(
            "\nsince {}, which began at {}",
            recovery.cause,
            local_time(recovery.began_at)
        ));
        evidence::print_recovery(recovery);
    } else if !diagnosis.evidence.is_empty() {
        output::line("");
        evidence::print_signals(&diagnosis.evidence, ["before", "after"]);
    }
    if !diagnosis.groups.is_empty() {
        output::line("");
        evidence::print_groups(&diagnosis.groups);
    }
    output::line(if diagnosis.changes.is_empty() {
        "\nchanged  nothing that the server records"
    } else {
        "\nchanged"
    });
    let changes = diagnosis.changes.iter();
    output::table(
        "  ",
        changes.map(|change| [local_time(change.at), change.to_string()]),
    );
}
