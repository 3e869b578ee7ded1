//! The folder in which all three programs keep models, and the file that a name stands for.

pub mod names;
pub mod pull;
pub mod source_file;
pub mod stored;

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use clap::Args;
use jitllm_container::ModelFile;
use jitllm_gateway::model_files;
use jitllm_sys::host::xdg_folder;

use crate::args;

pub fn default() -> PathBuf {
    xdg_folder("XDG_DATA_HOME", ".local/share").join("models")
}

#[derive(Args)]
pub struct ModelsFlag {
    /// The folder of the models that have names [default: $JITLLM_MODELS, or
    /// $XDG_DATA_HOME/jitllm/models]
    #[arg(long, value_name = "DIR")]
    models: Option<PathBuf>,
}

impl ModelsFlag {
    pub fn folder(&self) -> PathBuf {
        let variable = std::env::var_os(args::variable("models")).filter(|path| !path.is_empty());
        let given = self.models.clone().or(variable.map(PathBuf::from));
        given.unwrap_or_else(default)
    }

    /// The file for a verb's argument. A file at that very path wins over a name.
    pub fn find(&self, model: &Path) -> anyhow::Result<PathBuf> {
        let folder = self.folder();
        let by_name = || find_by_name(model, &folder);
        match model.try_exists() {
            Ok(false) => by_name().ok_or_else(|| anyhow!(not_found(model, &folder))),
            // A checkpoint's folder often has the name of the model that was made from it.
            Ok(true) if model.is_dir() => Ok(by_name().unwrap_or_else(|| model.into())),
            // Whatever is wrong with it, opening it will say.
            _ => Ok(model.into()),
        }
    }
}

fn find_by_name(typed: &Path, folder: &Path) -> Option<PathBuf> {
    let mut files = model_files(folder);
    let name = stored::choose(typed.to_str()?, folder, files.keys())?.clone();
    files.remove(&name)
}

fn not_found(typed: &Path, folder: &Path) -> String {
    let known = names::list(model_files(folder).keys());
    let fix = match typed.to_str().and_then(jitllm_convert::hub_name) {
        Some(name) => format!("get it with `jitllm pull {name}`"),
        None => "get a model with `jitllm pull OWNER/REPO` or `jitllm convert SRC DST.jlm`".into(),
    };
    format!(
        "{}: no such file, here or in {}, which has {known}; {fix}",
        typed.display(),
        folder.display()
    )
}

/// The file for a flag of the server. A bare name is looked for in the models folder first, since
/// that is what the name means in requests.
pub fn resolve(name: &Path, folder: &Path) -> Result<PathBuf, String> {
    let stored = folder.join(name);
    let suffixed = folder.join(name).with_added_extension("jlm");
    let is_bare = name.components().count() == 1;
    let places = if is_bare {
        [&stored, &suffixed, name]
    } else {
        [name, &stored, &suffixed]
    };
    let path = places
        .into_iter()
        .find(|path| path.is_file())
        .map(Path::to_owned)
        .or_else(|| find_by_name(name, folder))
        .ok_or_else(|| not_found(name, folder))?;
    ModelFile::open(&path).map_err(|error| error.to_string())?;
    Ok(path)
}
