//! Attention, plain or latent, and where its queries, keys and values lie in a row.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::batch::Chunk;
use crate::kv_shape::{KvShape, KvType};
use crate::rows::LANES;
use crate::spec::is_default;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    pub mask: Mask,
    /// An index into the model's `ropes`, or `None` if queries and keys are not rotated.
    pub rope: Option<usize>,
    pub qk_norm: Option<QkNorm>,
    pub biases: AttentionBiases,
    /// Each head of the values is scaled to a root mean square of one.
    #[serde(default)]
    pub normalises_values: bool,
    /// The result is multiplied by the sigmoid of one more projection.
    #[serde(default)]
    pub is_gated: bool,
    /// Each head has a learned score that takes a share of the softmax, and adds no value.
    #[serde(default)]
    pub has_sinks: bool,
    /// An earlier layer whose keys and values this one reads, and so has none of its own.
    #[serde(default)]
    pub kv_from: Option<usize>,
    #[serde(default)]
    pub latent: Option<Latent>,
    /// A token of an image's tile also sees the tile's later tokens, as in Gemma.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sees_whole_tiles: bool,
    /// A setting of the server, so no file stores it.
    #[serde(skip)]
    pub kv_type: KvType,
}

/// Latent attention, as in DeepSeek V3. All heads' keys and values are projections of one short
/// vector, and only that is cached, as a single KV head.
///
/// So each query is projected into that vector's space, and each result out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Latent {
    /// Queries pass through a vector of this size, if there is one.
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// The end of each head, which is rotated. For keys it is cached beside the latent vector.
    pub rope_size: usize,
    pub value_size: usize,
}

/// Which positions a token attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    /// Its own and all earlier ones.
    Causal,
    /// This many of the latest, its own included.
    Window(usize),
    /// The whole prompt, as in an encoder.
    Bidirectional,
    /// Its own, and this many on either side, as in ModernBERT.
    Around(usize),
}

impl Mask {
    pub fn is_causal(self) -> bool {
        matches!(self, Self::Causal | Self::Window(_))
    }

    /// The most positions that a token sees up to and with its own.
    pub fn lookback(self) -> Option<usize> {
        match self {
            Self::Window(window) => Some(window),
            Self::Around(radius) => Some(radius.saturating_add(1)),
            Self::Causal | Self::Bidirectional => None,
        }
    }
}

/// All that decides which positions a token sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub mask: Mask,
    pub sees_whole_tiles: bool,
}

impl Reach {
    /// Where what the chunk's tokens see after themselves ends. Zero if they see nothing there.
    pub fn horizon(self, chunk: &Chunk) -> usize {
        match self.mask.is_causal() {
            true => usize::from(self.sees_whole_tiles) * chunk.tile_end,
            false => chunk.tile_end.max(chunk.positions().end),
        }
    }

    /// The positions that a token of the chunk sees. Neither end falls from one token to the next.
    pub fn seen(self, chunk: &Chunk, token: usize) -> Range<usize> {
        let next = chunk.position + token + 1;
        let end = match self.mask {
            Mask::Around(radius) => self.horizon(chunk).min(next.saturating_add(radius)),
            _ => self.horizon(chunk).max(next),
        };
        next.saturating_sub(self.mask.lookback().unwrap_or(next))..end
    }
}

/// An RMS norm of the queries and of the keys, before they are rotated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QkNorm {
    /// Each head is normalised by itself, and the heads share `head_size` weights.
    PerHead,
    /// All heads are normalised as one vector, with a weight for each value.
    AllHeads,
}

/// Which of attention's matrices have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionBiases {
    pub query: bool,
    pub key: bool,
    pub value: bool,
    pub output: bool,
}

/// Where things start in a row that begins with the queries, and where that row ends.
#[derive(Clone, Copy)]
pub struct QkvColumns {
    pub keys: usize,
    pub values: usize,
    /// The gate, or what latent attention makes its queries from.
    pub rest: usize,
    /// The queries of latent attention before they are projected, and later its results.
    pub latent_heads: usize,
    pub end: usize,
}

impl AttentionSpec {
    /// Llama's: causal, with the model's first RoPE and nothing more.
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            scale: 1.0 / (head_size as f32).sqrt(),
            mask: Mask::Causal,
            rope: Some(0),
            qk_norm: None,
            biases: AttentionBiases::default(),
            normalises_values: false,
            is_gated: false,
            has_sinks: false,
            kv_from: None,
            latent: None,
            sees_whole_tiles: false,
            kv_type: KvType::F16,
        }
    }

    /// The width of the queries, as they meet the cached keys.
    pub fn query_width(&self) -> usize {
        self.heads * self.kv_shape().head_size
    }

    pub fn key_width(&self) -> usize {
        self.kv_heads * self.kv_shape().head_size
    }

    /// The width of all heads' weighted sums of cached values.
    pub fn result_width(&self) -> usize {
        self.heads * self.kv_shape().value_size()
    }

    pub fn heads_per_kv_head(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn kv_shape(&self) -> KvShape {
        let padded = |latent: Latent| {
            latent.kv_rank.next_multiple_of(LANES) + latent.rope_size.next_multiple_of(LANES)
        };
        KvShape {
            kv_heads: self.kv_heads,
            head_size: self.latent.map_or(self.head_size, padded),
            latent_size: self.latent.map(|latent| latent.kv_rank),
            kv_type: self.kv_type,
        }
    }

    pub fn window(&self) -> Option<usize> {
        match self.mask {
            Mask::Window(window) => Some(window),
            Mask::Causal | Mask::Bidirectional | Mask::Around(_) => None,
        }
    }

    pub fn reach(&self) -> Reach {
        Reach {
            mask: self.mask,
            sees_whole_tiles: self.sees_whole_tiles,
        }
    }

    pub fn columns(&self) -> QkvColumns {
        let padded = |width: usize| width.next_multiple_of(LANES);
        let keys = padded(self.query_width());
        let key_width = match self.kv_from {
            None => padded(self.key_width()),
            Some(_) => 0,
        };
        let Some(latent) = self.latent else {
            let rest = keys + 2 * key_width;
            let end = if self.is_gated { rest + keys } else { rest };
            return QkvColumns {
                keys,
                values: keys + key_width,
                rest,
                latent_heads: end,
                end,
            };
        };
        let rest = keys + key_width;
        let latent_heads = rest + padded(latent.query_rank.unwrap_or(0));
        let widest_head = self.head_size.max(padded(latent.value_size));
        QkvColumns {
            keys,
            values: keys,
            rest,
            latent_heads,
            end: latent_heads + padded(self.heads * widest_head),
        }
    }
}
