//! What a family states about itself.

use jitllm_model::{ModelSpec, RopePairing};

use crate::Error;
use crate::config::{Json, SlidingRule};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule;
use crate::tensors::SourceTensors;

/// A reader first makes a Llama of the source's sizes, and then calls the family to change it.
/// Biases, and whether the head is tied, are found from the tensors.
pub(crate) struct Family {
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    /// `model_type` in config.json.
    pub model_type: &'static str,
    /// The `model_type` of checkpoints that have this family's settings in their `text_config`,
    /// unless that names another.
    pub multimodal_type: Option<&'static str>,
    /// Makes the changes that hold for all of the family's models, whatever their source.
    pub describe: fn(&mut ModelSpec),
    /// Gives a described model the head that the family's rerankers have.
    pub as_reranker: Option<fn(&mut ModelSpec)>,

    /// transformers' defaults for config.json as a JSON object, where they are not Llama's.
    pub defaults: &'static str,
    /// Llama's keys in config.json, each with this family's word for it.
    pub aliases: &'static [(&'static str, &'static str)],
    /// Reads the family's own keys of config.json.
    pub read_config: fn(&Json, &mut ModelSpec) -> Result<(), Error>,
    /// Keys of config.json and of a GGUF that the readers refuse for other families, since they
    /// change the arithmetic.
    pub own_keys: &'static [&'static str],
    /// Which layers config.json's `sliding_window` is for. With `None`, that key is refused.
    pub sliding_layers: Option<SlidingRule>,
    pub checkpoint_tensors: &'static [&'static [Rule]],
    /// Changes a checkpoint's tensors, once they have been renamed.
    pub prepare_tensors: fn(&Json, &ModelSpec, &mut SourceTensors) -> Result<(), Error>,

    /// llama.cpp's converter reorders the rows of queries and keys for some families only.
    pub gguf_pairing: RopePairing,
    pub gguf_epsilon_key: &'static str,
    /// Reads the family's own GGUF keys.
    pub read_gguf: fn(&GgufKeys, &mut ModelSpec) -> Result<(), Error>,
    /// Beside those that all families share.
    pub gguf_tensors: &'static [Rule],
    /// Changes a GGUF's tensors, once they have been renamed.
    pub prepare_gguf_tensors: fn(&ModelSpec, &mut SourceTensors),
}
