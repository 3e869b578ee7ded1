//! GGUF's IQ1, IQ2 and IQ3 types, whose weights are entries of a code book, as blocks of a K type.

mod code_books;
mod decode;
mod recode;

use std::fmt;

use jitllm_container::WeightType;
use jitllm_container::layout::Codes;

use self::IqType::*;
use super::{Published, View};
use crate::Error;
use crate::input::Region;
use decode::Block;

/// Weights in a block of each of these types, and of the types that they become.
pub(crate) const BLOCK_LEN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(non_camel_case_types, reason = "these are the names that users know")]
pub(crate) enum IqType {
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
}

impl IqType {
    pub const ALL: [Self; 7] = [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S];

    pub fn block_bytes(self) -> usize {
        match self {
            IQ1_S => 50,
            IQ1_M => 56,
            IQ2_XXS => 66,
            IQ2_XS => 74,
            IQ2_S => 82,
            IQ3_XXS => 98,
            IQ3_S => 110,
        }
    }

    /// IQ1_S has three levels for each scale. The others have six or more around zero, which Q2_K
    /// has too few codes for, and which Q3_K cannot centre.
    pub fn stored_type(self) -> WeightType {
        match self {
            IQ1_S => WeightType::Q2_K,
            _ => WeightType::Q4_K,
        }
    }

    /// See [`Published::change_in_percent`].
    pub fn change_in_percent(self) -> f32 {
        match self {
            IQ1_S => 2.5,
            IQ1_M | IQ2_XS | IQ2_S => 7.0,
            IQ2_XXS => 2.3,
            IQ3_XXS => 1.6,
            IQ3_S => 0.04,
        }
    }
}

impl fmt::Display for IqType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

pub(crate) struct Iq {
    pub ty: IqType,
    pub blocks: Region,
}

impl View for Iq {
    fn ty(&self) -> WeightType {
        self.ty.stored_type()
    }

    fn published(&self) -> Option<Published> {
        Some(Published::Iq(self.ty))
    }

    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let stored = self.ty();
        let outs = out.chunks_exact_mut(stored.block_bytes());
        let source = self
            .blocks
            .read_items(first, outs.len(), self.ty.block_bytes())?;
        let mut codes = Codes::default();
        for (bytes, out) in source.chunks_exact(self.ty.block_bytes()).zip(outs) {
            recode::recode(self.ty, &Block::decode(self.ty, bytes), &mut codes).map_err(|_| {
                let cause = format!("a block of {} has an impossible scale", self.ty);
                Error::damaged(&self.blocks.input.path, cause)
            })?;
            codes.write_gguf(stored, out);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Blocks, and the values that the `gguf` package gives them.
    fn recorded(ty: IqType) -> (Vec<Block>, Vec<f32>) {
        let path = format!("{}/tests/recorded/{ty}.bin", env!("CARGO_MANIFEST_DIR"));
        let bytes = std::fs::read(path).unwrap();
        let count = bytes.len() / (ty.block_bytes() + 4 * BLOCK_LEN);
        assert!(count > 0);
        let (blocks, values) = bytes.split_at(count * ty.block_bytes());
        let blocks = blocks
            .chunks(ty.block_bytes())
            .map(|bytes| Block::decode(ty, bytes));
        let values = values
            .as_chunks()
            .0
            .iter()
            .map(|bytes| f32::from_le_bytes(*bytes));
        (blocks.collect(), values.collect())
    }

    #[test]
    fn every_type_decodes_to_the_values_that_gguf_gives() {
        for ty in IqType::ALL {
            let (blocks, expected) = recorded(ty);
            for (index, expected) in expected.into_iter().enumerate() {
                let block = &blocks[index / BLOCK_LEN];
                let scale = f32::from(block.scales[index % BLOCK_LEN / 16]);
                let level = f32::from(block.levels[index % BLOCK_LEN]);
                assert_eq!(block.unit * scale * level, expected, "{ty}, weight {index}");
            }
        }
    }
}
