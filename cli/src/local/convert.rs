use std::path::{Path, PathBuf};

use clap::Args;
use jitllm_convert::{Quant, Report};
use jitllm_sys::units::size;
use serde_json::json;

use crate::output::{self, Stages};

#[derive(Args)]
pub struct Convert {
    /// A GGUF file, a checkpoint folder, OWNER/REPO or OWNER/REPO/FILE.gguf
    #[arg(value_name = "SRC")]
    source: String,
    #[arg(value_name = "DST.jlm")]
    destination: PathBuf,
    /// Store float weights as f16, q8_0, q4_0 or q4_k [default: as they are]
    #[arg(long)]
    quant: Option<Quant>,
    #[arg(long)]
    json: bool,
}

impl Convert {
    pub fn run(self) -> anyhow::Result<()> {
        let Report {
            spec,
            bytes,
            warnings,
        } = with_progress(&self.source, &self.destination, self.quant)?;
        let file = self.destination.display().to_string();
        let summary = json!({
            "file": file, "file_bytes": bytes, "architecture": spec.architecture, "blocks": spec.layers, "warnings": warnings,
        });
        output::report(self.json, &summary, |_| {
            output::line(format_args!(
                "wrote {file}: {}, {} blocks, {}",
                spec.architecture,
                spec.layers,
                size(bytes)
            ));
        })
    }
}

pub fn with_progress(
    source: &str,
    destination: &Path,
    quant: Option<Quant>,
) -> anyhow::Result<Report> {
    // Its message is complete, so its chain of causes would only repeat it.
    let report = jitllm_convert::convert(source, destination, quant, &Stages::default())
        .map_err(|e| anyhow::anyhow!("{e}"))?;
    report
        .warnings
        .iter()
        .for_each(|warning| output::note(format_args!("warning: {warning}")));
    Ok(report)
}
