//! Keeps the tiles of recent images, since a conversation sends each of them again on every turn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use jitllm_proto::worker::Tile;

use crate::memory::account::Memory;
use crate::memory::charge::Charge;
use crate::memory::ledger::Purpose;

/// The cache gets one part in this many of the gateway's memory.
const MEMORY_SHARE: usize = 12;
const MAX_IMAGES: usize = 1024;

#[derive(PartialEq)]
pub struct CacheKey {
    /// Each key has its own images, or a quick reply would tell of other keys'.
    pub owner: u64,
    pub model_digest: String,
    pub file_hash: [u8; 32],
}

struct CachedImage {
    key: CacheKey,
    tiles: Arc<[Tile]>,
    _memory: Charge,
}

fn pixel_bytes(tiles: &[Tile]) -> usize {
    tiles.iter().map(|tile| tile.pixels.len()).sum()
}

/// The most recently used image is the first.
#[derive(Default)]
pub struct TileCache(Mutex<VecDeque<CachedImage>>);

impl TileCache {
    pub(super) fn get(&self, key: &CacheKey) -> Option<Arc<[Tile]>> {
        let mut images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = images.iter().position(|image| image.key == *key)?;
        let image = images.remove(index)?;
        let tiles = image.tiles.clone();
        images.push_front(image);
        Some(tiles)
    }

    /// An image is left out if there is no memory for it.
    pub(super) fn add(&self, key: CacheKey, tiles: Arc<[Tile]>, memory: &Memory) {
        let mut charge = Charge::new(&memory.open_account(), Purpose::Work);
        if charge.try_grow_to(pixel_bytes(&tiles)).is_err() {
            return;
        }
        let most_bytes = memory.usage().limit_bytes / MEMORY_SHARE;
        let mut images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        images.retain(|image| image.key != key);
        images.push_front(CachedImage {
            key,
            tiles,
            _memory: charge,
        });
        images.truncate(MAX_IMAGES);
        let mut bytes = 0;
        images.retain(|image| {
            bytes += pixel_bytes(&image.tiles);
            bytes <= most_bytes
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_that_was_used_least_recently_goes_first() {
        let key = |owner, image| CacheKey {
            owner,
            model_digest: String::new(),
            file_hash: [image; 32],
        };
        let limit = 240 << 20;
        let memory = Memory::new(limit);
        let tiles = Arc::from([Tile {
            pixels: vec![0; limit / MEMORY_SHARE / 2].into(),
            ..Tile::default()
        }]);
        let cache = TileCache::default();
        cache.add(key(0, 1), Arc::clone(&tiles), &memory);
        cache.add(key(0, 2), Arc::clone(&tiles), &memory);
        assert!(cache.get(&key(0, 1)).is_some());
        cache.add(key(0, 3), tiles, &memory);
        let held = [(0, 1), (0, 2), (0, 3), (7, 3)];
        let held = held.map(|(owner, image)| cache.get(&key(owner, image)).is_some());
        assert_eq!(held, [true, false, true, false]);
    }
}
