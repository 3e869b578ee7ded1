//! A matrix of activations in host memory.

use std::slice::ChunksExactMut;

/// The floats in a cache line. Rows, and the results of each matrix, are padded to a multiple.
pub const LANES: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct RowShape {
    pub rows: usize,
    pub width: usize,
}

/// It has a row for each token. Rows are aligned, and padded to whole vectors.
pub struct Rows {
    values: Vec<f32>,
    /// Where the first aligned value is.
    start: usize,
    stride: usize,
}

impl Rows {
    /// Room for `rows` rows of up to `width` values.
    pub fn new(rows: usize, width: usize) -> Self {
        let values = vec![0.0; Self::bytes(rows, width) / 4];
        let start = values.as_ptr().addr().wrapping_neg() % (4 * LANES) / 4;
        Self {
            values,
            start,
            stride: stride(width),
        }
    }

    /// Of several shapes that a buffer takes in turn, the one that needs the most room.
    pub fn largest(shapes: &[RowShape]) -> RowShape {
        let by_bytes = |shape: &&RowShape| Self::bytes(shape.rows, shape.width);
        shapes
            .iter()
            .max_by_key(by_bytes)
            .copied()
            .unwrap_or_default()
    }

    pub fn bytes(rows: usize, width: usize) -> usize {
        4 * (rows * stride(width) + LANES)
    }

    pub fn allocated_bytes(&self) -> usize {
        4 * self.values.len()
    }

    /// Reuses the room for rows of another width. The contents become unspecified.
    pub fn set_width(&mut self, width: usize) {
        self.stride = stride(width);
    }

    /// A row with its padding.
    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[self.start + row * self.stride..][..self.stride]
    }

    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[self.start + row * self.stride..][..self.stride]
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        self.values[self.start..].copy_within(
            from * self.stride..(from + 1) * self.stride,
            to * self.stride,
        );
    }

    #[inline]
    pub fn first_mut(&mut self, rows: usize) -> ChunksExactMut<'_, f32> {
        let (values, stride) = self.flat_mut(rows);
        values.chunks_exact_mut(stride)
    }

    /// The first rows as one slice, and the distance between them.
    pub fn flat_mut(&mut self, rows: usize) -> (&mut [f32], usize) {
        (
            &mut self.values[self.start..][..rows * self.stride],
            self.stride,
        )
    }
}

/// An odd number of cache lines, so that a column does not fall into a single cache set.
fn stride(width: usize) -> usize {
    (width.div_ceil(LANES) | 1) * LANES
}
