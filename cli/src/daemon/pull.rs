//! Downloads and converts the models of `-pull`, once.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use jitllm_convert::Quant;

use crate::args::UsageError;
use crate::conversion;

/// The file that a hub source is kept in.
pub fn pulled_path(source: &str, folder: &Path) -> Result<PathBuf, UsageError> {
    let name = jitllm_convert::repository_name(source).ok_or_else(|| {
        UsageError(format!(
            "-pull {source}: write OWNER/REPO or OWNER/REPO/FILE.gguf; for a file, use -load"
        ))
    })?;
    Ok(folder.join(format!("{name}.jlm")))
}

/// Downloads and converts, unless that was done before.
pub fn pull(source: &str, quant: Option<Quant>, path: &Path) -> anyhow::Result<()> {
    let quant = quant.or((!source.ends_with(".gguf")).then_some(Quant::Q8_0));
    // This file records where the model came from. Two owners can have repositories of the same
    // name, and neither may be served as the other.
    let origin_file = path.with_added_extension("source");
    let wanted = format!(
        "{source} {}",
        quant.map_or("unchanged".into(), |quant| quant.to_string())
    );
    if path.exists() {
        return match fs::read_to_string(&origin_file) {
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
    conversion::with_progress(source, path, quant)?;
    Ok(fs::write(origin_file, wanted + "\n")?)
}
