//! Reads the same place in several rows, with one bounds check for all.

/// `N` items at a constant distance, checked once so that an inner loop need not.
pub struct Column<'a, T, const N: usize> {
    items: &'a [T],
    stride: usize,
}

impl<'a, T, const N: usize> Column<'a, T, N> {
    #[inline(always)]
    pub fn new(items: &'a [T], stride: usize) -> Self {
        assert!(stride.saturating_mul(N - 1) < items.len());
        Self { items, stride }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a T {
        assert!(index < N);
        // SAFETY: `new` checked the last of the `N` items.
        unsafe { self.items.get_unchecked(index * self.stride) }
    }
}
