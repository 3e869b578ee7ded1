//! Keeps the tiles of recent images, since a conversation sends each of them again on every turn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use jitllm_proto::worker::Tile;

const MAX_BYTES: usize = 128 << 20;
const MAX_IMAGES: usize = 1024;

#[derive(PartialEq)]
pub struct CacheKey {
    /// Each key has its own images, or a quick reply would tell of other keys'.
    pub owner: u64,
    pub model_digest: String,
    pub file_hash: [u8; 32],
}

/// The most recently used image is the first.
#[derive(Default)]
pub struct TileCache(Mutex<VecDeque<(CacheKey, Arc<[Tile]>)>>);

impl TileCache {
    pub(super) fn get(&self, key: &CacheKey) -> Option<Arc<[Tile]>> {
        let mut images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = images.iter().position(|(own, _)| own == key)?;
        let image = images.remove(index)?;
        let tiles = image.1.clone();
        images.push_front(image);
        Some(tiles)
    }

    pub(super) fn add(&self, key: CacheKey, tiles: Arc<[Tile]>) {
        let mut images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        images.retain(|(own, _)| *own != key);
        images.push_front((key, tiles));
        images.truncate(MAX_IMAGES);
        let mut bytes = 0;
        images.retain(|(_, tiles)| {
            bytes += tiles.iter().map(|tile| tile.pixels.len()).sum::<usize>();
            bytes <= MAX_BYTES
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
        let tiles = Arc::from([Tile {
            pixels: vec![0; MAX_BYTES / 2].into(),
            ..Tile::default()
        }]);
        let cache = TileCache::default();
        cache.add(key(0, 1), Arc::clone(&tiles));
        cache.add(key(0, 2), Arc::clone(&tiles));
        assert!(cache.get(&key(0, 1)).is_some());
        cache.add(key(0, 3), tiles);
        let held = [(0, 1), (0, 2), (0, 3), (7, 3)];
        let held = held.map(|(owner, image)| cache.get(&key(owner, image)).is_some());
        assert_eq!(held, [true, false, true, false]);
    }
}
