//! The `verify` verb, which checks every page of a file against its checksum.

use std::path::PathBuf;

use anyhow::bail;
use clap::Args;
use jitllm_container::ModelFile;
use jitllm_sys::units::size;
use jitllm_text::{ChatTemplate, Tokenizer};
use serde_json::json;

use crate::models_folder::ModelsFlag;
use crate::output;

#[derive(Args)]
pub struct Verify {
    /// A name or a .jlm file
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    #[command(flatten)]
    models: ModelsFlag,
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(self) -> anyhow::Result<()> {
        let file = ModelFile::open(&self.models.find(&self.model)?)?;
        let name = self.model.display();
        let text = file.read_text()?;
        let tokenizer =
            Tokenizer::new(&text).map_err(|error| anyhow::anyhow!("{name}: {error}"))?;
        let template = text
            .chat_template
            .iter()
            .find_map(|source| ChatTemplate::new(source, &text, &tokenizer).err());
        let warnings = Vec::from_iter(template.map(|why| format!("it cannot chat: {why}")));
        warnings
            .iter()
            .for_each(|warning| output::note(format_args!("warning: {warning}")));

        let bar = output::bar(
            "verifying",
            file.weight_bytes(),
            "{binary_bytes}/{binary_total_bytes}",
        );
        let mut damaged = Vec::new();
        for (index, page) in file.pages().iter().enumerate() {
            if let Err(error) = file.read_page(index) {
                let within = file
                    .tensors()
                    .iter()
                    .filter(|tensor| tensor.extents.iter().any(|extent| extent.page == index));
                damaged.push((
                    index,
                    within
                        .map(|tensor| &tensor.plan.name[..])
                        .collect::<Vec<_>>(),
                    error,
                ));
            }
            bar.inc(page.len as u64);
        }
        drop(bar);
        let listed = damaged.iter().map(
            |(page, tensors, error)| json!({"page": page, "tensors": tensors, "error": error.to_string()}),
        );
        let report = json!({
            "ok": damaged.is_empty(), "digest": file.digest().to_string(), "pages": file.pages().len(),
            "weight_bytes": file.weight_bytes(), "damaged": listed.collect::<Vec<_>>(), "warnings": warnings,
        });
        output::report(self.json, &report, |_| {
            damaged.iter().for_each(|(page, tensors, _)| {
                output::line(format_args!(
                    "page {page} is damaged: {}",
                    tensors.join(", ")
                ))
            });
            if damaged.is_empty() {
                output::line(format_args!(
                    "ok: {name} is whole, with {} in {} pages",
                    size(file.weight_bytes()),
                    file.pages().len()
                ));
            }
        })?;
        if let Some((.., error)) = damaged.first() {
            bail!(
                "{} of {} pages are damaged; {error}",
                damaged.len(),
                file.pages().len()
            );
        }
        Ok(())
    }
}
