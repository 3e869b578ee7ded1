//! Refuses a spec that backends could not run, such as one from a damaged file.

mod vision;

use crate::layer::*;
use crate::rope::Rope;
use crate::spec::{HeadOutput, ModelSpec, Pooling};

const MAX_LAYERS: usize = 1 << 10;
const MAX_HEAD_SIZE: usize = 1 << 9;
/// A latent head is longer, by the part that is rotated.
pub const MAX_CACHED_HEAD_SIZE: usize = MAX_HEAD_SIZE + 64;
const MAX_TAPS: usize = 16;
const MAX_POOLED_LAYERS: usize = 8;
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
        if let Some(layer) = &self.prediction_layer {
            refuse_if(
                self.layers.is_empty()
                    || layer.attention().is_none_or(|own| own.kv_from.is_some())
                    || self.pooling().is_some()
                    || self.embedding.layer_input_size.is_some(),
                "its prediction head needs a model that makes text, and attention of its own",
            )?;
            return self.with_all_layers().check();
        }
        Self::check_layer_count(self.layers.len())?;
        size("the width", self.width, 1 << 16)?;
        size("the vocabulary size", self.vocab_size, 1 << 22)?;
        size("the context length", self.context, 1 << 26)?;
        positive([
            self.embedding.scale,
            self.residual_scale,
            self.head.norm_epsilon,
        ])?;
        for (index, layer) in self.layers.iter().enumerate() {
            self.check_layer(index, layer)?;
        }
        if let Some(input_size) = self.embedding.layer_input_size {
            size("the size of a layer's input", input_size, 1 << 12)?;
        }
        let is_recurrent = self.layers.iter().any(|layer| layer.attention().is_none());
        refuse_if(
            is_recurrent && self.attentions().any(|own| own.mask != Mask::Causal),
            "it has recurrent layers beside attention that is windowed or not causal",
        )?;
        refuse_if(
            self.ropes.len() > MAX_ROPES,
            "it has more than 8 rotary embeddings",
        )?;
        for rope in &self.ropes {
            check_rope(rope)?;
        }
        self.check_experts()?;
        self.check_vision()?;
        refuse_if(
            self.embedding.token_types > Some(2),
            "it has more than two token types",
        )?;
        self.check_head()
    }

    fn check_layer(&self, index: usize, layer: &LayerSpec) -> Checked {
        match &layer.mixer {
            Mixer::Attention(attention) => {
                self.check_attention(attention)?;
                self.check_kv_source(index, attention)?;
            }
            Mixer::GatedDelta(scan) | Mixer::Mamba2(scan) => check_scan(scan)?,
            Mixer::ShortConv(conv) => check_taps(conv.taps)?,
        }
        if !layer.output_scale.is_none_or(f32::is_finite) {
            return Err(InvalidSpec::Factor);
        }
        if let Activation::ClampedSwiglu { alpha, limit } = layer.ffn.mlp().activation {
            positive([alpha, limit])?;
        }
        size("the feed-forward width", layer.ffn.mlp().width, 1 << 18)?;
        positive([layer.norms.epsilon])?;
        let has_output_norms = layer.norms.placement.normalises_output();
        refuse_if(
            has_output_norms && layer.norms.kind != NormKind::Rms,
            "a norm of an output is not an RMS norm",
        )?;
        if let FeedForward::Moe(moe) = &layer.ffn {
            check_mixture(moe)?;
            refuse_if(
                (moe.shared.is_some() || moe.has_branch_norms)
                    && layer.norms.placement == NormPlacement::Stream,
                "a norm that replaces the stream would be taken twice",
            )?;
        }
        Ok(())
    }

    fn check_kv_source(&self, layer: usize, attention: &AttentionSpec) -> Checked {
        let Some(source) = attention.kv_from else {
            return Ok(());
        };
        let source = self.layers[..layer]
            .get(source)
            .and_then(LayerSpec::attention);
        let fits = source.is_some_and(|source| {
            source.kv_from.is_none()
                && source.latent.is_none()
                && source.kv_shape() == attention.kv_shape()
                && source.mask == attention.mask
        });
        refuse_if(
            !fits,
            "a layer shares keys and values with one that is not like it",
        )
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
            let rotatable = attention
                .latent
                .map_or(head_size, |latent| latent.rope_size);
            size("the number of rotary dimensions", rope.dims, rotatable)?;
        }
        if let Some(latent) = attention.latent {
            check_latent(attention, latent)?;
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
        size("the number of experts in all layers", total, 1 << 16)?;
        let mut each = self.layers.iter().filter_map(|layer| layer.ffn.experts());
        refuse_if(
            each.any(|own| own != experts),
            "layers differ in their number of experts",
        )
    }

    fn check_head(&self) -> Checked {
        if let HeadOutput::Logits { scale, .. } = self.head.output {
            positive([scale, self.head.logit_cap.unwrap_or(1.0)])?;
        }
        for layer in &self.pooled_layers {
            size("the size of a layer after pooling", layer.size, 1 << 16)?;
        }
        let most_pooled_layers = self.pooling().map_or(0, |_| MAX_POOLED_LAYERS);
        refuse_if(
            self.pooled_layers.len() > most_pooled_layers,
            "it has too many layers after pooling, or no pooling",
        )?;
        refuse_if(
            self.reranker.is_some() && self.embedding_size() != 1,
            "a reranker does not end in one score",
        )?;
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

fn check_latent(attention: &AttentionSpec, latent: Latent) -> Checked {
    size("the rank of keys and values", latent.kv_rank, MAX_HEAD_SIZE)?;
    size(
        "the rank of queries",
        latent.query_rank.unwrap_or(1),
        1 << 14,
    )?;
    size("the size of a value", latent.value_size, MAX_HEAD_SIZE)?;
    size(
        "the rotated part of a head",
        latent.rope_size,
        attention.head_size - 1,
    )?;
    let cached = attention.kv_shape().head_size;
    size("the size of a latent head", cached, MAX_CACHED_HEAD_SIZE)?;
    refuse_if(
        attention.kv_heads != 1 || attention.is_gated || attention.qk_norm.is_some(),
        "latent attention has several KV heads, a gate or a norm of its keys",
    )
}

fn check_scan(scan: &ScanSpec) -> Checked {
    size("the number of recurrent heads", scan.heads, 1 << 10)?;
    size("the number of key heads", scan.key_heads, scan.heads)?;
    size("the size of a recurrent key", scan.key_size, MAX_HEAD_SIZE)?;
    size(
        "the size of a recurrent value",
        scan.value_size,
        MAX_HEAD_SIZE,
    )?;
    if !scan.heads.is_multiple_of(scan.key_heads) {
        return Err(InvalidSpec::Heads {
            heads: scan.heads,
            kv_heads: scan.key_heads,
        });
    }
    check_taps(scan.taps)
}

fn check_taps(taps: usize) -> Checked {
    size("the length of the convolution", taps, MAX_TAPS)?;
    refuse_if(taps == 1, "a convolution sees only one token")
}

fn check_mixture(moe: &MoeSpec) -> Checked {
    if let Some(shared) = moe.shared {
        size("the shared expert's width", shared.width, 1 << 18)?;
    }
    let Routing::Sigmoid(SigmoidRouting { groups, scale, .. }) = moe.routing else {
        return Ok(());
    };
    positive([scale])?;
    let Experts { count, used } = moe.experts;
    size(
        "the number of groups of experts",
        groups.count,
        count.div_ceil(2),
    )?;
    size("the number of groups used", groups.used, groups.count)?;
    refuse_if(
        !count.is_multiple_of(groups.count) || count / groups.count * groups.used < used,
        "the groups of experts are unequal, or too small for the experts that are used",
    )
}

fn check_rope(rope: &Rope) -> Checked {
    if let Some(growth) = rope.query_growth {
        size("the period of the queries' growth", growth.period, 1 << 26)?;
        positive([growth.beta])?;
    }
    size("the number of rotary dimensions", rope.dims, MAX_HEAD_SIZE)?;
    let has_axes = rope.axes.len() == rope.dims / 2 && rope.axes.iter().all(|axis| *axis < 3);
    if !rope.axes.is_empty() && !has_axes {
        return Err(InvalidSpec::RotaryDimensions(rope.dims));
    }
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
