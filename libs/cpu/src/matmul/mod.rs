//! Matrix products: weights in panels of sixteen rows, times any number of tokens.

mod float;
mod input;
mod interleaved;
mod quant;
mod quantise;
mod read_ahead;
#[cfg(target_arch = "x86_64")]
mod tiled;
#[cfg(target_arch = "aarch64")]
mod token_pairs;
mod unpacked;
mod work;

use std::marker::PhantomData;
use std::ops::Range;

use float::FloatTile;
pub use input::Input;
use interleaved::Interleaved;
use jitllm_container::WeightType::{self, BF16, F16, F32};
use jitllm_container::layout::panel_bytes;
use jitllm_sys::pool::Pool;
use quant::{QuantTile, with_quant};
use read_ahead::ReadAhead;
use unpacked::Unpacking;
pub use work::Product;
use work::Work;

use crate::simd::{Kernel, OutputTile, SharedOutput, Simd, with_const};
use crate::{Cpu, Rows};

impl Cpu {
    /// Computes all products in one parallel region. Each must follow the one before it: in later
    /// rows, or in the same rows and later columns.
    #[allow(unsafe_code, reason = "threads store vectors into one matrix")]
    pub fn multiply(self, pool: &mut Pool, input: &Input, products: &[Product], out: &mut Rows) {
        let cols = input.cols();
        assert!(products.array_windows().all(|[a, b]| {
            a.rows().end <= b.row || a.rows() == b.rows() && a.columns(cols).end <= b.column
        }));
        let (values, stride) =
            out.flat_mut(products.last().map_or(0, |product| product.rows().end));
        let out = SharedOutput::new(values, stride);
        let work = Work::new(products, cols, pool.stripe_order());
        pool.split(work.units(), |units, _| {
            for part in work.parts(units) {
                // SAFETY: products do not overlap, as asserted, and the pool gives a unit to one
                // thread.
                let out = unsafe { out.tile(part.rows(), part.columns(cols)) };
                self.sweep(Sweep {
                    ty: part.ty,
                    panels: part.panels,
                    input,
                    tokens: part.tokens,
                    out,
                });
            }
        });
    }

    fn sweep(self, sweep: Sweep) {
        #[cfg(target_arch = "x86_64")]
        if let Some(amx) = self.amx()
            && tiled::supports(sweep.ty)
            && sweep.tokens.len() >= tiled::MIN_TOKENS
        {
            return tiled::sweep(amx, sweep);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(i8mm) = self.i8mm()
            && sweep.ty.is_quantised()
            && sweep.tokens.len() >= token_pairs::MIN_TOKENS
        {
            return token_pairs::sweep(i8mm, sweep);
        }
        self.run(sweep);
    }
}

/// Consecutive panels times a range of tokens.
struct Sweep<'a> {
    ty: WeightType,
    panels: &'a [u8],
    input: &'a Input,
    tokens: Range<usize>,
    out: OutputTile<'a>,
}

/// One panel times as many tokens as fit in registers.
struct Tile<'a, 'b> {
    panel: &'a [u8],
    input: &'a Input,
    first_token: usize,
    ahead: ReadAhead,
    out: &'a mut OutputTile<'b>,
    out_row: usize,
    out_vector: usize,
}

impl Kernel for Sweep<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        if self.ty.is_quantised() && self.tokens.len() <= S::INTERLEAVED_TOKENS {
            return with_const!(
                T = self.tokens.len(),
                [1 2],
                with_quant!(Q = self.ty, s.enter(Interleaved::<Q, T>(self, PhantomData)))
            );
        }
        if self.ty.is_quantised() && unpacked::is_worthwhile::<S>(self.ty, self.tokens.len()) {
            return with_quant!(Q = self.ty, s.enter(Unpacking::<Q>(self, PhantomData)));
        }
        let cols = self.input.cols();
        let (most, steps) = if self.ty.is_quantised() {
            (S::QUANT_TOKENS, input::run_count(cols))
        } else {
            (
                S::ACCUMULATORS.min(float::NARROW_TOKENS),
                cols.div_ceil(float::STRETCH),
            )
        };
        let done = if self.ty.is_quantised() {
            0
        } else {
            float::sweep_wide(s, &mut self)
        };
        let passes = self.tokens.len().div_ceil(most);
        let width = self.tokens.len().div_ceil(passes);
        for (out_vector, panel) in self
            .panels
            .chunks_exact(panel_bytes(self.ty, cols))
            .enumerate()
            .skip(done)
        {
            for (pass, first_token) in self.tokens.clone().step_by(width).enumerate() {
                let tile = Tile {
                    panel,
                    input: self.input,
                    first_token,
                    ahead: ReadAhead::new(panel, steps, pass, passes),
                    out: &mut self.out,
                    out_row: pass * width,
                    out_vector,
                };
                with_const!(T = width.min(self.tokens.end - first_token), [1 2 3 4 5 6 7 8], match self.ty {
                    F32 => s.enter(FloatTile::<{ F32 as u8 }, 1, T>(tile)),
                    F16 => s.enter(FloatTile::<{ F16 as u8 }, 1, T>(tile)),
                    BF16 => s.enter(FloatTile::<{ BF16 as u8 }, 1, T>(tile)),
                    ty => with_quant!(Q = ty, s.enter(QuantTile::<Q, T>(tile, PhantomData))),
                });
            }
        }
    }
}
