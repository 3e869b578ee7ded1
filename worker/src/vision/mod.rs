//! Turns the tiles of images into embeddings, a piece at a time, and keeps the latest results.

mod embeddings;
mod encoding;
mod page_fetch;
#[cfg(test)]
mod tests;
mod tower;

pub use embeddings::{EmbeddingCache, Embeddings, TileKey};
pub use encoding::{Encoding, PieceCosts};
pub use page_fetch::PageFetch;
pub use tower::Tower;
