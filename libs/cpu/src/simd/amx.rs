//! Intel AMX: exact sums of byte products, for up to sixteen tokens and sixteen rows at once.
//!
//! Rust has no stable intrinsics for tiles, and never uses the tile registers itself.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use super::{Avx512, LANES};

#[derive(Clone, Copy)]
pub struct Amx(pub Avx512, ());

impl Amx {
    pub fn detect() -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        let avx512 = Avx512::detect()?;
        (__cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8
            && jitllm_sys::process::allow_tiles())
        .then_some(Self(avx512, ()))
    }
}

/// This thread's tiles, set up for `T` tokens and `QUADS` groups of four weights. Keep only one at
/// a time.
///
/// There are two slots, each with a tile of sums, one of activations and one of weights. Tiles are
/// not renamed as other registers are, so work overlaps only if the slots alternate.
pub struct Tiles<const T: usize, const QUADS: usize>(PhantomData<*const ()>);

impl<const T: usize, const QUADS: usize> Tiles<T, QUADS> {
    #[inline(always)]
    pub fn configure(_: Amx) -> Self {
        let config = const {
            assert!(T <= 16 && QUADS <= 16);
            let mut config = [0u8; 64];
            let mut tile = 0;
            config[0] = 1;
            while tile < 6 {
                let (rows, bytes) = [(T, 64), (T, 4 * QUADS), (QUADS, 64)][tile / 2];
                config[48 + tile] = rows as u8;
                config[16 + 2 * tile] = bytes as u8;
                tile += 1;
            }
            config
        };
        // SAFETY: an `Amx` proves the instruction and the permission, and the shapes are within
        // palette 1.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, readonly, preserves_flags))
        };
        Self(PhantomData)
    }

    /// Starts the product of signed activations, a token every `stride` bytes, with signed weights.
    #[inline(always)]
    pub fn multiply<const SLOT: usize>(
        &mut self,
        activations: &[u8],
        stride: usize,
        weights: &[[u8; 64]; QUADS],
    ) {
        assert!(SLOT < 2 && stride < 1 << 32 && activations.len() >= (T - 1) * stride + 4 * QUADS);
        // SAFETY: the tiles are configured, and their loads stay within the two borrows.
        unsafe {
            asm!(
                "tileloadd tmm{a}, [{activations} + {stride}]",
                "tileloadd tmm{b}, [{weights} + {line}]",
                "tilezero tmm{c}",
                "tdpbssd tmm{c}, tmm{a}, tmm{b}",
                c = const SLOT, a = const 2 + SLOT, b = const 4 + SLOT,
                activations = in(reg) activations.as_ptr(), stride = in(reg) stride,
                weights = in(reg) weights.as_ptr(), line = in(reg) 64usize,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    /// Writes a slot's sums: for each token, an i32 for each row.
    #[inline(always)]
    pub fn store<const SLOT: usize>(&mut self, sums: &mut [[u8; 4 * LANES]; T]) {
        assert!(SLOT < 2);
        // SAFETY: the tile is configured as `T` rows of 64 bytes, which is what `sums` holds.
        unsafe {
            asm!(
                "tilestored [{sums} + {line}], tmm{c}",
                c = const SLOT, sums = in(reg) sums.as_mut_ptr(), line = in(reg) 64usize,
                options(nostack, preserves_flags),
            );
        }
    }
}

impl<const T: usize, const QUADS: usize> Drop for Tiles<T, QUADS> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the tiles were configured, and nothing uses them after this.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
