//! The `perplexity` verb, which measures how well a model predicts a text.

use std::path::PathBuf;

use anyhow::{anyhow, bail};
use clap::Args;
use jitllm_container::ModelFile;
use jitllm_gpu::Purpose;
use jitllm_text::{EncodeOptions, Tokenizer};
use serde_json::json;

use super::Resources;
use crate::args::{UsageError, between};
use crate::models_folder::ModelsFlag;
use crate::output;

#[derive(Args)]
pub struct Perplexity {
    /// A name or a .jlm file
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    #[command(flatten)]
    models: ModelsFlag,
    /// A text file [default: standard input]
    file: Option<PathBuf>,
    /// Tokens in each chunk, of which the second half is scored
    #[arg(long, default_value_t = 512, value_parser = between::<usize>(4, 1 << 26))]
    context: usize,
    /// Score only this many chunks
    #[arg(long, value_parser = between::<usize>(1, u32::MAX.into()))]
    chunks: Option<usize>,
    #[command(flatten)]
    resources: Resources,
    #[arg(long)]
    json: bool,
}

impl Perplexity {
    /// Cuts and scores the text as `llama-perplexity` does, so that the two figures can be
    /// compared.
    pub fn run(self) -> anyhow::Result<()> {
        let model = ModelFile::open(&self.models.find(&self.model)?)?;
        let context = self.context;
        if context > model.spec().context {
            return Err(UsageError(format!(
                "-context is beyond the model's {}; lower it",
                model.spec().context
            ))
            .into());
        }
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path)
                .map_err(|error| anyhow!("{}: {error}; name a UTF-8 text file", path.display()))
        };
        let spec = model.read_text()?;
        let text = super::text_or_stdin(self.file.as_ref().map(read).transpose()?)?;
        let mut tokens = Tokenizer::new(&spec)?.encode(
            &text,
            EncodeOptions {
                add_bos: true,
                parse_control: false,
            },
        )?;
        let chunks = (tokens.len() / context).min(self.chunks.unwrap_or(usize::MAX));
        if chunks == 0 {
            bail!(
                "the text has {} tokens, less than a chunk of {context}; use a longer one, or lower -context",
                tokens.len()
            );
        }
        if let Some(token) = tokens
            .iter()
            .chain(&spec.bos)
            .find(|token| **token as usize >= model.spec().vocab_size)
        {
            bail!(
                "the text has token {token}, for which the model has no weights; use another text"
            );
        }
        let scores = self
            .resources
            .with_bench(&model, 1, context, Purpose::Answers, |bench| {
                let bar = output::bar("scoring", chunks as u64, "{pos}/{len}");
                let score = |chunk: &mut [u32]| {
                    chunk[0] = spec.bos.filter(|_| spec.add_bos).unwrap_or(chunk[0]);
                    bench.score(chunk, context / 2)
                };
                bar.wrap_iter(tokens.chunks_exact_mut(context).take(chunks))
                    .map(score)
                    .collect::<Result<Vec<_>, _>>()
            })?;
        let scores: Vec<_> = scores.into_iter().flatten().map(f64::from).collect();
        let count = scores.len() as f64;
        let mean = scores.iter().sum::<f64>() / count;
        let perplexity = (-mean).exp();
        let error = perplexity
            * scores
                .iter()
                .map(|score| (score - mean).powi(2))
                .sum::<f64>()
                .sqrt()
            / count;
        let result = json!({"perplexity": perplexity, "standard_error": error, "chunks": chunks, "tokens": scores.len()});
        output::report(self.json, &result, |_| {
            output::line(format_args!(
                "perplexity {perplexity:.4} +/- {error:.4}, over {count} tokens in {chunks} chunk(s)"
            ));
        })
    }
}
