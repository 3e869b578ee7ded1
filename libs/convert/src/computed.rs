//! Small tensors that a source lacks, or has only in parts. Nothing is read until it is written.

use jitllm_container::WeightType;

use crate::Error;
use crate::published::{Published, View};
use crate::tensors::SourceTensor;

impl SourceTensor {
    /// A vector of one value, which counts as part of this tensor's file.
    pub fn filled(&self, value: f32, len: usize) -> Result<Self, Error> {
        let view = Computed(Box::new(move || Ok(vec![value; len])));
        self.viewed(view, vec![len as u64])
    }

    /// This tensor plus `factor` times another of its shape, as exact floats.
    pub fn plus(&self, factor: f32, other: &Self) -> Result<Self, Error> {
        other.check_shape(&Vec::from_iter(
            self.shape.iter().map(|size| *size as usize),
        ))?;
        let (first, second) = (self.clone(), other.clone());
        let view = Computed(Box::new(move || {
            let pairs = first.values()?.into_iter().zip(second.values()?);
            Ok(pairs.map(|(a, b)| a + factor * b).collect())
        }));
        self.viewed(view, self.shape.clone())
    }

    fn values(&self) -> Result<Vec<f32>, Error> {
        let bytes = self.input.read_metadata(self.offset, self.bytes)?;
        let mut values = vec![0.0; bytes.len() / self.ty.block_bytes() * self.ty.block_len()];
        self.ty.dequantise(&bytes, &mut values);
        Ok(values)
    }
}

/// Makes all of its values for each read.
struct Computed(Box<dyn Fn() -> Result<Vec<f32>, Error>>);

impl View for Computed {
    fn ty(&self) -> WeightType {
        WeightType::F32
    }

    fn published(&self) -> Option<Published> {
        None
    }

    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let values = self.0()?.into_iter().skip(first as usize);
        for (out, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
            *out = value.to_le_bytes();
        }
        Ok(())
    }
}
