//! What a layer remembers of a sequence, and the form in which the host stores it.

/// The positions in one KV block, which is the unit in which the KV cache is allocated and shared.
pub const BLOCK_TOKENS: usize = 32;
/// A strip is this many f16 values, which is one cache line.
pub const STRIP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSpec {
    /// Keys and values for every position.
    Full(KvShape),
    /// Keys and values for the latest `window` positions.
    Window { shape: KvShape, window: usize },
    /// Keys and values that are valid only in the step that made them, as an encoder's are.
    Transient(KvShape),
}

impl StateSpec {
    pub fn shape(self) -> KvShape {
        match self {
            Self::Full(shape) | Self::Window { shape, .. } | Self::Transient(shape) => shape,
        }
    }

    /// The first KV block that the token at `position`, or any later one, attends to.
    pub fn first_block(self, position: usize) -> usize {
        match self {
            Self::Window { window, .. } => (position + 1).saturating_sub(window) / BLOCK_TOKENS,
            Self::Full(_) | Self::Transient(_) => 0,
        }
    }

    /// The most KV blocks that a sequence of `tokens` holds at once, if no step adds more than
    /// `chunk_tokens` to it.
    pub fn peak_blocks(self, tokens: usize, chunk_tokens: usize) -> usize {
        let all = tokens.div_ceil(BLOCK_TOKENS);
        match self {
            Self::Window { window, .. } => {
                // The positions in use may start in the middle of a block.
                all.min((window - 1 + chunk_tokens).div_ceil(BLOCK_TOKENS) + 1)
            }
            Self::Full(_) | Self::Transient(_) => all,
        }
    }
}

/// The keys and values of one layer.
///
/// In host memory and on disk, a layer's part of a KV block holds one KV head after another. A
/// head starts with its keys, as a strip of the 32 positions for each dimension. Its values follow
/// in slabs of 32 dimensions, with a strip for each position. Attention can then form both its
/// scores and its results as weighted sums of strips.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub kv_heads: usize,
    pub head_size: usize,
}

impl KvShape {
    #[inline]
    pub fn slabs(self) -> usize {
        self.head_size.div_ceil(STRIP)
    }

    #[inline]
    pub fn head_strips(self) -> usize {
        self.head_size + self.slabs() * BLOCK_TOKENS
    }

    /// The size of the layer's part of a KV block.
    #[inline]
    pub fn host_bytes(self) -> usize {
        self.kv_heads * self.head_strips() * STRIP * 2
    }

    /// Where one dimension of a key lies, counted in f16 values. `token` counts within the block.
    pub fn key_index(self, head: usize, token: usize, dim: usize) -> usize {
        (head * self.head_strips() + dim) * STRIP + token
    }

    /// The same for a value.
    pub fn value_index(self, head: usize, token: usize, dim: usize) -> usize {
        let strip = self.head_size + dim / STRIP * BLOCK_TOKENS + token;
        (head * self.head_strips() + strip) * STRIP + dim % STRIP
    }
}
