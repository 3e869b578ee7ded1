//! Joins a checkpoint's MXFP4 codes and exponents, which are two tensors, into GGUF's blocks.

use jitllm_container::WeightType;

use super::{Published, View};
use crate::Error;
use crate::input::Region;

/// Bytes that the 32 codes of a block take.
pub(crate) const CODE_BYTES: usize = 16;

pub(crate) struct Mxfp4 {
    pub codes: Region,
    /// One for each block of codes.
    pub exponents: Region,
}

impl View for Mxfp4 {
    fn ty(&self) -> WeightType {
        WeightType::MXFP4
    }

    fn published(&self) -> Option<Published> {
        None
    }

    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let blocks = out.as_chunks_mut::<{ 1 + CODE_BYTES }>().0;
        let codes = self.codes.read_items(first, blocks.len(), CODE_BYTES)?;
        let exponents = self.exponents.read_items(first, blocks.len(), 1)?;
        let sources = codes.as_chunks().0.iter().zip(exponents);
        for ([exponent, block @ ..], source) in blocks.iter_mut().zip(sources) {
            *exponent = source.1;
            *block = pair_halves(source.0);
        }
        Ok(())
    }
}

/// A checkpoint's byte holds two neighbouring codes, and GGUF's holds codes `i` and `i + 16`.
fn pair_halves(neighbours: &[u8; CODE_BYTES]) -> [u8; CODE_BYTES] {
    let code = |index: usize| neighbours[index / 2] >> (index % 2 * 4) & 15;
    std::array::from_fn(|index| code(index) | code(index + CODE_BYTES) << 4)
}
