//! Safetensors headers, and the index of a sharded checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use jitllm_container::WeightType;
use serde::Deserialize;

use crate::Error;
use crate::config::json::{self, Json};
use crate::input::Input;
use crate::tensors::{SourceTensor, SourceTensors};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// The files in `folder` that hold weights.
pub(crate) fn shard_names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    if folder.join(SINGLE_FILE).exists() {
        return Ok([SINGLE_FILE.into()].into());
    }
    if !folder.join(INDEX).exists() {
        let cause = format!("it has neither {SINGLE_FILE} nor {INDEX}");
        return Err(Error::refused(
            folder,
            cause,
            "download the weights, or save them as safetensors",
        ));
    }
    let index = Json::read(&folder.join(INDEX))?;
    let names: BTreeSet<_> = index
        .require::<BTreeMap<String, String>>("weight_map")?
        .into_values()
        .collect();
    match names.iter().find(|name| {
        name.contains(|c: char| c == '/' || c.is_control()) || !name.ends_with(".safetensors")
    }) {
        Some(name) => Err(Error::damaged(
            &index.path,
            format!("{name:?} is not a safetensors file in the same folder"),
        )),
        None => Ok(names),
    }
}

pub(super) fn add_tensors(path: &Path, tensors: &mut SourceTensors) -> Result<(), Error> {
    if !path.exists() {
        return Err(Error::refused(
            path,
            "this part of the checkpoint is missing",
            "download it into the same folder",
        ));
    }
    let input = Rc::new(Input::open(path)?);
    let mut header_len = [0; 8];
    input.check_holds(0, 8)?;
    input.read_into(0, &mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    let header = Json {
        path: path.to_owned(),
        fields: json::parse_small(path, &input.read_metadata(8, header_len)?)?,
    };
    // What is of no use may have any type, as BERT's integer positions do.
    for (name, entry) in header.fields.iter().filter(|(name, _)| {
        *name != "__metadata__" && crate::family::rules::plain_name(name).is_some()
    }) {
        let Entry {
            dtype,
            shape,
            data_offsets: [start, end],
        } = Entry::deserialize(entry)
            .map_err(|e| Error::damaged(path, format!("tensor {name:?} is not understood: {e}")))?;
        let ty = match dtype.as_str() {
            "F32" => WeightType::F32,
            "F16" => WeightType::F16,
            "BF16" => WeightType::BF16,
            _ => {
                let cause = format!("weight type {dtype:?}, of tensor {name:?}, is not supported");
                return Err(Error::refused(
                    path,
                    cause,
                    "use a checkpoint in F32, F16 or BF16",
                ));
            }
        };
        let tensor = SourceTensor::new(
            name.clone(),
            &input,
            start.saturating_add(8 + header_len),
            ty,
            shape,
        )?;
        if end.checked_sub(start) != Some(tensor.bytes) {
            return Err(tensor.damaged("has a size that does not match its shape"));
        }
        tensor.add_to(tensors)?;
    }
    Ok(())
}
