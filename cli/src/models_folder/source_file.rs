//! `NAME.jlm.source` records where a pulled model came from. Two owners can have repositories of
//! the same name, and neither may be taken for the other.

use std::fs;
use std::path::{Path, PathBuf};

use jitllm_convert::{HubName, Quant};

pub fn path(model: &Path) -> PathBuf {
    model.with_added_extension("source")
}

/// The hub name, and what a checkpoint's floats became.
pub fn record(name: &HubName, quant: Option<Quant>) -> String {
    match quant.or((!name.is_specific()).then_some(Quant::Q8_0)) {
        Some(quant) => format!("{name} {quant}"),
        None => format!("{name} unchanged"),
    }
}

pub fn read_record(model: &Path) -> Option<String> {
    let text = fs::read_to_string(path(model)).ok()?;
    Some(text.trim().to_owned())
}

pub fn read_hub_name(model: &Path) -> Option<String> {
    Some(read_record(model)?.rsplit_once(' ')?.0.to_owned())
}
