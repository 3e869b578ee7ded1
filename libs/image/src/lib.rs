//! Turns an image's file into the tiles that a vision tower takes, as the model's processor in
//! transformers does.
//!
//! [`ImageFile::open`] checks the limits, and a [`Layout`] then gives the tokens. Neither decodes
//! a pixel: only [`Layout::tiles`] does.

mod error;
mod file;
mod framing;
mod layout;
mod markers;
mod pixels;
mod sizes;

pub use error::Error;
pub use file::{ImageFile, MAX_FILE_BYTES};
pub use layout::Layout;
pub use markers::{Markers, Piece};
pub use sizes::Size;
