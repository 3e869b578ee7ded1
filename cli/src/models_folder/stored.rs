//! The files that a model has in the folder, whether it is whole or its pull was cut short.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};

use super::{names, source_file};

pub fn model_path(name: &str, folder: &Path) -> PathBuf {
    folder.join(format!("{name}.jlm"))
}

/// The model is the last, so that a removal that fails leaves it listed.
fn all_paths(model: &Path) -> [PathBuf; 4] {
    let [downloads, draft] = jitllm_convert::work_paths(model);
    [downloads, draft, source_file::path(model), model.into()]
}

/// The names of the models, and of the pulls that have not finished.
pub fn all_names(folder: &Path) -> BTreeSet<String> {
    let owner = |path: PathBuf| {
        let (stem, _) = path.file_name()?.to_str()?.rsplit_once(".jlm")?;
        let names = [stem, stem.strip_prefix('.').unwrap_or(stem)];
        let owns = |name: &&str| all_paths(&model_path(name, folder)).contains(&path);
        names.into_iter().find(owns).map(str::to_owned)
    };
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .filter_map(|entry| owner(entry.path()))
        .filter(|name| !model_path(name, folder).is_dir())
        .collect()
}

/// As [`names::choose`], but a model is also found by what it was pulled as. `typed` is only
/// compared and never made into a path, so it cannot leave the folder.
pub fn choose<'a>(
    typed: &str,
    folder: &Path,
    known: impl Iterator<Item = &'a String> + Clone,
) -> Option<&'a String> {
    let Some(source) = jitllm_convert::hub_name(typed) else {
        return names::choose(typed, known);
    };
    let pulled = known.filter(|name| {
        source_file::read_hub_name(&model_path(name, folder))
            .is_some_and(|found| found.eq_ignore_ascii_case(&source.to_string()))
    });
    names::choose(&source.model_id(), pulled.clone()).or_else(|| names::only(pulled))
}

/// Whether another process holds a lock on the file. If not, this one now does, until it closes it.
pub fn is_taken(file: &File) -> bool {
    // Where the file system has no locks, go on without one.
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// Removes a model and all that its pull left.
pub fn remove(name: &str, folder: &Path) -> anyhow::Result<()> {
    let model = model_path(name, folder);
    // A pager holds the model, and a pull holds the source file from its start to its end.
    match remove_unless_taken(&all_paths(&model))? {
        Some(taken) if *taken == model => bail!(
            "{name} is being served; unload it with `jitllm-cli models -unload {name}`, or stop \
             what runs it"
        ),
        Some(_) => bail!("{name} is being pulled or converted; stop that, or wait for it"),
        None => Ok(()),
    }
}

/// A pull that is killed just after it has written the model leaves its downloads.
pub fn remove_leftovers(model: &Path) -> anyhow::Result<()> {
    remove_unless_taken(&jitllm_convert::work_paths(model)).map(drop)
}

/// Removes all the paths, or else removes none and returns one that another process has locked.
fn remove_unless_taken(paths: &[PathBuf]) -> anyhow::Result<Option<&PathBuf>> {
    let mut locks = Vec::new();
    // Opening a pipe would block.
    for path in paths.iter().filter(|path| path.is_file() || path.is_dir()) {
        let file = File::open(path).map_err(|error| cannot_remove(path, error))?;
        if is_taken(&file) {
            return Ok(Some(path));
        }
        locks.push(file);
    }
    paths.iter().try_for_each(|path| remove_path(path))?;
    Ok(None)
}

/// Of a link, only the link is removed.
pub fn remove_path(path: &Path) -> anyhow::Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    };
    removed.map_err(|error| cannot_remove(path, error))
}

fn cannot_remove(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot remove {}: {error}; check its permissions, and its folder's",
        path.display()
    )
}
