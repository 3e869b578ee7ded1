//! Takes a request's attachments to the tiles that a worker encodes, in two steps. Opening reads
//! only headers, which is enough to count tokens. Decoding follows once the prompt is known to fit.

pub mod cache;
pub mod fetch;
pub mod notes;
pub mod open;
pub mod tiles;
