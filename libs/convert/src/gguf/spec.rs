//! A model's shape from GGUF keys. Absent ones take llama.cpp's defaults.

use std::collections::BTreeSet;

use jitllm_container::{Experts, LongRope, ModelSpec, Pooling, Rope, Scales, Window, names};

use super::metadata::{FromValue, Metadata};
use crate::Error;
use crate::family::{Family, Kind, Windows};
use crate::rope::{Scaling, Yarn, yarn_magnitude};
use crate::tensors::{SourceTensor, SourceTensors};

/// Removes from `tensors` those that are settings rather than weights.
pub(super) fn read(
    metadata: &Metadata,
    family: &Family,
    tensors: &mut SourceTensors,
) -> Result<ModelSpec, Error> {
    let path = &metadata.path;
    let keys = Keys { metadata, family };
    let width: usize = keys.require("embedding_length")?;
    let heads: usize = keys.require("attention.head_count")?;
    let head_size = keys
        .get("attention.key_length")?
        .unwrap_or(width / heads.max(1));
    let embedding = tensors
        .get(names::EMBEDDING)
        .ok_or_else(|| Error::damaged(path, format!("tensor {} is missing", names::EMBEDDING)))?;
    let file_stem = || {
        path.file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let layers = keys.require("block_count")?;
    let experts = keys.experts()?;
    let mut traits = family.traits();
    traits.pooling = keys.pooling()?;
    let own_width = keys
        .get("expert_feed_forward_length")?
        .filter(|_| experts.is_some());
    let mut spec = ModelSpec {
        name: metadata.get("general.name")?.unwrap_or_else(file_stem),
        architecture: family.architecture.into(),
        layers,
        width,
        ffn_width: own_width.map_or_else(|| keys.require("feed_forward_length"), Ok)?,
        heads,
        kv_heads: keys.get("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        vocab_size: embedding.shape.first().map_or(0, |rows| *rows as usize),
        context: keys.require("context_length")?,
        norm_epsilon: keys.require(if traits.encoder {
            "attention.layer_norm_epsilon"
        } else {
            "attention.layer_norm_rms_epsilon"
        })?,
        rope: Rope::plain(
            keys.get("rope.freq_base")?.unwrap_or(10_000.0),
            keys.get("rope.dimension_count")?
                .unwrap_or(head_size / 2 * 2),
            family.gguf_pairing,
        ),
        scales: keys.scales(layers, width, heads, head_size)?,
        tied_output: false,
        experts,
        traits,
    };
    let check = |spec: &ModelSpec| spec.check().map_err(|why| Error::damaged(path, why));
    check(&spec)?;
    keys.refuse_variants(&spec)?;
    let mut divisors = |name: &str| {
        tensors
            .remove(name)
            .map(|tensor| read_vector(&tensor, spec.rope.dims / 2))
            .transpose()
    };
    let plain = divisors("rope_freqs.weight")?;
    let short = divisors("rope_factors_short.weight")?;
    let long = divisors("rope_factors_long.weight")?;
    let original_context = keys
        .get("rope.scaling.original_context_length")?
        .unwrap_or(spec.context);
    spec.rope.divisors = plain.or(short).unwrap_or_default();
    spec.rope.long = long.map(|divisors| LongRope {
        original_context,
        divisors,
    });
    spec.rope.magnitude = keys.factor("rope.scaling.attn_factor")?;
    keys.scale_rope(&mut spec, original_context)?;
    spec.traits.window = keys.window(&spec)?;
    if family.skips_rope {
        let rotates = keys.pattern("attention.rope_pattern", layers, 4)?;
        spec.traits.unrotated = (0..layers)
            .filter(|layer| !rotates.contains(layer))
            .collect();
    }
    check(&spec)?;
    Ok(spec)
}

fn read_vector(tensor: &SourceTensor, len: usize) -> Result<Vec<f32>, Error> {
    tensor.check_shape(&[len])?;
    let mut values = vec![0.0; len];
    tensor.ty.dequantise(
        &tensor.input.read_metadata(tensor.offset, tensor.bytes)?,
        &mut values,
    );
    Ok(values)
}

/// The keys under the architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    family: &'a Family,
}

impl<'a> Keys<'a> {
    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>, Error> {
        self.metadata
            .get(&format!("{}.{key}", self.family.architecture))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T, Error> {
        self.metadata
            .require(&format!("{}.{key}", self.family.architecture))
    }

    /// llama.cpp reads a factor of zero as absent.
    fn factor(&self, key: &str) -> Result<Option<f32>, Error> {
        Ok(self.get(key)?.filter(|factor| *factor != 0.0))
    }

    fn scales(
        &self,
        layers: usize,
        width: usize,
        heads: usize,
        head_size: usize,
    ) -> Result<Scales, Error> {
        // No key says so, but Gemma 3 27B scales its queries by another size than its heads have.
        let size = if self.family.kind == Kind::Gemma && layers == 62 {
            width / heads.max(1)
        } else {
            head_size
        };
        let plain = Scales {
            embedding: self.family.embedding_scale(width),
            ..Scales::llama(size)
        };
        if !self.family.has_multipliers {
            return Ok(Scales {
                attention: self.factor("attention.scale")?.unwrap_or(plain.attention),
                ..plain
            });
        }
        Ok(Scales {
            embedding: self.factor("embedding_scale")?.unwrap_or(plain.embedding),
            attention: self.factor("attention.scale")?.unwrap_or(plain.attention),
            residual: self.factor("residual_scale")?.unwrap_or(plain.residual),
            logits: self.factor("logit_scale")?.map_or(plain.logits, f32::recip),
        })
    }

    /// Mixtral's architecture is `llama`, so any may have them.
    fn experts(&self) -> Result<Option<Experts>, Error> {
        let count = self.get("expert_count")?.filter(|count| *count > 0);
        count
            .map(|count| {
                Ok(Experts {
                    count,
                    used: self.require("expert_used_count")?,
                })
            })
            .transpose()
    }

    fn pooling(&self) -> Result<Option<Pooling>, Error> {
        match (
            self.get("pooling_type")?.unwrap_or(0i64),
            self.family.traits().encoder,
        ) {
            (0, false) => Ok(None),
            (0 | 1, true) => Ok(Some(Pooling::Mean)),
            (2, true) => Ok(Some(Pooling::First)),
            (3, _) => Ok(Some(Pooling::Last)),
            (kind, _) => Err(Error::unsupported(
                &self.metadata.path,
                format!("pooling_type {kind} in this architecture"),
            )),
        }
    }

    /// The layers that a key lists, or else all but each `period`th, which the key may also give.
    fn pattern(&self, key: &str, layers: usize, period: usize) -> Result<BTreeSet<usize>, Error> {
        if let Ok(Some(listed)) = self.get::<Vec<bool>>(key) {
            return Ok((0..layers)
                .filter(|layer| listed.get(*layer) == Some(&true))
                .collect());
        }
        let period = self.get(key)?.unwrap_or(period);
        Ok((0..layers)
            .filter(|layer| !(layer + 1).is_multiple_of(period))
            .collect())
    }

    fn window(&self, spec: &ModelSpec) -> Result<Option<Window>, Error> {
        let is_local = self.family.windows == Windows::Local;
        let size = self
            .get("attention.sliding_window")?
            .filter(|size| *size > 0 && (*size < spec.context || is_local));
        let layers = self.pattern(
            "attention.sliding_window_pattern",
            spec.layers,
            if is_local { 6 } else { 0 },
        )?;
        let theta = is_local.then_some(self.get("rope.freq_base_swa")?.unwrap_or(10_000.0));
        Ok(size.filter(|_| !layers.is_empty()).map(|size| Window {
            size,
            layers,
            theta,
        }))
    }

    fn scale_rope(&self, spec: &mut ModelSpec, original_context: usize) -> Result<(), Error> {
        let factor = self
            .factor("rope.scaling.factor")?
            .or(self.factor("rope.scale_linear")?)
            .map_or(1.0, f64::from);
        match self.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "longrope" if spec.rope.long.is_some() => {}
            "linear" | "yarn" if factor == 1.0 => {}
            "linear" => Scaling::Linear { factor }.apply(spec),
            "yarn" => {
                let magnitude = self
                    .factor("rope.scaling.yarn_attn_factor")?
                    .unwrap_or(yarn_magnitude(factor, 1.0) as f32);
                spec.rope.magnitude = Some(magnitude * spec.rope.magnitude.unwrap_or(1.0));
                let turns = [
                    self.factor("rope.scaling.yarn_beta_fast")?,
                    self.factor("rope.scaling.yarn_beta_slow")?,
                ];
                let whole_pairs = self.get("rope.scaling.yarn_truncate")?.unwrap_or(true);
                Scaling::Yarn(Yarn {
                    factor,
                    original_context,
                    turns: turns.map(|turns| turns.map(f64::from)),
                    whole_pairs,
                })
                .apply(spec);
            }
            kind => {
                return Err(Error::unsupported(
                    &self.metadata.path,
                    format!("RoPE scaling of type {kind:?}"),
                ));
            }
        }
        Ok(())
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
        refuse(
            key,
            self.get(key)?
                .is_some_and(|size: usize| size != spec.head_size),
        )?;
        let key = "attention.causal";
        refuse(key, self.get(key)? == Some(spec.traits.encoder))?;
        for key in [
            "final_logit_softcapping",
            "attn_logit_softcapping",
            "rope.scaling.yarn_log_multiplier",
        ] {
            refuse(key, self.factor(key)?.is_some())?;
        }
        // Granite's files use this key to switch RoPE off.
        let key = "rope.scaling.finetuned";
        refuse(
            key,
            self.family.has_multipliers && self.get(key)? == Some(false),
        )
    }
}
