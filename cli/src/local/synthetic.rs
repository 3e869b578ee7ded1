//! Models with seeded weights, for measuring a machine without a download.

use std::str::FromStr;

use anyhow::anyhow;
use jitllm_container::{ModelFile, WeightType, seeded};
use jitllm_model::ModelSpec;
use tempfile::TempDir;

use crate::output;

#[derive(Clone)]
pub struct Shape {
    pub spec: ModelSpec,
    ty: WeightType,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let (size, name) = text.split_once(['-', ':']).unwrap_or((&text, "q4_k"));
        let names = WeightType::ALL.map(|ty| ty.to_string().to_ascii_lowercase());
        let ty = names
            .iter()
            .position(|known| known == name)
            .map(|index| WeightType::ALL[index]);
        let (spec, ty) = (seeded::shape(size).zip(ty)).ok_or_else(|| {
            format!(
                "write one of {}, with one of {} as in 8b-q4_k",
                seeded::SHAPES.join(", "),
                names.join(", ")
            )
        })?;
        Ok(Self { spec, ty })
    }
}

impl Shape {
    /// The file goes with the folder.
    pub fn write(&self) -> anyhow::Result<(ModelFile, TempDir)> {
        // /tmp is often memory.
        let parent = std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
        let folder = tempfile::Builder::new()
            .prefix("jitllm-synthetic-")
            .tempdir_in(&parent)
            .map_err(|error| {
                anyhow!(
                    "cannot write the model under {}: {error}; set TMPDIR to a folder with room",
                    parent.display()
                )
            })?;
        let path = folder.path().join("model.jlm");
        let bar = output::bar("drawing weights", 0, "{binary_bytes}");
        seeded::write(&path, &self.spec, self.ty, |bytes, total| {
            bar.set_length(total);
            bar.inc(bytes);
        })?;
        Ok((ModelFile::open(&path)?, folder))
    }
}
