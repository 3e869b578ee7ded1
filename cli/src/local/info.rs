//! The `info` verb, which describes a `.jlm` file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use jitllm_container::{ModelFile, Traits};
use jitllm_model::{AttentionSpec, KvLayout, KvType, ModelSpec};
use jitllm_sys::units::{size, size_at_least};
use serde_json::json;

use crate::models_folder::ModelsFlag;
use crate::output;

#[derive(Args)]
pub struct Info {
    /// A name or a .jlm file
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    #[command(flatten)]
    models: ModelsFlag,
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn run(self) -> anyhow::Result<()> {
        let file = ModelFile::open(&self.models.find(&self.model)?)?;
        let spec = file.spec();
        // The summary has one size of each kind: that of the first attention, and of the last
        // feed-forward network, since those before it may lack its experts.
        let none = AttentionSpec::plain(0, 0, 0);
        let attention = spec.attentions().next().unwrap_or(&none);
        let ffn_width = spec.layers[spec.layers.len() - 1].ffn.mlp().width;
        let recurrent_layers = spec.layers.len() - spec.attentions().count();
        let checkpoint_bytes = KvLayout::new(spec, spec.context).checkpoint_bytes() as u64;
        let text = file.read_text()?;
        let parameters: usize = file
            .tensors()
            .iter()
            .map(|tensor| tensor.plan.rows * tensor.plan.cols)
            .sum();
        let mut types = BTreeMap::new();
        for tensor in file.tensors() {
            *types.entry(tensor.plan.ty).or_insert(0) += tensor.bytes();
        }
        let kv_bytes = jitllm_planner::kv_bytes_per_token(spec, KvType::F16);
        let least_bytes = jitllm_paging::WeightLayout::of(&file).least_bytes();
        let info = json!({
            "name": spec.name, "architecture": spec.architecture, "digest": file.digest().to_string(),
            "parameters": parameters, "blocks": spec.layers.len(), "width": spec.width, "ffn_width": ffn_width,
            "heads": attention.heads, "kv_heads": attention.kv_heads, "head_size": attention.head_size, "experts": spec.experts(),
            "context": spec.context, "vocab_size": spec.vocab_size, "tied_output": spec.has_tied_output(),
            "chat_template": text.chat_template.is_some(), "bos_token": text.bos, "end_tokens": text.end_tokens,
            "weight_bytes": file.weight_bytes(), "bytes_by_type": types, "pages": file.pages().len(),
            "bytes_per_token": file.bytes_per_token(), "kv_bytes_per_token": kv_bytes,
            "recurrent_layers": recurrent_layers, "checkpoint_bytes": checkpoint_bytes,
            "least_bytes": least_bytes, "traits": Traits::of(spec),
            "takes_images": spec.vision.is_some(), "reranks": spec.reranker.is_some(),
        });
        output::report(self.json, &info, |_| {
            let types: Vec<_> = types
                .iter()
                .map(|(ty, bytes)| format!("{ty} {}", size(*bytes)))
                .collect();
            let experts = spec
                .experts()
                .map(|e| format!(" in each of {} experts, {} used", e.count, e.used));
            let rows = [
                ("name", spec.name.clone()),
                (
                    "architecture",
                    format!(
                        "{}, {:.2} million parameters",
                        spec.architecture,
                        parameters as f64 / 1e6
                    ),
                ),
                (
                    "blocks",
                    format!("{}, width {}", spec.layers.len(), spec.width),
                ),
                (
                    "feed-forward",
                    format!("{}{}", ffn_width, experts.unwrap_or_default()),
                ),
                (
                    "attention",
                    format!(
                        "{} heads of size {}, {} KV heads",
                        attention.heads, attention.head_size, attention.kv_heads
                    ),
                ),
                (
                    "context",
                    format!("{} tokens, at {} of KV each", spec.context, size(kv_bytes)),
                ),
                (
                    "vocabulary",
                    format!(
                        "{} tokens; generation ends on {:?}",
                        spec.vocab_size, text.end_tokens
                    ),
                ),
                ("makes", product(spec)),
                (
                    "chat template",
                    if text.chat_template.is_some() {
                        "yes"
                    } else {
                        "none"
                    }
                    .into(),
                ),
                (
                    "weights",
                    format!(
                        "{} in {} pages: {}",
                        size(file.weight_bytes()),
                        file.pages().len(),
                        types.join(", ")
                    ),
                ),
                ("read per token", size(file.bytes_per_token())),
                ("least -maxmem", size_at_least(least_bytes)),
                ("digest", file.digest().to_string()),
            ];
            let state = format!(
                "{recurrent_layers} layers, at {} for each checkpoint",
                size(checkpoint_bytes)
            );
            let mut rows = Vec::from(rows);
            if recurrent_layers > 0 {
                rows.insert(5, ("recurrent", state));
            }
            output::table(
                "",
                rows.into_iter()
                    .map(|(name, value)| [name.to_owned(), value]),
            );
        })
    }
}

fn product(spec: &ModelSpec) -> String {
    match (spec.pooling(), &spec.vision) {
        (Some(_), _) if spec.reranker.is_some() => "scores for reranking".into(),
        (Some(pooling), _) => format!("embeddings, pooled by {pooling:?}").to_lowercase(),
        (None, Some(_)) => "text, from text and images".into(),
        (None, None) => "text".into(),
    }
}
