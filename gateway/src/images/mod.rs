//! Takes a request's attachments to the tiles that a worker encodes, in two steps. Opening reads
//! only headers, which is enough to count tokens. Decoding follows once the prompt is known to fit.

mod cache;
mod fetch;
mod memory;
mod notes;
mod open;
mod tiles;

pub use cache::TileCache;
pub use fetch::Fetcher;
pub use notes::leave_out_all;
pub use open::open_images;
pub use tiles::add_tiles;
