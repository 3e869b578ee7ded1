//! The form in which the host stores one layer's keys and values.

use std::fmt;
use std::str::FromStr;

/// The positions in one KV block, which is the unit in which the KV cache is allocated and shared.
pub const BLOCK_TOKENS: usize = 32;
/// The values in a strip, and the dimensions in a slab.
pub const STRIP: usize = 32;
/// A slab's scales: an f16 for each position of a block.
pub const SLAB_SCALE_BYTES: usize = 2 * BLOCK_TOKENS;

/// The `-kv-type` flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    #[default]
    F16,
    /// Signed bytes, with an f16 scale for each 32 dimensions of a key or a value.
    Q8_0,
}

impl KvType {
    /// Of one value, without its share of a scale.
    #[inline]
    pub const fn value_bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::Q8_0 => 1,
        }
    }

    /// Larger values are stored as this. It is finite in f16, also as 127 times a rounded scale.
    #[inline]
    pub const fn largest(self) -> f32 {
        match self {
            Self::F16 => 65504.0,
            Self::Q8_0 => 127.0 * 512.0,
        }
    }
}

impl FromStr for KvType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "q8_0" => Ok(Self::Q8_0),
            _ => Err("write f16 or q8_0".into()),
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The keys and values of one layer.
///
/// In host memory and on disk, a layer's part of a KV block holds one KV head after another. A
/// head has its keys, as a strip of the 32 positions for each dimension. Its values follow
/// in slabs of 32 dimensions, with a strip for each position. Attention can then form both its
/// scores and its results as weighted sums of strips.
///
/// With [`KvType::Q8_0`], the head starts with the scales of each slab of the keys, and then of the
/// values. A latent head is its own key and value, and has only the form of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub kv_heads: usize,
    pub head_size: usize,
    /// For latent attention: how many of a key's first dimensions are also its value.
    pub latent_size: Option<usize>,
    pub kv_type: KvType,
}

impl KvShape {
    #[inline]
    pub fn value_size(self) -> usize {
        self.latent_size.unwrap_or(self.head_size)
    }

    /// The slabs that a result is summed from.
    #[inline]
    pub fn value_slabs(self) -> usize {
        self.value_size().div_ceil(STRIP)
    }

    #[inline]
    pub fn key_strips(self) -> usize {
        match self.latent_size {
            None => self.head_size,
            Some(_) => 0,
        }
    }

    #[inline]
    pub fn key_slabs(self) -> usize {
        self.key_strips().div_ceil(STRIP)
    }

    #[inline]
    pub fn head_strips(self) -> usize {
        self.key_strips() + self.head_size.div_ceil(STRIP) * BLOCK_TOKENS
    }

    /// The slabs of a head that have scales, which are all or none.
    #[inline]
    pub fn scaled_slabs(self) -> usize {
        match self.kv_type {
            KvType::F16 => 0,
            KvType::Q8_0 => self.key_slabs() + self.head_size.div_ceil(STRIP),
        }
    }

    /// In whole cache lines.
    #[inline]
    pub fn head_bytes(self) -> usize {
        self.strip_offset(self.head_strips()).next_multiple_of(64)
    }

    /// The size of the layer's part of a KV block.
    #[inline]
    pub fn host_bytes(self) -> usize {
        self.kv_heads * self.head_bytes()
    }

    /// In bytes from the start of a head.
    #[inline]
    pub fn strip_offset(self, strip: usize) -> usize {
        self.scaled_slabs() * SLAB_SCALE_BYTES + strip * STRIP * self.kv_type.value_bytes()
    }

    /// The byte at which one dimension of a key lies. `token` counts within the block.
    pub fn key_offset(self, head: usize, token: usize, dim: usize) -> usize {
        head * self.head_bytes() + self.strip_offset(dim) + token * self.kv_type.value_bytes()
    }

    /// The same for a value.
    pub fn value_offset(self, head: usize, token: usize, dim: usize) -> usize {
        let strip = self.key_strips() + dim / STRIP * BLOCK_TOKENS + token;
        let within = dim % STRIP * self.kv_type.value_bytes();
        head * self.head_bytes() + self.strip_offset(strip) + within
    }

    /// The same for a scale. `slab` counts those of the keys first.
    pub fn scale_offset(self, head: usize, token: usize, slab: usize) -> usize {
        head * self.head_bytes() + slab * SLAB_SCALE_BYTES + 2 * token
    }
}
