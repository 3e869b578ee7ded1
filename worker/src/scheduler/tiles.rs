//! The tiles of images in a prompt: their tokens in caches, and their rows in a batch.

use std::ops::Range;
use std::sync::Arc;

use jitllm_model::{Batch, ImageRows, Place, Tile};
use sha2::{Digest, Sha256};

use super::event::EventKind;
use super::sequence::Sequence;
use super::{Request, Scheduler};
use crate::vision::{Embeddings, TileKey};

/// So many of a tile's tokens hold as many bits as its digest.
const TELLING_TOKENS: usize = 8;

/// How a model treats the tokens of a tile.
#[derive(Clone, Copy, Default)]
pub struct TileRules {
    /// The pixels on a token's side. Zero for a model that cannot see.
    pub token_side: usize,
    /// They all see each other, so they must be in one step.
    pub is_whole: bool,
    /// Beside running streams, the engine takes such a tile through the model between steps.
    pub may_spread: bool,
    /// They rotate with their rows and columns.
    pub has_axes: bool,
}

pub struct PromptTile {
    /// Of its first token.
    pub position: usize,
    pub key: TileKey,
    pub tile: Arc<Tile>,
    /// Only from when it is encoded until its tokens are computed.
    pub embeddings: Option<Embeddings>,
}

impl TileRules {
    fn positions(self, own: &PromptTile) -> Range<usize> {
        let [rows, columns] = own.tile.grid(self.token_side);
        own.position..own.position + rows * columns
    }

    /// Gives each tile tokens that follow from its content, since all have the same placeholders.
    pub(super) fn name_tiles(self, request: &mut Request) {
        for own in &request.tiles {
            let tokens = request.tokens[self.positions(own)].chunks_mut(TELLING_TOKENS);
            for (index, tokens) in (0u32..).zip(tokens) {
                let bits = Sha256::new_with_prefix(own.key.digest)
                    .chain_update(index.to_le_bytes())
                    .finalize();
                for (token, bits) in tokens.iter_mut().zip(bits.as_chunks().0) {
                    *token = Batch::IMAGE_TOKEN | u32::from_le_bytes(*bits);
                }
            }
        }
    }

    /// Takes the last token off a prompt, with all of its tile. Returns the new length.
    pub(super) fn cut_before_last_token(self, request: &mut Request) -> usize {
        let len = request.prompt_len;
        let last_tile = request.tiles.pop_if(|own| self.positions(own).end == len);
        request.prompt_len = last_tile.map_or(len - 1, |own| own.position);
        request.tokens.truncate(request.prompt_len);
        request.prompt_len
    }

    /// The start of the tile of which a match of `len` has too few tokens to rule out chance.
    pub(super) fn doubtful_tile(self, request: &Request, len: usize) -> Option<usize> {
        let mut tiles = request.tiles.iter().map(|own| self.positions(own));
        let holds_end =
            |own: &Range<usize>| own.start < len && len < own.end.min(own.start + TELLING_TOKENS);
        tiles.find(holds_end).map(|own| own.start)
    }

    /// Where a sequence's next chunk must end at the latest, and whether it must reach there.
    pub(super) fn chunk_limit(self, sequence: &Sequence) -> (usize, bool) {
        let next = sequence.computed;
        for own in &sequence.request.tiles {
            let positions = self.positions(own);
            if positions.end <= next {
                continue;
            }
            if own.embeddings.is_none() || self.is_whole && positions.start > next {
                return (positions.start.max(next), false);
            }
            if self.is_whole {
                return (positions.end, true);
            }
        }
        (sequence.len(), false)
    }

    /// Describes the tiles among the batch's last chunk, which has these `rows`.
    pub(super) fn add_to_batch<'a>(
        self,
        request: &'a Request,
        rows: Range<usize>,
        batch: &mut Batch<'a>,
    ) {
        let Some(chunk) = batch.chunks.last_mut() else {
            return;
        };
        let positions = chunk.positions();
        let row_of = |position: usize| rows.start + position - positions.start;
        for own in &request.tiles {
            let all = self.positions(own);
            let shared = all.start.max(positions.start)..all.end.min(positions.end);
            let Some(embeddings) = own.embeddings.as_ref().filter(|_| !shared.is_empty()) else {
                continue;
            };
            let width = embeddings.len() / all.len();
            batch.images.push(ImageRows {
                rows: row_of(shared.start)..row_of(shared.end),
                embeddings: &embeddings[(shared.start - all.start) * width..]
                    [..shared.len() * width],
            });
            if self.is_whole {
                chunk.tile_end = all.end;
            }
        }
        if self.has_axes && !request.tiles.is_empty() {
            let places = positions
                .clone()
                .map(|position| self.place(request, position));
            batch.places.extend(rows.clone().zip(places));
        }
    }

    /// A tile counts as long as its longer side.
    fn place(self, request: &Request, position: usize) -> Place {
        let mut saved = 0;
        for own in request
            .tiles
            .iter()
            .take_while(|own| own.position <= position)
        {
            let [rows, columns] = own.tile.grid(self.token_side);
            let (start, token) = (own.position - saved, position - own.position);
            if token < rows * columns {
                return [start, start + token / columns, start + token % columns];
            }
            saved += rows * columns - rows.max(columns);
        }
        [position - saved; 3]
    }

    /// The length of the sequence's next chunk, if that is a whole tile and has no output.
    pub(super) fn spreadable(self, sequence: &Sequence) -> Option<usize> {
        let (end, is_whole) = self.chunk_limit(sequence);
        let has_output = end == sequence.len() || sequence.request.scores_prompt;
        (is_whole && self.may_spread && !has_output).then(|| end - sequence.computed)
    }

    pub(super) fn release_computed(self, sequence: &mut Sequence) {
        for own in &mut sequence.request.tiles {
            if self.positions(own).end <= sequence.computed {
                own.embeddings = None;
            }
        }
    }

    /// The index of the tile that a sequence cannot go on without.
    pub(super) fn awaited(self, sequence: &Sequence) -> Option<usize> {
        let is_awaited = |own: &PromptTile| {
            own.embeddings.is_none() && self.positions(own).contains(&sequence.computed)
        };
        let is_ready = !sequence.is_paused && !sequence.is_restoring;
        sequence
            .request
            .tiles
            .iter()
            .position(is_awaited)
            .filter(|_| is_ready)
    }
}

impl Scheduler {
    /// In order of rank, each with the id of the sequence that waits for its embeddings.
    pub fn awaited_tiles(&mut self) -> impl Iterator<Item = (u64, &mut PromptTile)> {
        let rules = self.limits.tiles;
        self.running.iter_mut().filter_map(move |sequence| {
            let index = rules.awaited(sequence)?;
            Some((sequence.id(), &mut sequence.request.tiles[index]))
        })
    }

    pub fn note_encoded(&mut self, id: u64, seconds: f64) {
        self.emit(id, EventKind::Encoded { seconds });
    }
}
