//! The kernels of recurrent layers. Each takes one piece of a state through a chunk's tokens.
//!
//! They go token by token, in one order of operations, so a prompt gives the same bits however it
//! is cut into chunks. The piece stays in the first-level cache meanwhile.

mod convolve;
mod scan;
#[cfg(test)]
mod tests;

pub use convolve::Convolve;
pub use scan::{ScanTile, TileColumns};

use crate::LANES;

pub type Line = [f32; LANES];

/// A piece of a sequence's state before a step, and the place for it after the step.
pub struct Piece<'a> {
    /// `None` at the start of a sequence.
    pub before: Option<&'a [Line]>,
    pub after: &'a mut [Line],
}

impl<'a> Piece<'a> {
    /// A copy to work on. The old state stays valid until the step is committed.
    #[inline(always)]
    fn into_copy(self) -> &'a mut [Line] {
        match self.before {
            Some(before) => self.after.copy_from_slice(before),
            None => self.after.fill([0.0; LANES]),
        }
        self.after
    }
}
