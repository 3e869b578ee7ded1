//! The embeddings of recent tiles, for an image that comes again after other text.

use std::collections::VecDeque;
use std::sync::Arc;

/// For each token of a tile: its embedding, and then those of the tower's taps.
pub type Embeddings = Arc<Vec<f32>>;

#[derive(Clone, Copy, PartialEq)]
pub struct TileKey {
    /// A hit shows in the reply's timing, so owners do not share.
    pub owner: u64,
    pub digest: [u8; 32],
}

/// The least recently used comes first.
#[derive(Default)]
pub struct EmbeddingCache(VecDeque<(TileKey, Embeddings)>);

impl EmbeddingCache {
    pub fn get(&mut self, key: TileKey) -> Option<Embeddings> {
        let index = self.0.iter().position(|(known, _)| *known == key)?;
        let (_, embeddings) = self.0.remove(index)?;
        self.insert(key, embeddings.clone());
        Some(embeddings)
    }

    pub fn insert(&mut self, key: TileKey, embeddings: Embeddings) {
        self.0.push_back((key, embeddings));
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(_, own)| 4 * own.len() as u64).sum()
    }

    /// Those that a sequence holds stay, so that they are still counted.
    pub fn shrink_to(&mut self, most_bytes: u64) {
        let mut bytes = self.bytes();
        self.0.retain(|(_, own)| {
            let stays = bytes <= most_bytes || Arc::strong_count(own) > 1;
            bytes -= if stays { 0 } else { 4 * own.len() as u64 };
            stays
        });
    }
}
