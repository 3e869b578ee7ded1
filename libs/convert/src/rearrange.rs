//! Views of a source tensor with its values in another order. Nothing is read until it is written.

use std::ops::Range;

use jitllm_container::WeightType;

use crate::Error;
use crate::published::{Published, View};
use crate::tensors::SourceTensor;

impl SourceTensor {
    /// The same values in another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self, Error> {
        let count = shape.iter().map(|size| *size as u64).product::<u64>();
        let fits_blocks = shape
            .last()
            .is_some_and(|cols| cols.is_multiple_of(self.ty.block_len()));
        if count != self.shape.iter().product::<u64>() || !fits_blocks {
            self.check_shape(shape)?;
        }
        Ok(Self {
            shape: shape.iter().map(|size| *size as u64).collect(),
            ..self.clone()
        })
    }

    /// For a tensor whose rows form `groups` groups of `period`: the first of `parts` of every
    /// group, then the second of every group, and so on.
    pub fn picked(
        &self,
        groups: usize,
        period: usize,
        parts: &[Range<usize>],
    ) -> Result<Self, Error> {
        self.check_rows(groups * period)?;
        let row_bytes = self.rows(0, 1)?.bytes;
        let rows: usize = parts.iter().map(|part| groups * part.len()).sum();
        let in_bytes =
            |rows: &Range<usize>| rows.start as u64 * row_bytes..rows.end as u64 * row_bytes;
        let view = Picked {
            source: self.clone(),
            groups: groups as u64,
            period: period as u64 * row_bytes,
            parts: parts.iter().map(in_bytes).collect(),
        };
        self.viewed(view, [&[rows as u64], &self.shape[1..]].concat())
    }

    /// A matrix of this shape, with its rows as columns. Quantised weights become exact floats.
    pub fn transposed(&self, [rows, cols]: [usize; 2]) -> Result<Self, Error> {
        self.check_shape(&[rows, cols])?;
        let view = Transposed {
            source: self.clone(),
            rows,
            cols,
        };
        self.viewed(view, vec![cols as u64, rows as u64])
    }

    /// For a tensor that is `groups` groups of equal runs: each group's runs in this order.
    pub fn shuffled(&self, groups: usize, order: Vec<usize>) -> Result<Self, Error> {
        let runs = (groups * order.len()) as u64;
        if self.bytes == 0
            || !self
                .bytes
                .is_multiple_of(runs * self.ty.block_bytes() as u64)
        {
            return Err(self.damaged(&format!(
                "has the shape {:?}, which the model's settings do not imply",
                self.shape
            )));
        }
        let view = Shuffled {
            source: self.clone(),
            run_bytes: (self.bytes / runs) as usize,
            order,
        };
        self.viewed(view, self.shape.clone())
    }

    pub fn viewed(&self, view: impl View + 'static, shape: Vec<u64>) -> Result<Self, Error> {
        let ty = view.ty();
        let blocks = shape.iter().product::<u64>() / ty.block_len() as u64;
        Ok(Self {
            transform: self.transform,
            ..Self::new(
                self.name.clone(),
                &self.input.viewed(view, blocks),
                0,
                ty,
                shape,
            )?
        })
    }

    fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.input
            .read_into(self.offset + range.start, &mut bytes)?;
        Ok(bytes)
    }
}

/// All of its sizes are in bytes.
struct Picked {
    source: SourceTensor,
    groups: u64,
    period: u64,
    parts: Vec<Range<u64>>,
}

impl View for Picked {
    fn ty(&self) -> WeightType {
        self.source.ty
    }

    fn published(&self) -> Option<Published> {
        self.source.input.published()
    }

    fn read_blocks(&self, first: u64, mut out: &mut [u8]) -> Result<(), Error> {
        let mut start = first * self.ty().block_bytes() as u64;
        for part in &self.parts {
            let len = part.end - part.start;
            let end = (start + out.len() as u64).min(len * self.groups);
            if start < end {
                // One read with the gaps costs less than a read for each row.
                let source_of = |at: u64| at / len * self.period + part.start + at % len;
                let span = self
                    .source
                    .read_range(source_of(start)..source_of(end - 1) + 1)?;
                let mut at = start;
                while at < end {
                    let count = (len - at % len).min(end - at) as usize;
                    let run = &span[(source_of(at) - source_of(start)) as usize..][..count];
                    out.split_off_mut(..count)
                        .unwrap_or_default()
                        .copy_from_slice(run);
                    at += count as u64;
                }
            }
            start = start.saturating_sub(len * self.groups);
        }
        Ok(())
    }
}

struct Shuffled {
    source: SourceTensor,
    run_bytes: usize,
    order: Vec<usize>,
}

impl View for Shuffled {
    fn ty(&self) -> WeightType {
        self.source.ty
    }

    fn published(&self) -> Option<Published> {
        self.source.input.published()
    }

    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let group_bytes = self.order.len() * self.run_bytes;
        let start = first as usize * self.ty().block_bytes();
        let skipped = start % group_bytes;
        let end = (start + out.len()).next_multiple_of(group_bytes);
        let groups = self
            .source
            .read_range((start - skipped) as u64..end as u64)?;
        let mut shuffled = Vec::with_capacity(groups.len());
        for group in groups.chunks(group_bytes) {
            for run in &self.order {
                shuffled.extend_from_slice(&group[run * self.run_bytes..][..self.run_bytes]);
            }
        }
        out.copy_from_slice(&shuffled[skipped..][..out.len()]);
        Ok(())
    }
}

struct Transposed {
    source: SourceTensor,
    /// Of the source.
    rows: usize,
    cols: usize,
}

impl View for Transposed {
    fn ty(&self) -> WeightType {
        match self.source.ty.is_quantised() {
            true => WeightType::F32,
            false => self.source.ty,
        }
    }

    fn published(&self) -> Option<Published> {
        self.source
            .input
            .published()
            .filter(|_| !self.source.ty.is_quantised())
    }

    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let mut bytes = self.source.read_range(0..self.source.bytes)?;
        if self.source.ty.is_quantised() {
            let mut values = vec![0.0; self.rows * self.cols];
            self.source.ty.dequantise(&bytes, &mut values);
            bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        }
        let size = self.ty().block_bytes();
        for (index, value) in (first as usize..).zip(out.chunks_exact_mut(size)) {
            let source = index % self.rows * self.cols + index / self.rows;
            value.copy_from_slice(&bytes[source * size..][..size]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::input::Input;

    /// Six rows of two, which count from 0 to 11.
    fn counting(folder: &tempfile::TempDir) -> SourceTensor {
        let path = folder.path().join("values");
        let bytes: Vec<_> = (0..12u8).flat_map(|n| f32::from(n).to_le_bytes()).collect();
        std::fs::write(&path, bytes).unwrap();
        let input = Rc::new(Input::open(&path).unwrap());
        SourceTensor::new("counting".into(), &input, 0, WeightType::F32, vec![6, 2]).unwrap()
    }

    #[test]
    fn any_range_of_a_view_has_the_rearranged_values() {
        let folder = tempfile::tempdir().unwrap();
        let tensor = counting(&folder);
        let cases = [
            (
                tensor.picked(2, 3, &[2..3, 0..2]),
                [4, 5, 10, 11, 0, 1, 2, 3, 6, 7, 8, 9],
            ),
            (
                tensor.shuffled(2, vec![2, 0, 1]),
                [4, 5, 0, 1, 2, 3, 10, 11, 6, 7, 8, 9],
            ),
            (
                tensor.plus(2.0, &tensor),
                [0, 3, 6, 9, 12, 15, 18, 21, 24, 27, 30, 33],
            ),
            (
                tensor.transposed([6, 2]),
                [0, 2, 4, 6, 8, 10, 1, 3, 5, 7, 9, 11],
            ),
        ];
        for (view, expected) in cases {
            let flat = view.unwrap().reshaped(&[12]).unwrap();
            for start in 0..12 {
                for len in 1..=12 - start {
                    let found = flat.rows(start, len).unwrap().read_vector(len).unwrap();
                    assert!(
                        found
                            .iter()
                            .map(|value| *value as u8)
                            .eq(expected[start..][..len].iter().copied())
                    );
                }
            }
        }
    }
}
