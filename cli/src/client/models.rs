//! `models` and `devices`: what is loaded, and where.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use clap::Args;
use jitllm_gateway::api::{Canary, Change, Devices, ListedAlias, LoadedModel, Models, StoredModel};
use jitllm_sys::units::size;
use serde_json::{Map, Value, json};

use super::connection::Connection;
use crate::args::UsageError;
use crate::flags::GivenFlags;
use crate::model_flags::{ModelFlags, PATH_FLAGS};
use crate::output;

pub fn blocks(model: &LoadedModel) -> String {
    model.blocks.describe(&model.cpu_tier, model.threads)
}

#[derive(Args)]
pub struct Manage {
    /// Load a model now: a path, a name under the server's -models, or an id of its config file
    #[arg(long, value_name = "FILE", group = "action")]
    load: Option<PathBuf>,
    /// The id for -load [default: the file's stem]
    #[arg(long, requires = "load")]
    id: Option<String>,
    /// Free a model's memory once its running requests have ended. Its next request loads it again
    #[arg(long, value_name = "ID", group = "action")]
    unload: Option<String>,
    /// Refuse new requests for a model, now and after restarts
    #[arg(long, value_name = "ID", group = "action")]
    disable: Option<String>,
    /// Take them again
    #[arg(long, value_name = "ID", group = "action")]
    enable: Option<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    flags: GivenFlags<ModelFlags>,
}

/// The server has another working folder, so a path that exists here is sent whole.
fn for_server(value: &OsStr, is_path: bool) -> Value {
    let whole = std::path::absolute(value).ok().filter(|_| is_path);
    whole
        .as_deref()
        .unwrap_or(Path::new(value))
        .to_string_lossy()
        .into()
}

impl Manage {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self {
            load,
            id,
            unload,
            disable,
            enable,
            connection,
            flags,
        } = self;
        let by_id = [("unload", unload), ("disable", disable), ("enable", enable)];
        let (action, body) = if let Some(file) = load {
            let flag = |(name, values): (&String, &Vec<_>)| {
                Some((
                    name.clone(),
                    for_server(
                        OsStr::new(values.last()?),
                        PATH_FLAGS.contains(&name.as_str()),
                    ),
                ))
            };
            let flags: Map<_, _> = flags.0.iter().filter_map(flag).collect();
            (
                "load",
                json!({"file": for_server(file.as_os_str(), file.is_file()), "id": id, "flags": flags}),
            )
        } else if let Some(name) = flags.0.keys().next() {
            return Err(UsageError(format!(
                "-{name} is for -load; give one, or leave -{name} out"
            ))
            .into());
        } else if let Some((action, id)) = by_id.into_iter().find(|(_, id)| id.is_some()) {
            (action, json!({"id": id}))
        } else {
            return output::report(
                connection.json,
                &connection.control("models", None).await?,
                print,
            );
        };
        let done: Change = connection
            .change(&format!("models/{action}"), &body)
            .await?;
        output::report(connection.json, &done, |done| {
            output::line(format_args!("{} {}", done.change, done.name))
        })
    }
}

fn print(
    Models {
        loaded,
        on_disk,
        aliases,
    }: &Models,
) {
    let describe_loaded = |model: &LoadedModel| {
        let revision = model
            .revision
            .as_ref()
            .map(|label| format!("revision {label}"));
        let notes: Vec<_> = revision
            .into_iter()
            .chain(model.pinned.then(|| "pinned".into()))
            .collect();
        [
            model.id.clone(),
            model.architecture.clone(),
            format!("context {}", model.context),
            blocks(model),
            notes.join(", "),
        ]
    };
    let describe_stored = |model: &StoredModel| {
        let context = model
            .context
            .map(|context| format!("context {context}"))
            .unwrap_or_default();
        let note = model
            .disabled
            .then(|| "disabled".into())
            .or(model.problem.clone())
            .unwrap_or_default();
        [
            model.id.clone(),
            model.architecture.clone().unwrap_or_default(),
            context,
            size(model.file_bytes),
            note,
        ]
    };
    let describe_alias = |ListedAlias {
                              alias,
                              model,
                              canaries,
                          }: &ListedAlias| {
        let share = |Canary { model, share }: &Canary| {
            format!("{}% to {model}", (share * 1e4).round() / 1e2)
        };
        [
            alias.clone(),
            model.clone(),
            canaries.iter().map(share).collect::<Vec<_>>().join(", "),
        ]
    };
    output::line(format_args!("loaded ({})", loaded.len()));
    output::table("  ", loaded.iter().map(describe_loaded));
    for model in loaded {
        model
            .problem
            .iter()
            .chain(&model.blocks.placement_note)
            .for_each(|note| output::line(format_args!("  {}: {note}", model.id)));
    }
    output::line(format_args!("on disk ({})", on_disk.len()));
    output::table("  ", on_disk.iter().map(describe_stored));
    if !aliases.is_empty() {
        output::line(format_args!("aliases ({})", aliases.len()));
        output::table("  ", aliases.iter().map(describe_alias));
    }
}

#[derive(Args)]
pub struct ListDevices {
    #[command(flatten)]
    connection: Connection,
}

impl ListDevices {
    pub async fn run(self) -> anyhow::Result<()> {
        output::report(
            self.connection.json,
            &self.connection.control::<Devices>("devices", None).await?,
            |all| {
                output::table(
                    "",
                    all.devices.iter().map(|device| {
                        [
                            device.id.clone(),
                            device.name.clone(),
                            format!(
                                "{} free of {}",
                                size(device.free_bytes),
                                size(device.total_bytes)
                            ),
                            device
                                .kind
                                .zip(device.held_bytes.zip(device.budget_bytes))
                                .map_or_else(String::new, |(kind, (held, budget))| {
                                    format!(
                                        "{kind}; models hold {} of a {} budget",
                                        size(held),
                                        size(budget)
                                    )
                                }),
                        ]
                    }),
                );
                output::line(format_args!("spendable {}", size(all.spendable_bytes)));
                all.problem.iter().for_each(output::line);
            },
        )
    }
}
