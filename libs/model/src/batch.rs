//! The work of one step: prompt chunks and single decode tokens of any sequences, side by side.

use std::ops::Range;

use crate::sampling::SampleRequest;
use crate::vision::Tile;

/// For one KV group of a sequence: the block that holds each 32 positions.
///
/// A recurrent group lists the blocks of the state that a step reads, and then those of the state
/// that it writes. At position 0 nothing is read.
pub type BlockTable = Vec<u32>;

/// Stands in a [`BlockTable`] for a block that the sequence does not have, such as one that
/// the group's window has left behind.
pub const NO_BLOCK: u32 = u32::MAX;

/// The most that a batch holds, which sets the size of a backend's buffers.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub tokens: usize,
    /// The most tokens of any one sequence.
    pub chunk_tokens: usize,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    /// The position of the first token.
    pub position: usize,
    pub len: usize,
    /// A table for each KV group, up to the block of the last token.
    pub tables: &'a [BlockTable],
    /// If all its tokens are of one tile, the position after that tile. Otherwise zero.
    pub tile_end: usize,
}

/// Where a token is for its rotation: in the text, and in the rows and the columns of an image.
pub type Place = [usize; 3];

/// Consecutive tokens that stand for a part of an image.
pub struct ImageRows<'a> {
    pub rows: Range<usize>,
    /// For each token: its embedding, and then one from each of the tower's taps.
    pub embeddings: &'a [f32],
}

impl ImageRows<'_> {
    /// Each row, with its embedding of this index and width.
    pub fn each(&self, index: usize, width: usize) -> impl Iterator<Item = (usize, &[f32])> {
        let tokens = self
            .embeddings
            .chunks_exact(self.embeddings.len() / self.rows.len());
        let own = tokens.map(move |all| &all[index * width..][..width]);
        self.rows.clone().zip(own)
    }
}

impl Chunk<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.len
    }
}

/// Which of a program's ops a batch goes through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    #[default]
    Model,
    /// The prediction head. A row has the final state at its position, and the token after that.
    Prediction,
}

#[derive(Default)]
pub struct Batch<'a> {
    pub part: Part,
    pub chunks: Vec<Chunk<'a>>,
    /// The chunks' tokens, end to end. A token's index here is its row in every buffer.
    pub tokens: Vec<u32>,
    /// The rows whose outputs are wanted, in rising order.
    pub output_rows: Vec<usize>,
    /// One for each of those rows.
    pub requests: Vec<SampleRequest<'a>>,
    pub images: Vec<ImageRows<'a>>,
    /// The rows that are not simply at their positions, and where they are.
    pub places: Vec<(usize, Place)>,
    /// The rows of the second text of each pair.
    pub second_texts: Vec<Range<usize>>,
    /// For a tower, whose tokens are this tile's patches at their places.
    pub tile: Option<&'a Tile>,
}

impl<'a> Batch<'a> {
    /// A token with this bit stands for a part of an image. Its other bits tell images apart in
    /// caches, and the model takes it for token 0.
    pub const IMAGE_TOKEN: u32 = 1 << 31;

    pub fn vocabulary_id(token: u32) -> u32 {
        if token < Self::IMAGE_TOKEN { token } else { 0 }
    }

    /// Adds a chunk, and returns its rows.
    pub fn push(
        &mut self,
        tokens: &[u32],
        position: usize,
        tables: &'a [BlockTable],
    ) -> Range<usize> {
        let first_row = self.tokens.len();
        self.chunks.push(Chunk {
            position,
            len: tokens.len(),
            tables,
            tile_end: 0,
        });
        self.tokens.extend(tokens);
        first_row..self.tokens.len()
    }

    /// Asks for the output of a row, which must come after those asked for so far.
    pub fn request(&mut self, row: usize, request: SampleRequest<'a>) {
        self.output_rows.push(row);
        self.requests.push(request);
    }

    /// The tokens of just the output rows.
    pub fn output_chunks(&self) -> Vec<Chunk<'a>> {
        let mut kept = Vec::new();
        let mut rows = &self.output_rows[..];
        let mut first_row = 0;
        for chunk in &self.chunks {
            let count = rows.partition_point(|row| *row < first_row + chunk.len);
            let runs = rows[..count].chunk_by(|a, b| a + 1 == *b);
            kept.extend(runs.map(|run| Chunk {
                position: chunk.position + run[0] - first_row,
                len: run.len(),
                ..*chunk
            }));
            rows = &rows[count..];
            first_row += chunk.len;
        }
        kept
    }

    /// The place of each row.
    pub fn all_places(&self) -> Vec<Place> {
        let mut places: Vec<_> = self.positions().map(|position| [position; 3]).collect();
        for (row, place) in &self.places {
            places[*row] = *place;
        }
        places
    }

    /// The position of each row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().flat_map(Chunk::positions)
    }
}
