//! Reads the GGUF keys that families share.

mod absent;
pub(crate) mod metadata;

use jitllm_model::{
    Experts, HeadOrder, Mixer, ModelSpec, Routing, ScanSpec, SigmoidRouting, names,
};
use metadata::{FromValue, Metadata};

use crate::Error;
use crate::sliding_window::SlidingWindow;
use crate::tensors::SourceTensors;

/// How the names of tensors for images and sound start. Ollama keeps them in the same file.
const OTHER_MEDIA: [&str; 4] = ["v.", "a.", "mm.", "model.vision_tower."];

pub(crate) fn is_for_other_media(tensor: &str) -> bool {
    OTHER_MEDIA.iter().any(|start| tensor.starts_with(start))
}

/// The keys under an architecture's prefix: `block_count` stands for `llama.block_count`.
pub(crate) struct GgufKeys<'a> {
    pub metadata: &'a Metadata,
    /// As the file has it, and as its family does.
    pub prefix: &'a str,
    pub architecture: &'static str,
    /// Under the file's own names.
    pub tensors: &'a SourceTensors,
}

impl<'a> GgufKeys<'a> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    /// Whether the file itself has exactly this key.
    pub fn states(&self, key: &str) -> bool {
        self.metadata.values.contains_key(&self.full(key))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>, Error> {
        let name = absent::alias(key)
            .filter(|_| !self.states(key))
            .unwrap_or(key);
        let is_byte_level = self.metadata.get("tokenizer.ggml.model")? == Some("gpt2");
        let default =
            || absent::default(self.architecture, is_byte_level, key).and_then(T::from_value);
        Ok(self.metadata.get(&self.full(name))?.or_else(default))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?
            .map_or_else(|| self.metadata.require(&self.full(key)), Ok)
    }

    /// `key` is the length of a head's keys or values. With latent attention, llama.cpp gives it the
    /// size of what is cached and adds another key for the head's. Ollama's GLM has those reversed.
    pub fn head_size(&self, key: &str) -> Result<Option<usize>, Error> {
        let latent = self
            .get(&format!("{key}_mla"))?
            .filter(|_| self.prefix != "glm4moelite");
        Ok(latent.or(self.get(key)?))
    }

    /// A key that has one number, or a number for each layer.
    pub fn per_layer(&self, key: &str, layers: usize) -> Result<Option<Vec<usize>>, Error> {
        let Ok(listed) = self.get::<Vec<usize>>(key) else {
            return Ok(self.get(key)?.map(|value| vec![value; layers]));
        };
        if listed.as_ref().is_some_and(|listed| listed.len() < layers) {
            let cause = format!(
                "key {:?} has fewer values than there are layers",
                self.full(key)
            );
            return Err(Error::damaged(&self.metadata.path, cause));
        }
        Ok(listed.map(|listed| listed[..layers].to_vec()))
    }

    /// The rows of a layer's matrix, if the file has it.
    pub fn rows_of(&self, layer: usize, part: &str) -> Option<usize> {
        let tensor = self.tensors.get(&names::in_layer(layer, part))?;
        Some(*tensor.shape.first()? as usize)
    }

    pub fn has_other_media(&self) -> bool {
        self.tensors.keys().any(|name| is_for_other_media(name))
    }

    pub fn has_correction(&self) -> bool {
        self.tensors
            .keys()
            .any(|name| name.contains(names::ROUTER_CORRECTION))
    }

    /// The sizes of the gated delta rule, or of Mamba-2.
    pub fn scan(&self) -> Result<ScanSpec, Error> {
        let heads: usize = self.require("ssm.time_step_rank")?;
        Ok(ScanSpec {
            heads,
            key_heads: self.require("ssm.group_count")?,
            key_size: self.require("ssm.state_size")?,
            value_size: self.require::<usize>("ssm.inner_size")? / heads.max(1),
            head_order: HeadOrder::Grouped,
            taps: self.require("ssm.conv_kernel")?,
            has_conv_bias: false,
        })
    }

    /// Gives `mixer` to the layers that have no KV heads.
    pub fn replace_attention(&self, spec: &mut ModelSpec, mixer: Mixer) -> Result<(), Error> {
        let kv_heads = self.per_layer("attention.head_count_kv", spec.layers.len())?;
        for (layer, kv_heads) in spec.layers.iter_mut().zip(kv_heads.unwrap_or_default()) {
            if kv_heads == 0 {
                layer.mixer = mixer;
            }
        }
        Ok(())
    }

    /// Sets how experts are routed. The two flags hold for a file that does not say.
    pub fn read_routing(
        &self,
        spec: &mut ModelSpec,
        is_sigmoid: bool,
        is_normalised: bool,
    ) -> Result<(), Error> {
        let is_normalised = self.get("expert_weights_norm")?.unwrap_or(is_normalised);
        let scale = self.factor("expert_weights_scale")?.unwrap_or(1.0);
        let groups = Experts {
            count: self.get("expert_group_count")?.unwrap_or(1).max(1),
            used: self.get("expert_group_used_count")?.unwrap_or(1).max(1),
        };
        let function = self
            .get("expert_gating_func")?
            .filter(|number| *number != 0);
        let routing = match function.unwrap_or(1 + usize::from(is_sigmoid)) {
            1 if scale == 1.0 && groups.used == groups.count => match is_normalised {
                true => Routing::SoftmaxOverUsed,
                false => Routing::SoftmaxOverAll,
            },
            2 => Routing::Sigmoid(SigmoidRouting {
                has_correction: self.has_correction(),
                groups,
                is_normalised,
                scale,
            }),
            _ => {
                let feature = "routing by a scaled or grouped softmax, or by another function than the sigmoid,";
                return Err(Error::unsupported(&self.metadata.path, feature));
            }
        };
        for moe in spec.mixtures_mut() {
            moe.routing = routing;
        }
        Ok(())
    }

    /// llama.cpp reads a factor of zero as absent.
    pub fn factor(&self, key: &str) -> Result<Option<f32>, Error> {
        Ok(self.get(key)?.filter(|factor| *factor != 0.0))
    }

    /// Refuses the file if this key has a value that the spec cannot express.
    pub fn refuse_if(&self, key: &str, is_unsupported: bool) -> Result<(), Error> {
        if !is_unsupported {
            return Ok(());
        }
        let feature = format!("the setting {}", self.full(key));
        Err(Error::unsupported(&self.metadata.path, feature))
    }

    /// A flag for each layer. The key lists them, or gives a period at which they are false.
    /// Without the key, `period` does, and a period of zero makes all true.
    pub fn pattern(&self, key: &str, layers: usize, period: usize) -> Result<Vec<bool>, Error> {
        if let Ok(Some(mut listed)) = self.get::<Vec<bool>>(key) {
            listed.resize(layers, false);
            return Ok(listed);
        }
        let period = self.get(key)?.unwrap_or(period);
        Ok((1..=layers)
            .map(|number| !number.is_multiple_of(period))
            .collect())
    }

    /// `period` is as for [`Self::pattern`].
    pub fn window(&self, layers: usize, period: usize) -> Result<Option<SlidingWindow>, Error> {
        let size = self
            .get("attention.sliding_window")?
            .filter(|size| *size > 0);
        let slides = self.pattern("attention.sliding_window_pattern", layers, period)?;
        Ok(size.map(|size| SlidingWindow { size, slides }))
    }
}
