//! The `convert` verb, which makes a `.jlm` file.

use std::path::PathBuf;

use clap::Args;
use jitllm_convert::{Quant, Report, convert, convert_with_projector};
use jitllm_sys::units::size;
use serde_json::json;

use crate::conversion::with_progress;
use crate::output;

#[derive(Args)]
pub struct Convert {
    /// A GGUF file, a checkpoint folder, OWNER/REPO[:QUANT][@REVISION] or OWNER/REPO/FILE.gguf
    #[arg(value_name = "SRC")]
    source: String,
    #[arg(value_name = "DST.jlm")]
    destination: PathBuf,
    /// Store float weights as f16, q8_0, q4_0 or q4_k [default: as they are, and FP8 as q8_0]
    #[arg(long)]
    quant: Option<Quant>,
    /// The GGUF with the vision tower of a GGUF model, so that it takes images
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

impl Convert {
    pub fn run(self) -> anyhow::Result<()> {
        let Report {
            spec,
            bytes,
            notices,
            warnings,
        } = with_progress(|progress| {
            let Self {
                source,
                destination,
                quant,
                ..
            } = &self;
            match &self.mmproj {
                Some(projector) => {
                    convert_with_projector(source, projector, destination, *quant, progress)
                }
                None => convert(source, destination, *quant, progress),
            }
        })?;
        let file = self.destination.display().to_string();
        let summary = json!({
            "file": file, "file_bytes": bytes, "architecture": spec.architecture, "blocks": spec.layers.len(), "warnings": warnings,
            "notices": notices,
        });
        output::report(self.json, &summary, |_| {
            output::line(format_args!(
                "wrote {file}: {}, {} blocks, {}",
                spec.architecture,
                spec.layers.len(),
                size(bytes)
            ));
        })
    }
}
