//! Lets threads write disjoint tiles of one matrix.

use std::marker::PhantomData;

use super::LANES;

/// A matrix into which several threads store vectors. A thread's share is a set of columns, which
/// no slice can describe.
pub struct SharedOutput<'a> {
    start: *mut f32,
    len: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `tile`, whose callers keep their shares apart.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(values: &'a mut [f32], stride: usize) -> Self {
        Self {
            start: values.as_mut_ptr(),
            len: values.len(),
            stride,
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// No other live [`OutputTile`] may overlap these rows and columns.
    pub unsafe fn tile(
        &self,
        rows: std::ops::Range<usize>,
        columns: std::ops::Range<usize>,
    ) -> OutputTile<'_> {
        assert!(columns.end <= self.stride && rows.end * self.stride <= self.len);
        OutputTile {
            start: self
                .start
                .wrapping_add(rows.start * self.stride + columns.start),
            rows: rows.len(),
            vectors: columns.len() / LANES,
            stride: self.stride,
            borrow: PhantomData,
        }
    }
}

/// One thread's rectangle of a [`SharedOutput`].
pub struct OutputTile<'a> {
    start: *mut f32,
    rows: usize,
    vectors: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a tile is an exclusive borrow of floats.
unsafe impl Send for OutputTile<'_> {}

impl<'a> OutputTile<'a> {
    /// All of a matrix whose rows are `stride` floats apart.
    pub fn whole(values: &'a mut [f32], stride: usize) -> Self {
        Self {
            start: values.as_mut_ptr(),
            rows: values.len() / stride,
            vectors: stride / LANES,
            stride,
            borrow: PhantomData,
        }
    }

    /// Takes away its first columns: this many vectors, or all that are left.
    pub fn split_off_vectors(&mut self, count: usize) -> Self {
        let first = Self {
            vectors: count.min(self.vectors),
            ..*self
        };
        self.start = self.start.wrapping_add(first.vectors * LANES);
        self.vectors -= first.vectors;
        first
    }

    /// Takes away its first rows: this many, or all that are left.
    pub fn split_off_rows(&mut self, count: usize) -> Self {
        let first = Self {
            rows: count.min(self.rows),
            ..*self
        };
        self.start = self.start.wrapping_add(first.rows * self.stride);
        self.rows -= first.rows;
        first
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn vectors(&self) -> usize {
        self.vectors
    }

    #[inline(always)]
    pub fn at(&mut self, row: usize, vector: usize) -> &mut [f32; LANES] {
        assert!(row < self.rows && vector < self.vectors);
        // SAFETY: the vector lies in this rectangle, which is in bounds and ours alone.
        unsafe { &mut *self.start.add(row * self.stride + vector * LANES).cast() }
    }
}
