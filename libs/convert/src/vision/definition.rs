//! What a family of vision towers states about itself, and what its sources tell it.

use jitllm_model::{Filter, ModelSpec, TowerSpec, VisionSpec};

use crate::Error;
use crate::config::Json;
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule;
use crate::tensors::SourceTensors;

pub(super) struct TowerFamily {
    /// `model_type` in config.json.
    pub model_types: &'static [&'static str],
    /// transformers' defaults for `vision_config`, as a JSON object.
    pub defaults: &'static str,
    /// SigLIP's keys in `vision_config`, each with this family's word for it.
    pub aliases: &'static [(&'static str, &'static str)],
    /// Takes a SigLIP tower of the checkpoint's sizes, and may change the language model too.
    pub read_config: fn(&Configs, TowerSpec, &mut ModelSpec) -> Result<VisionSpec, Error>,
    pub checkpoint_tensors: &'static [&'static [Rule]],

    /// A GGUF's `clip.projector_type`.
    pub projector_type: &'static str,
    /// The GGUF architectures of the language models that it is made for.
    pub architectures: &'static [&'static str],
    /// A token that those models have, and that their relatives without images lack.
    pub marker: &'static str,
    pub read_gguf: fn(&Keys, TowerSpec, &mut ModelSpec) -> Result<VisionSpec, Error>,
    /// Beside those that all projectors share.
    pub gguf_tensors: &'static [Rule],

    /// Renames either source's tensors by its rules, and rearranges them. The spec is checked.
    pub convert_tensors: ConvertTensors,
}

type ConvertTensors =
    fn(&mut VisionSpec, &[&[Rule]], SourceTensors) -> Result<SourceTensors, Error>;

/// A checkpoint's settings.
pub(super) struct Configs<'a> {
    /// All of config.json.
    pub file: &'a Json,
    pub text: &'a Json,
    pub vision: Json,
    /// The image processor's, which are empty if the checkpoint has none.
    pub processor: Json,
}

impl Configs<'_> {
    pub fn filter(&self, usual: Filter) -> Result<Filter, Error> {
        // These are Pillow's numbers.
        match self.processor.get::<i64>("resample")? {
            None => Ok(usual),
            Some(1) => Ok(Filter::Lanczos),
            Some(2) => Ok(Filter::Bilinear),
            Some(3) => Ok(Filter::Bicubic),
            Some(other) => Err(Error::unsupported(
                &self.processor.path,
                format!("resizing with filter {other}"),
            )),
        }
    }

    /// A number within one of the processor's objects, such as `size.longest_edge`.
    pub fn size(&self, object: &str, key: &str) -> Result<Option<usize>, Error> {
        let object = self.processor.object(object)?;
        object.map_or(Ok(None), |object| object.get(key))
    }
}

/// The keys of a projector's GGUF, and those of the language model's.
pub(super) struct Keys<'a> {
    pub vision: GgufKeys<'a>,
    pub text: &'a GgufKeys<'a>,
}
