//! Presents weights that are published in a form that no kernel reads as tensors of a stored type.
//!
//! Each such tensor gets an [`Input`](crate::input::Input) of its own, whose bytes a [`View`] makes
//! as they are read. So the rest of the converter cuts and reads it like any other tensor.

pub(crate) mod fp8;
pub(crate) mod iq;
pub(crate) mod mxfp4;

use std::fmt;

use jitllm_container::WeightType;

use crate::Error;
use iq::IqType;

/// A tensor as GGUF would store it, made from other bytes a block at a time.
pub(crate) trait View {
    /// The type of the blocks that it makes.
    fn ty(&self) -> WeightType;

    /// `None` if it only moves bits about.
    fn published(&self) -> Option<Published>;

    /// Fills `out` with one or more whole blocks, which lie within the tensor.
    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error>;

    /// Fills `out` with any bytes that lie within the tensor.
    fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        if out.is_empty() {
            return Ok(());
        }
        let block_bytes = self.ty().block_bytes();
        let first = offset / block_bytes as u64;
        let skipped = (offset % block_bytes as u64) as usize;
        if skipped == 0 && out.len().is_multiple_of(block_bytes) {
            return self.read_blocks(first, out);
        }
        let mut blocks = vec![0; (skipped + out.len()).next_multiple_of(block_bytes)];
        self.read_blocks(first, &mut blocks)?;
        out.copy_from_slice(&blocks[skipped..][..out.len()]);
        Ok(())
    }
}

/// A weight type that conversion replaces with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Published {
    Fp8,
    Iq(IqType),
}

impl Published {
    /// What a matrix becomes unless `-quant` chooses.
    pub fn stored_type(self, cols: usize) -> WeightType {
        match self {
            // It has about FP8's size, and a fifth of the error that FP8 has already.
            Self::Fp8 if cols.is_multiple_of(WeightType::Q8_0.block_len()) => WeightType::Q8_0,
            Self::Fp8 => WeightType::F16,
            Self::Iq(ty) => ty.stored_type(),
        }
    }

    /// What this many weights take in the source. FP8's few scales are not counted.
    pub fn bytes(self, weights: u64) -> u64 {
        match self {
            Self::Fp8 => weights,
            Self::Iq(ty) => weights / iq::BLOCK_LEN as u64 * ty.block_bytes() as u64,
        }
    }

    /// The usual root-mean-square change of the values when they are stored as `stored`, in percent
    /// of their own root mean square. `None` if they stay exact.
    pub fn change_in_percent(self, stored: WeightType) -> Option<f32> {
        match (self, stored) {
            (Self::Iq(ty), _) => Some(ty.change_in_percent()),
            (Self::Fp8, WeightType::F32) => None,
            (Self::Fp8, WeightType::F16) => Some(0.02),
            (Self::Fp8, WeightType::Q8_0) => Some(0.5),
            (Self::Fp8, WeightType::Q6_K) => Some(2.0),
            (Self::Fp8, WeightType::Q5_0) => Some(4.0),
            (Self::Fp8, WeightType::Q4_K) => Some(7.0),
            (Self::Fp8, _) => Some(9.0),
        }
    }
}

impl fmt::Display for Published {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fp8 => f.pad("fp8"),
            Self::Iq(ty) => ty.fmt(f),
        }
    }
}
