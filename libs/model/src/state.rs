//! What a layer remembers of a sequence.

use std::ops::Range;

use crate::kv_shape::{BLOCK_TOKENS, KvShape};
use crate::rows::LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSpec {
    /// Keys and values for every position.
    Full(KvShape),
    /// Keys and values for the latest `window` positions.
    Window { shape: KvShape, window: usize },
    /// Keys and values that are valid only in the step that made them, as an encoder's are.
    Transient(KvShape),
    /// A state of fixed size. It cannot be cut back, so a prefix is reused only from a checkpoint.
    Recurrent(StateShape),
}

impl StateSpec {
    /// `None` for a recurrent state.
    pub fn kv_shape(self) -> Option<KvShape> {
        match self {
            Self::Full(shape) | Self::Window { shape, .. } | Self::Transient(shape) => Some(shape),
            Self::Recurrent(_) => None,
        }
    }

    /// The size of one layer's part of a block.
    pub fn host_bytes(self) -> usize {
        match self {
            Self::Full(shape) | Self::Window { shape, .. } | Self::Transient(shape) => {
                shape.host_bytes()
            }
            Self::Recurrent(shape) => shape.part_bytes(),
        }
    }

    /// The blocks of one recurrent state, and zero for keys and values.
    pub fn state_blocks(self) -> usize {
        match self {
            Self::Recurrent(shape) => shape.blocks(),
            Self::Full(_) | Self::Window { .. } | Self::Transient(_) => 0,
        }
    }

    /// The first KV block that the token at `position`, or any later one, attends to.
    pub fn first_block(self, position: usize) -> usize {
        match self {
            Self::Window { window, .. } => (position + 1).saturating_sub(window) / BLOCK_TOKENS,
            Self::Full(_) | Self::Transient(_) | Self::Recurrent(_) => 0,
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
            // The state that a step reads, and the one that it writes.
            Self::Recurrent(shape) => 2 * shape.blocks(),
        }
    }
}

/// The recurrent state of one layer, in f32. It is cut into pieces of one size, so that it can lie
/// in any blocks of the KV pool, and so that a piece is one thread's task.
///
/// A piece is made of lines of sixteen values. First come the tiles of a scan, with a line for each
/// dimension of the keys. The other pieces have the convolution's past inputs: for each sixteen
/// channels, a line for each earlier token, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateShape {
    pub tiles: usize,
    pub pieces: usize,
    pub piece_lines: usize,
    /// How many times sixteen channels a piece of the convolution has.
    pub piece_vectors: usize,
    pub pieces_per_block: usize,
}

impl StateShape {
    /// All in one block.
    pub(crate) fn new(channels: usize, taps: usize, tiles: usize, piece_lines: usize) -> Self {
        let piece_vectors = piece_lines / (taps - 1);
        let pieces = tiles + channels.div_ceil(LANES * piece_vectors);
        Self {
            tiles,
            pieces,
            piece_lines,
            piece_vectors,
            pieces_per_block: pieces,
        }
    }

    /// The same, spread over blocks that have about `bytes` for each layer.
    pub(crate) fn in_parts_of(self, bytes: usize) -> Self {
        Self {
            pieces_per_block: (bytes / self.piece_bytes()).clamp(1, self.pieces),
            ..self
        }
    }

    pub fn convolution_pieces(self) -> Range<usize> {
        self.tiles..self.pieces
    }

    pub fn piece_bytes(self) -> usize {
        4 * LANES * self.piece_lines
    }

    pub fn blocks(self) -> usize {
        self.pieces.div_ceil(self.pieces_per_block)
    }

    fn part_bytes(self) -> usize {
        self.pieces_per_block * self.piece_bytes()
    }
}
