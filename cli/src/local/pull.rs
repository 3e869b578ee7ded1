//! The `pull` verb, which gets a model from the hub into the models folder.

use anyhow::bail;
use clap::Args;
use jitllm_container::ModelFile;
use jitllm_sys::units::size;
use serde_json::json;

use crate::args::UsageError;
use crate::models_folder::{ModelsFlag, names, pull, source_file, stored};
use crate::output;

#[derive(Args)]
pub struct Pull {
    /// A repository, one GGUF file in it, or the address of either. QUANT chooses among GGUF files
    /// [default: Q4_K_M], or is the type that safetensors become [default: Q8_0]
    #[arg(value_name = "OWNER/REPO[:QUANT][@REVISION]")]
    source: String,
    /// The model's name [default: REPO, or REPO-QUANT]
    #[arg(long, value_name = "NAME", value_parser = names::parse_new)]
    id: Option<String>,
    #[command(flatten)]
    models: ModelsFlag,
    #[arg(long)]
    json: bool,
}

impl Pull {
    pub fn run(self) -> anyhow::Result<()> {
        let source = pull::parse_source(&self.source)
            .map_err(|why| UsageError(format!("{}: {why}", self.source)))?;
        let folder = self.models.folder();
        // An earlier pull of the same model may have given it another name.
        let known = stored::all_names(&folder);
        let earlier = stored::choose(&self.source, &folder, known.iter()).cloned();
        let name = self.id.or(earlier).unwrap_or_else(|| source.model_id());
        let path = stored::model_path(&name, &folder);
        if path.symlink_metadata().is_ok() && source_file::read_record(&path).is_none() {
            bail!(
                "{} exists, and was not pulled; give this model another name with -id, or remove \
                 that one with `jitllm rm {name}`",
                path.display()
            );
        }
        let report = pull::pull(&source, None, &path)?;
        let file = match ModelFile::open(&path) {
            Ok(file) => file,
            Err(error) => bail!("{error}, or run `jitllm rm {name}` and pull it again"),
        };
        if report.is_none() {
            stored::remove_leftovers(&path)?;
        }
        let bytes = file.file().metadata()?.len();
        let summary = json!({
            "name": name,
            "file": path.display().to_string(),
            "file_bytes": bytes,
            "source": source.to_string(),
            "downloaded": report.is_some(),
            "warnings": report.as_ref().map_or(&[][..], |report| &report.warnings),
        });
        output::report(self.json, &summary, |_| {
            let done = if report.is_some() {
                "pulled"
            } else {
                "already have"
            };
            let architecture = &file.spec().architecture;
            output::line(format_args!(
                "{done} {name}: {architecture}, {}",
                size(bytes)
            ));
        })
    }
}
