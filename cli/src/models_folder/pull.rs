//! Downloads and converts a model into the folder, once, for `jitllm pull` and `serve -pull`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{anyhow, bail};
use jitllm_convert::{HubName, HubSettings, Quant, Report};

use super::{source_file, stored};
use crate::conversion;

pub fn parse_source(typed: &str) -> Result<HubName, String> {
    jitllm_convert::hub_name(typed).ok_or_else(|| {
        let fix = if Path::new(typed).exists() {
            "for a file of your own, use `jitllm convert` or -load"
        } else if typed.contains("://") {
            "use a model's page on Hugging Face, or set HF_ENDPOINT to this hub"
        } else {
            "models come from Hugging Face, where each name has an owner"
        };
        format!("write OWNER/REPO[:QUANT][@REVISION] or OWNER/REPO/FILE.gguf; {fix}")
    })
}

/// `None` if there is a file at `path` already, and no record says that it is another model.
pub fn pull(name: &HubName, quant: Option<Quant>, path: &Path) -> anyhow::Result<Option<Report>> {
    let record = source_file::record(name, quant);
    if path.exists() {
        return match source_file::read_record(path) {
            Some(found) if !found.eq_ignore_ascii_case(&record) => bail!(
                "{} holds {found}, not {record}; remove it with `jitllm rm`, or use \
                 `jitllm pull` with another -id or -models",
                path.display()
            ),
            _ => Ok(None),
        };
    }
    // The record comes first, so that no kill can leave a model without one.
    let _lock = write_record(path, &record)?;
    let hub = HubSettings::from_environment();
    let report = conversion::with_progress(|progress| {
        jitllm_convert::pull(name, path, quant, progress, &hub)
    });
    let can_resume = jitllm_convert::work_paths(path)
        .iter()
        .any(|path| path.exists());
    if report.is_err() && !can_resume && !path.exists() {
        stored::remove_path(&source_file::path(path))?;
    }
    report.map(Some)
}

/// Returns the record's file, whose lock keeps other pulls and `rm` away.
fn write_record(model: &Path, record: &str) -> anyhow::Result<File> {
    let folder = model.parent().unwrap_or(Path::new("."));
    let unwritable = |error| {
        anyhow!(
            "cannot write in {}: {error}; use another -models",
            folder.display()
        )
    };
    fs::create_dir_all(folder).map_err(unwritable)?;
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(source_file::path(model))
        .map_err(unwritable)?;
    if stored::is_taken(&file) {
        bail!(
            "{} is already being pulled; wait for that to finish",
            model.display()
        );
    }
    file.set_len(0)
        .and_then(|()| writeln!(file, "{record}"))
        .map_err(unwritable)?;
    Ok(file)
}
