//! Refuses a spec that backends could not run, such as one from a damaged file.

use crate::layer::*;
use crate::rope::Rope;
use crate::spec::{HeadOutput, ModelSpec, Pooling};

const MAX_LAYERS: usize = 1 << 10;
const MAX_HEAD_SIZE: usize = 1 << 9;
const MAX_ROPES: usize = 8;
/// An encoder takes a whole text in one step, so its context sets the size of every buffer.
const MAX_ENCODER_CONTEXT: usize = 1 << 14;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidSpec {
    #[error("{what} is {value}, outside 1 to {most}")]
    Size {
        what: &'static str,
        value: usize,
        most: usize,
    },
    #[error("{kv_heads} KV heads do not divide {heads} heads")]
    Heads { heads: usize, kv_heads: usize },
    #[error("{0} rotary dimensions do not match their frequencies")]
    RotaryDimensions(usize),
    #[error("the norm epsilon, a rotary setting or a scale is not a positive number")]
    Factor,
    /// Parts that do not work together.
    #[error("{0}")]
    Combination(&'static str),
}

type Checked = Result<(), InvalidSpec>;

fn size(what: &'static str, value: usize, most: usize) -> Checked {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    Err(InvalidSpec::Size { what, value, most })
}

fn positive(factors: impl IntoIterator<Item = f32>) -> Checked {
    if factors
        .into_iter()
        .all(|factor| factor.is_finite() && factor > 0.0)
    {
        return Ok(());
    }
    Err(InvalidSpec::Factor)
}

fn refuse_if(applies: bool, why: &'static str) -> Checked {
    if applies {
        return Err(InvalidSpec::Combination(why));
    }
    Ok(())
}

impl ModelSpec {
    /// Call this on a number from outside before making a spec with that many layers.
    pub fn check_layer_count(count: usize) -> Checked {
        size("the number of layers", count, MAX_LAYERS)
    }

    /// Call this on a spec from outside before lowering it. It bounds every product of its sizes.
    pub fn check(&self) -> Checked {
        Self::check_layer_count(self.layers.len())?;
        size("the width", self.width, 1 << 16)?;
        size("the vocabulary size", self.vocab_size, 1 << 22)?;
        size("the context length", self.context, 1 << 26)?;
        positive([
            self.embedding.scale,
            self.residual_scale,
            self.head.norm_epsilon,
        ])?;
        for layer in &self.layers {
            self.check_layer(layer)?;
        }
        refuse_if(
            self.ropes.len() > MAX_ROPES,
            "it has more than 8 rotary embeddings",
        )?;
        for rope in &self.ropes {
            check_rope(rope)?;
        }
        self.check_experts()?;
        self.check_head()
    }

    fn check_layer(&self, layer: &LayerSpec) -> Checked {
        let Mixer::Attention(attention) = &layer.mixer;
        self.check_attention(attention)?;
        size("the feed-forward width", layer.ffn.mlp().width, 1 << 18)?;
        positive([layer.norms.epsilon])?;
        let has_output_norms = layer.norms.placement.normalises_output();
        refuse_if(
            has_output_norms && layer.norms.kind != NormKind::Rms,
            "a norm of an output is not an RMS norm",
        )?;
        if let FeedForward::Moe(moe) = &layer.ffn {
            let has_biases = moe.expert.biases != MlpBiases::default();
            refuse_if(
                has_biases || has_output_norms,
                "experts have biases or norms",
            )?;
        }
        Ok(())
    }

    fn check_attention(&self, attention: &AttentionSpec) -> Checked {
        let AttentionSpec {
            heads,
            kv_heads,
            head_size,
            ..
        } = *attention;
        size("the number of heads", heads, 1 << 10)?;
        size("the number of KV heads", kv_heads, heads)?;
        size("the head size", head_size, MAX_HEAD_SIZE)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(InvalidSpec::Heads { heads, kv_heads });
        }
        if let Some(index) = attention.rope {
            let missing = InvalidSpec::Combination("a layer names a missing rotary embedding");
            let rope = self.ropes.get(index).ok_or(missing)?;
            size("the number of rotary dimensions", rope.dims, head_size)?;
        }
        refuse_if(
            attention.mask == Mask::Window(0),
            "the sliding window is empty",
        )?;
        positive([attention.scale])
    }

    fn check_experts(&self) -> Checked {
        let Some(experts) = self.experts() else {
            return Ok(());
        };
        size("the number of experts", experts.count, 1 << 10)?;
        size("the number of experts used", experts.used, experts.count)?;
        let total = self.layers.len() * experts.count;
        size("the number of experts in all layers", total, 1 << 15)?;
        let mut each = self.layers.iter().filter_map(|layer| layer.ffn.experts());
        refuse_if(
            each.any(|own| own != experts),
            "layers differ in their number of experts",
        )
    }

    fn check_head(&self) -> Checked {
        if let HeadOutput::Logits { scale, .. } = self.head.output {
            positive([scale])?;
        }
        if self.is_causal() {
            // A causal model may get its prompt in chunks, so only the last token is sure to be
            // in the step that pools.
            let pools_others = self
                .pooling()
                .is_some_and(|pooling| pooling != Pooling::Last);
            return refuse_if(pools_others, "a decoder pools other tokens than its last");
        }
        let has_window = self
            .attentions()
            .any(|attention| attention.window().is_some());
        refuse_if(
            has_window || self.pooling().is_none(),
            "an encoder has a window, or no pooling",
        )?;
        refuse_if(
            self.context > MAX_ENCODER_CONTEXT,
            "an encoder's context is above 16384",
        )
    }
}

fn check_rope(rope: &Rope) -> Checked {
    size("the number of rotary dimensions", rope.dims, MAX_HEAD_SIZE)?;
    let long_divisors = rope.long.as_ref().map(|long| &long.divisors);
    for divisors in [Some(&rope.divisors), long_divisors].into_iter().flatten() {
        let fits = divisors.is_empty() || divisors.len() == rope.dims / 2;
        if !fits || !rope.dims.is_multiple_of(2) {
            return Err(InvalidSpec::RotaryDimensions(rope.dims));
        }
        positive(divisors.iter().copied())?;
    }
    positive([rope.theta, rope.magnitude.unwrap_or(1.0)])
}
