//! Finds the files that `-load` and `-pull` stand for.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use jitllm_container::ModelFile;
use jitllm_convert::Quant;

use crate::args::Usage;
use crate::local::convert;

fn xdg_folder(variable: &str, under_home: &str) -> PathBuf {
    let named = std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|folder| folder.is_absolute());
    named
        .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(under_home))
        .join("jitllm")
}

pub fn default_models_folder() -> PathBuf {
    xdg_folder("XDG_DATA_HOME", ".local/share").join("models")
}

pub fn default_state_folder() -> PathBuf {
    xdg_folder("XDG_STATE_HOME", ".local/state")
}

/// A bare name is looked for in the models folder first, since that is what the name means in requests.
pub fn resolve(name: &Path, folder: &Path) -> Result<PathBuf, String> {
    let stored = folder.join(name);
    let suffixed = folder.join(name).with_added_extension("jlm");
    let is_bare = name.components().count() == 1;
    let places = if is_bare {
        [&stored, &suffixed, name]
    } else {
        [name, &stored, &suffixed]
    };
    let Some(path) = places.into_iter().find(|path| path.is_file()) else {
        let name = name.display();
        let folder = folder.display();
        return Err(format!(
            "{name}: no such file, here or in {folder}; make a .jlm with `jitllm convert SRC DST.jlm`"
        ));
    };
    ModelFile::open(path).map_err(|error| error.to_string())?;
    Ok(path.to_owned())
}

/// The file that a hub source is kept in.
pub fn pulled_path(source: &str, folder: &Path) -> Result<PathBuf, Usage> {
    let name = jitllm_convert::repository_name(source).ok_or_else(|| {
        Usage(format!(
            "-pull {source}: write OWNER/REPO or OWNER/REPO/FILE.gguf; for a file, use -load"
        ))
    })?;
    Ok(folder.join(format!("{name}.jlm")))
}

/// Downloads and converts, unless that was done before.
pub fn pull(source: &str, quant: Option<Quant>, path: &Path) -> anyhow::Result<()> {
    let quant = quant.or((!source.ends_with(".gguf")).then_some(Quant::Q8_0));
    // Two owners can have repositories of one name, and neither may be served as the other.
    let record = path.with_added_extension("source");
    let wanted = format!(
        "{source} {}",
        quant.map_or("unchanged".into(), |quant| quant.to_string())
    );
    if path.exists() {
        return match fs::read_to_string(&record) {
            Ok(found) if !found.trim().eq_ignore_ascii_case(&wanted) => {
                bail!(
                    "{} holds {}, not {wanted}; rename or remove it, or use another -models",
                    path.display(),
                    found.trim()
                )
            }
            _ => Ok(()),
        };
    }
    let folder = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map_err(|error| {
        anyhow!(
            "cannot create {}: {error}; use another -models",
            folder.display()
        )
    })?;
    convert::with_progress(source, path, quant)?;
    Ok(fs::write(record, wanted + "\n")?)
}
