//! What the converter's tests share.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use jitllm_container::layout::{PANEL_ROWS, panel_bytes, unpack_row};
use jitllm_container::{Layout, ModelFile, WeightType};
use jitllm_convert::{Error, Quant, Report};
use jitllm_testkit::{Gguf, TinyModel};
use serde_json::Value;
use tempfile::TempDir;

pub fn small() -> TinyModel {
    TinyModel {
        layers: 2,
        ..TinyModel::stories260k()
    }
}

/// A folder for sources, with an empty one inside it for the output.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::with_prefix("modèle à ").unwrap());
        fs::create_dir(scratch.path("out")).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn destination(&self) -> PathBuf {
        self.path("out/model.jlm")
    }

    pub fn outputs(&self) -> Vec<String> {
        self.path("out")
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    pub fn gguf(&self, gguf: &Gguf) -> PathBuf {
        gguf.write(&self.path("model.gguf"));
        self.path("model.gguf")
    }

    pub fn checkpoint(&self, model: &TinyModel) -> PathBuf {
        model.write_checkpoint(&self.path("tiny"));
        self.path("tiny")
    }

    pub fn family(&self, name: &str) -> PathBuf {
        jitllm_testkit::copy_family(name, &self.path(name));
        self.path(name)
    }

    pub fn try_convert(&self, source: &Path, quant: Option<Quant>) -> Result<Report, Error> {
        jitllm_convert::convert(source.to_str().unwrap(), &self.destination(), quant, &())
    }

    pub fn convert(&self, source: &Path) -> ModelFile {
        self.try_convert(source, None).unwrap();
        self.output()
    }

    pub fn output(&self) -> ModelFile {
        ModelFile::open(&self.destination()).unwrap()
    }

    /// The conversion must fail with a one-line message that names the source, and leave nothing.
    #[track_caller]
    pub fn assert_refused(&self, source: &Path, cause: &str) {
        let before = self.outputs();
        let message = self.try_convert(source, None).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains('\n'),
            "{message}"
        );
        assert!(
            message.starts_with(self.0.path().to_str().unwrap()),
            "{message}"
        );
        assert_eq!(self.outputs(), before);
    }
}

/// Every tensor's type and bytes, as GGUF would store them.
pub fn unpack(file: &ModelFile) -> BTreeMap<String, (WeightType, Vec<u8>)> {
    let pages: Vec<_> = (0..file.pages().len())
        .map(|page| file.read_page(page).unwrap())
        .collect();
    let mut tensors = BTreeMap::new();
    for tensor in file.tensors() {
        let plan = &tensor.plan;
        let mut bytes = Vec::new();
        let mut row = vec![0; plan.ty.row_bytes(plan.cols)];
        for extent in &tensor.extents {
            let stored = &pages[extent.page][extent.offset..];
            for index in 0..extent.rows {
                match plan.layout {
                    Layout::Vector => row.copy_from_slice(&stored[..plan.cols * 4]),
                    Layout::Panel16 => {
                        let panel = &stored[index / PANEL_ROWS * panel_bytes(plan.ty, plan.cols)..];
                        unpack_row(plan.ty, panel, index % PANEL_ROWS, &mut row);
                    }
                }
                bytes.extend(&row);
            }
        }
        tensors.insert(plan.name.clone(), (plan.ty, bytes));
    }
    tensors
}

/// Sets the top-level keys of a JSON file.
pub fn patch(path: &Path, changes: Value) {
    let mut json: Value = serde_json::from_slice(&fs::read(path).unwrap_or(b"{}".into())).unwrap();
    json.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
}

/// Rewrites the header of a safetensors file.
pub fn edit_header(from: &Path, to: &Path, edit: impl FnOnce(&mut serde_json::Map<String, Value>)) {
    let bytes = fs::read(from).unwrap();
    let (len, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header);
    let header = serde_json::to_vec(&header).unwrap();
    fs::write(
        to,
        [&(header.len() as u64).to_le_bytes()[..], &header, data].concat(),
    )
    .unwrap();
}

/// Moves the second layer to a shard of its own.
pub fn shard(folder: &Path) {
    let whole = folder.join("model.safetensors");
    let mut weight_map = serde_json::Map::new();
    for (file, second) in [("first.safetensors", false), ("second.safetensors", true)] {
        edit_header(&whole, &folder.join(file), |header| {
            header.retain(|name, _| name.contains("layers.1.") == second);
            weight_map.extend(header.keys().map(|name| (name.clone(), file.into())));
        });
    }
    fs::remove_file(whole).unwrap();
    patch(
        &folder.join("model.safetensors.index.json"),
        serde_json::json!({"weight_map": weight_map}),
    );
}
