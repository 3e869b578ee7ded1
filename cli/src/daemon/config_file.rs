//! Reads the TOML file of `-config` into unparsed flags, for the server and for each model.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use crate::flags::Flags;
use crate::model_flags::PATH_FLAGS;

const LIST_KEYS: [&str; 8] = [
    "load",
    "pull",
    "aliases",
    "api-key",
    "api-key-file",
    "allow-origin",
    "allow-host",
    "allow-image-host",
];

/// Keys that people are likely to guess, and the keys that they mean.
const COMMON_MISTAKES: [(&str, &str); 15] = [
    ("cache-type-k", "kv-type"),
    ("cache-type-v", "kv-type"),
    ("kv-cache-dtype", "kv-type"),
    ("model-draft", "draft"),
    ("draft-max", "draft-tokens"),
    ("device", "devices"),
    ("n-gpu-layers", "gpu-layers"),
    ("cpu-moe", "cpu-experts"),
    ("n-cpu-moe", "cpu-experts"),
    ("template", "chat-template"),
    ("context", "max-seq"),
    ("budget", "maxmem"),
    ("alias", "aliases"),
    ("path", "file"),
    ("model", "models"),
];

#[derive(Default)]
pub struct ConfigFile {
    pub flags: Flags,
    pub models: BTreeMap<String, ModelTable>,
}

#[derive(Default)]
pub struct ModelTable {
    pub file: Option<PathBuf>,
    pub aliases: Vec<String>,
    /// An alias of another model, and the share of its requests that come here.
    pub canary: Option<(String, f64)>,
    pub flags: Flags,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self, String> {
        let text = crate::text_file::read(path)?;
        let text = text.trim_start_matches('\u{feff}');
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let line = text
                .bytes()
                .take(error.span().map_or(0, |span| span.start))
                .filter(|byte| *byte == b'\n')
                .count();
            format!(
                "line {} is not TOML: {}; correct it, and put text and sizes in quotes",
                line + 1,
                error.message()
            )
        })?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut models = BTreeMap::new();
        if table.get("models").is_some_and(Value::is_table)
            && let Some(Value::Table(tables)) = table.remove("models")
        {
            for (id, table) in tables {
                let read = ModelTable::read(table, folder)
                    .map_err(|why| format!("[models.{id}]: {why}"))?;
                models.insert(id, read);
            }
        }
        let mut flags = read_flags(table, folder)?;
        // TOML cannot have `models` as a folder and as tables at once.
        if let Some(dir) = flags.remove("models-dir") {
            flags.insert("models".into(), dir);
        }
        if flags.contains_key("config") {
            return Err("`config` cannot name another file; remove it".into());
        }
        Ok(Self { flags, models })
    }
}

impl ModelTable {
    fn read(table: Value, folder: &Path) -> Result<Self, String> {
        let Value::Table(table) = table else {
            return Err("it must be a table; write [models.ID] above its keys".into());
        };
        let mut flags = read_flags(table, folder)?;
        let mut take = |name: &str| flags.remove(name).unwrap_or_default().into_iter();
        let text = |value: OsString| value.to_string_lossy().into_owned();
        let file = take("file").next().map(PathBuf::from);
        let aliases = take("aliases").map(text).collect();
        let canary = match (take("canary-of").next(), take("canary-share").next()) {
            (None, None) => None,
            (Some(alias), Some(share)) => Some((text(alias), read_share(&text(share))?)),
            _ => {
                return Err(
                    "a canary needs both `canary-of` and `canary-share`; add the other".into(),
                );
            }
        };
        Ok(Self {
            file,
            aliases,
            canary,
            flags,
        })
    }
}

fn read_share(text: &str) -> Result<f64, String> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent
            .trim_end()
            .parse()
            .map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let share = share.ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| format!("`canary-share` is {text}; write a share such as 0.1 or \"10%\""))
}

fn read_flags(table: Table, folder: &Path) -> Result<Flags, String> {
    let mut flags = Flags::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        if let Some((_, meant)) = COMMON_MISTAKES.iter().find(|(word, _)| *word == name) {
            return Err(format!("there is no key `{key}`; write `{meant}`"));
        }
        let values = match value {
            Value::Array(values) if LIST_KEYS.contains(&name.as_str()) => values,
            value => vec![value],
        };
        let text = |value| match value {
            Value::String(text) => Ok(resolve_path(&name, text, folder)),
            Value::Integer(number) => Ok(number.to_string().into()),
            Value::Float(number) => Ok(number.to_string().into()),
            Value::Boolean(switch) => Ok(switch.to_string().into()),
            other => Err(format!(
                "`{key}` holds a TOML {}; give it one value, and put an id that has a dot in \
                 quotes",
                other.type_str()
            )),
        };
        let values = values.into_iter().map(text).collect::<Result<_, _>>()?;
        if flags.insert(name.clone(), values).is_some() {
            return Err(format!("`{name}` is there in two spellings; remove one"));
        }
    }
    Ok(flags)
}

/// A path is relative to the config file, so that its folder can be checked out anywhere.
fn resolve_path(name: &str, text: String, folder: &Path) -> OsString {
    let path = folder.join(&text);
    let is_path = match name {
        // A value that is not a path is the name of a model under -models.
        "file" | "load" | "draft" => text.contains('/') || path.is_file(),
        "pager" => !text.starts_with('@'),
        "models" | "models-dir" | "state" | "api-key-file" | "admin-key-file" => true,
        _ => PATH_FLAGS.contains(&name),
    };
    if is_path { path.into() } else { text.into() }
}
