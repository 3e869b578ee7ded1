//! The `tokenize` verb, which prints the token ids of a text.

use std::path::PathBuf;

use anyhow::anyhow;
use clap::Args;
use jitllm_container::{Error, ModelFile, Problem};
use jitllm_text::{EncodeOptions, Tokenizer};

use crate::models_folder::ModelsFlag;
use crate::output;

#[derive(Args)]
pub struct Tokenize {
    /// A name, or a .jlm or GGUF file
    model: PathBuf,
    #[command(flatten)]
    models: ModelsFlag,
    /// The text [default: standard input]
    #[arg(allow_negative_numbers = true)]
    text: Option<String>,
    /// Add no BOS, and read control tokens as plain text
    #[arg(long)]
    no_special: bool,
    /// The output is always JSON
    #[arg(long)]
    json: bool,
}

impl Tokenize {
    pub fn run(self) -> anyhow::Result<()> {
        let path = self.models.find(&self.model)?;
        let spec = match ModelFile::open(&path) {
            Err(Error {
                problem: Problem::IsGguf,
                ..
            }) => jitllm_convert::read_gguf_text(&path).map_err(|error| anyhow!("{error}"))?,
            file => file?.read_text()?,
        };
        let tokenizer =
            Tokenizer::new(&spec).map_err(|error| anyhow!("{}: {error}", self.model.display()))?;
        let options = EncodeOptions {
            add_bos: !self.no_special,
            parse_control: !self.no_special,
        };
        output::line(serde_json::to_string(
            &tokenizer.encode(&super::text_or_stdin(self.text)?, options)?,
        )?);
        Ok(())
    }
}
