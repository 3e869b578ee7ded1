//! A model's shape from GGUF keys. Absent ones take llama.cpp's defaults.

use jitllm_container::{Experts, ModelSpec, Rope, Scales, names};

use super::metadata::{FromValue, Metadata};
use crate::Error;
use crate::family::Family;
use crate::rope::Scaling;
use crate::tensors::{SourceTensor, SourceTensors};

/// Removes from `tensors` those that are settings rather than weights.
pub(super) fn read(
    metadata: &Metadata,
    family: &Family,
    tensors: &mut SourceTensors,
) -> Result<ModelSpec, Error> {
    let (path, keys) = (&metadata.path, Keys { metadata, family });
    let (width, heads): (usize, usize) =
        (keys.require("embedding_length")?, keys.require("attention.head_count")?);
    let head_size = keys.get("attention.key_length")?.unwrap_or(width / heads.max(1));
    let embedding = tensors
        .get(names::EMBEDDING)
        .ok_or_else(|| Error::damaged(path, format!("tensor {} is missing", names::EMBEDDING)))?;
    let file_stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let mut spec = ModelSpec {
        name: metadata.get("general.name")?.unwrap_or_else(file_stem),
        architecture: family.architecture.into(),
        layers: keys.require("block_count")?,
        width,
        ffn_width: keys.require("feed_forward_length")?,
        heads,
        kv_heads: keys.get("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        vocab_size: embedding.shape.first().map_or(0, |rows| *rows as usize),
        context: keys.require("context_length")?,
        norm_epsilon: keys.require("attention.layer_norm_rms_epsilon")?,
        rope: Rope {
            theta: keys.get("rope.freq_base")?.unwrap_or(10_000.0),
            dims: keys.get("rope.dimension_count")?.unwrap_or(head_size),
            pairing: family.gguf_pairing,
            divisors: Vec::new(),
        },
        scales: keys.scales(head_size)?,
        tied_output: !tensors.contains_key(names::OUTPUT),
        experts: keys.experts()?,
    };
    let check = |spec: &ModelSpec| spec.check().map_err(|why| Error::damaged(path, why));
    check(&spec)?;
    keys.refuse_variants(&spec)?;
    if let Some(tensor) = tensors.remove("rope_freqs.weight") {
        spec.rope.divisors = read_vector(&tensor, spec.rope.dims / 2)?;
    }
    if let Some(scaling) = keys.rope_scaling()? {
        scaling.apply(&mut spec.rope);
    }
    check(&spec)?;
    Ok(spec)
}

fn read_vector(tensor: &SourceTensor, len: usize) -> Result<Vec<f32>, Error> {
    tensor.check_shape(&[len])?;
    let mut values = vec![0.0; len];
    tensor.ty.dequantise(&tensor.input.read_metadata(tensor.offset, tensor.bytes)?, &mut values);
    Ok(values)
}

/// The keys under the architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    family: &'a Family,
}

impl<'a> Keys<'a> {
    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>, Error> {
        self.metadata.get(&format!("{}.{key}", self.family.architecture))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T, Error> {
        self.metadata.require(&format!("{}.{key}", self.family.architecture))
    }

    /// llama.cpp reads a factor of zero as absent.
    fn factor(&self, key: &str) -> Result<Option<f32>, Error> {
        Ok(self.get(key)?.filter(|factor| *factor != 0.0))
    }

    fn scales(&self, head_size: usize) -> Result<Scales, Error> {
        let plain = Scales::llama(head_size);
        if !self.family.has_multipliers {
            return Ok(plain);
        }
        Ok(Scales {
            embedding: self.factor("embedding_scale")?.unwrap_or(plain.embedding),
            attention: self.factor("attention.scale")?.unwrap_or(plain.attention),
            residual: self.factor("residual_scale")?.unwrap_or(plain.residual),
            logits: self.factor("logit_scale")?.map_or(plain.logits, f32::recip),
        })
    }

    fn experts(&self) -> Result<Option<Experts>, Error> {
        if self.family.has_experts {
            Ok(Some(Experts {
                count: self.require("expert_count")?,
                used: self.require("expert_used_count")?,
            }))
        } else if self.get::<usize>("expert_count")?.is_some_and(|count| count > 0) {
            Err(Error::unsupported(&self.metadata.path, format!("{} with experts", self.family.architecture)))
        } else {
            Ok(None)
        }
    }

    fn rope_scaling(&self) -> Result<Option<Scaling>, Error> {
        match self.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => Ok(None),
            "linear" => {
                let factor = self.factor("rope.scaling.factor")?.or(self.factor("rope.scale_linear")?);
                Ok(factor
                    .filter(|factor| *factor != 1.0)
                    .map(|factor| Scaling::Linear { factor: factor.into() }))
            }
            kind => Err(Error::unsupported(&self.metadata.path, format!("RoPE scaling of type {kind:?}"))),
        }
    }

    /// Settings that would change the arithmetic and that the spec cannot express.
    fn refuse_variants(&self, spec: &ModelSpec) -> Result<(), Error> {
        let refuse = |key: &str, differs: bool| match differs {
            true => Err(Error::unsupported(
                &self.metadata.path,
                format!("the setting {}.{key}", spec.architecture),
            )),
            false => Ok(()),
        };
        let key = "attention.value_length";
        refuse(key, self.get(key)?.is_some_and(|size: usize| size != spec.head_size))?;
        let key = "attention.sliding_window";
        refuse(key, self.get(key)?.is_some_and(|window: usize| (1..spec.context).contains(&window)))?;
        let key = "attention.causal";
        refuse(key, self.get(key)? == Some(false))?;
        let key = "rope.scaling.attn_factor";
        refuse(key, self.factor(key)?.is_some_and(|factor| factor != 1.0))?;
        // Granite's files use this key to switch RoPE off.
        let key = "rope.scaling.finetuned";
        refuse(key, self.family.has_multipliers && self.get(key)? == Some(false))
    }
}
