//! The `list` verb, which describes the models in the models folder.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::bail;
use clap::Args;
use jiff::Timestamp;
use jitllm_container::ModelFile;
use jitllm_sys::units::size;
use serde::Serialize;

use crate::models_folder::{ModelsFlag, source_file, stored};
use crate::output;

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    models: ModelsFlag,
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    folder: String,
    models: Vec<Model>,
    /// The names of pulls that are under way, or were cut short.
    unfinished: Vec<String>,
}

#[derive(Serialize)]
struct Model {
    name: String,
    file: String,
    file_bytes: u64,
    modified: Option<Timestamp>,
    source: Option<String>,
    architecture: Option<String>,
    /// The type that most of its bytes have.
    weight_type: Option<String>,
    problem: Option<String>,
}

fn main_weight_type(file: &ModelFile) -> Option<String> {
    let mut bytes = BTreeMap::new();
    for tensor in file.tensors() {
        *bytes.entry(tensor.plan.ty).or_insert(0) += tensor.bytes();
    }
    let (ty, _) = bytes.into_iter().max_by_key(|(_, bytes)| *bytes)?;
    Some(ty.to_string())
}

impl Model {
    fn read(name: String, path: &Path) -> Self {
        let metadata = path.metadata().ok();
        let opened = ModelFile::open(path);
        let file = opened.as_ref().ok();
        Self {
            name,
            file: path.display().to_string(),
            file_bytes: metadata.as_ref().map_or(0, |found| found.len()),
            modified: metadata.and_then(|found| found.modified().ok()?.try_into().ok()),
            source: source_file::read_hub_name(path),
            architecture: file.map(|file| file.spec().architecture.clone()),
            weight_type: file.and_then(main_weight_type),
            problem: opened.as_ref().err().map(ToString::to_string),
        }
    }

    fn row(&self) -> [String; 6] {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        [
            self.name.clone(),
            or_dash(self.architecture.clone()),
            or_dash(self.weight_type.clone()),
            size(self.file_bytes),
            or_dash(self.modified.map(output::local_time)),
            or_dash(self.source.clone()),
        ]
    }
}

impl List {
    pub fn run(self) -> anyhow::Result<()> {
        let folder = self.models.folder();
        // The first pull makes the folder.
        if let Err(error) = folder.read_dir()
            && error.kind() != std::io::ErrorKind::NotFound
        {
            bail!("cannot read {}: {error}; check -models", folder.display());
        }
        let files = jitllm_gateway::model_files(&folder);
        let is_unfinished = |name: &String| {
            let work = jitllm_convert::work_paths(&stored::model_path(name, &folder));
            !files.contains_key(name) && work.iter().any(|path| path.exists())
        };
        let listing = Listing {
            folder: folder.display().to_string(),
            unfinished: stored::all_names(&folder)
                .into_iter()
                .filter(is_unfinished)
                .collect(),
            models: files
                .into_iter()
                .map(|(name, path)| Model::read(name, &path))
                .collect(),
        };
        output::report(self.json, &listing, print)
    }
}

/// Only the table goes to stdout, so that a script can take its first column.
fn print(listing: &Listing) {
    let heading = [
        "name",
        "architecture",
        "weights",
        "size",
        "modified",
        "source",
    ]
    .map(String::from);
    output::table(
        "",
        [heading]
            .into_iter()
            .chain(listing.models.iter().map(Model::row)),
    );
    if listing.models.is_empty() && listing.unfinished.is_empty() {
        output::note(format_args!(
            "{} has no model; get one with `jitllm pull OWNER/REPO`",
            listing.folder
        ));
    }
    for problem in listing.models.iter().flat_map(|model| &model.problem) {
        output::note(format_args!("warning: {problem}"));
    }
    for name in &listing.unfinished {
        output::note(format_args!(
            "note: {name} is unfinished; pull it again to resume, or clear it with \
             `jitllm rm {name}`"
        ));
    }
}
