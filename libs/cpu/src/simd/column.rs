//! Reads the same place in several rows, with one bounds check for all.

use std::marker::PhantomData;

/// `N` items at a constant distance, checked once so that an inner loop need not.
pub struct Column<'a, T, const N: usize> {
    first: *const T,
    stride: usize,
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T, const N: usize> Column<'a, T, N> {
    #[inline(always)]
    pub fn new(items: &'a [T], stride: usize) -> Self {
        assert!(stride.saturating_mul(N - 1) < items.len());
        Self {
            first: items.as_ptr(),
            stride,
            borrow: PhantomData,
        }
    }

    /// The first `count` columns of the rows.
    #[inline(always)]
    pub fn each(items: &'a [T], stride: usize, count: usize) -> impl Iterator<Item = Self> {
        assert!(stride.saturating_mul(N - 1).saturating_add(count) <= items.len());
        (0..count).map(move |index| Self {
            first: items.as_ptr().wrapping_add(index),
            stride,
            borrow: PhantomData,
        })
    }

    /// The same, but the compiler cannot tell. It then neither keeps what was read so far in
    /// registers, nor a pointer to each field of each row, both of which a full tile would spill.
    #[inline(always)]
    pub fn afresh(&self) -> Self {
        #[allow(unused_mut, reason = "on other architectures")]
        let mut address = self.first.expose_provenance();
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        // SAFETY: the assembly is empty.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) address, options(nomem, nostack, preserves_flags))
        };
        Self {
            first: std::ptr::with_exposed_provenance(address),
            ..*self
        }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a T {
        assert!(index < N);
        // SAFETY: the last of the `N` items was checked to be in the slice.
        unsafe { &*self.first.add(index * self.stride) }
    }
}
