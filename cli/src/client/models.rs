//! `jitllm-cli models` lists the models, or loads, unloads, disables or enables one.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use clap::Args;
use jitllm_api::{
    Canary, ListedAlias, LoadRequest, LoadedModel, ModelChange, ModelName, ModelRequest, Models,
    StoredModel,
};
use jitllm_sys::units::size;
use serde_json::Map;

use super::connection::Connection;
use crate::args::UsageError;
use crate::flags::GivenFlags;
use crate::model_flags::{ModelFlags, PATH_FLAGS};
use crate::output;

pub fn describe_layers(model: &LoadedModel) -> String {
    model.layers.describe(&model.cpu_tier, model.threads)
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
fn for_server(value: &OsStr, is_path: bool) -> String {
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
        let done: ModelChange = if let Some(file) = load {
            let mut sent_flags = Map::new();
            for (name, values) in &flags.0 {
                if let Some(value) = values.last() {
                    let is_path = PATH_FLAGS.contains(&name.as_str())
                        || name == "draft" && std::path::Path::new(value).is_file();
                    sent_flags.insert(name.clone(), for_server(OsStr::new(value), is_path).into());
                }
            }
            let request = LoadRequest {
                file: for_server(file.as_os_str(), file.is_file()),
                id,
                flags: sent_flags,
            };
            connection.change("models/load", &request).await?
        } else if let Some(name) = flags.0.keys().next() {
            return Err(UsageError(format!(
                "-{name} is for -load; give one, or leave -{name} out"
            ))
            .into());
        } else if let Some((action, Some(id))) = by_id.into_iter().find(|(_, id)| id.is_some()) {
            let request = ModelRequest { id: ModelName(id) };
            connection
                .change(&format!("models/{action}"), &request)
                .await?
        } else {
            return output::report(
                connection.json,
                &connection.control("models", None).await?,
                print,
            );
        };

        output::report(connection.json, &done, |done| {
            output::line(format_args!("{} {}", done.change, done.name))
        })
    }
}

fn print(models: &Models) {
    let Models {
        loaded,
        on_disk,
        aliases,
    } = models;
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
            describe_layers(model),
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
    let describe_alias = |listed: &ListedAlias| {
        let ListedAlias {
            alias,
            model,
            canaries,
        } = listed;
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
        for note in model.problem.iter().chain(&model.layers.placement_note) {
            output::line(format_args!("  {}: {note}", model.id));
        }
    }
    output::line(format_args!("on disk ({})", on_disk.len()));
    output::table("  ", on_disk.iter().map(describe_stored));
    if !aliases.is_empty() {
        output::line(format_args!("aliases ({})", aliases.len()));
        output::table("  ", aliases.iter().map(describe_alias));
    }
}
