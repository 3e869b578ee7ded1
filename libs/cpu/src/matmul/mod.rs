//! Matrix products: weights in panels of sixteen rows, times any number of tokens.

mod float;
mod input;
mod interleaved;
mod quant;
mod read_ahead;
#[cfg(target_arch = "x86_64")]
mod tiled;
mod unpacked;

use std::marker::PhantomData;
use std::ops::Range;

use float::FloatTile;
pub use input::Input;
use interleaved::Interleaved;
use jitllm_container::WeightType::{self, BF16, F16, F32, Q8_0};
use jitllm_container::layout::panel_bytes;
use jitllm_sys::pool::Pool;
use quant::{QuantTile, with_quant};
use read_ahead::ReadAhead;
use unpacked::Unpacking;

use crate::simd::{Kernel, OutputTile, SharedOutput, Simd, with_const};
use crate::{Cpu, LANES, Rows};

/// Activations that one sweep of the weights keeps in the second-level cache.
const SWEEP_BYTES: usize = 384 << 10;

/// Whole panels of weights, the tokens that they multiply, and the row and column from which the
/// results go.
#[derive(Clone)]
pub struct Product<'a> {
    pub ty: WeightType,
    pub panels: &'a [u8],
    pub tokens: Range<usize>,
    pub row: usize,
    pub column: usize,
}

impl Product<'_> {
    fn rows(&self) -> Range<usize> {
        self.row..self.row + self.tokens.len()
    }

    fn panel_count(&self, cols: usize) -> usize {
        self.panels.len() / panel_bytes(self.ty, cols)
    }

    /// Tokens are cut into sweeps of this many, each of which reads the weights once.
    fn sweep_tokens(&self, cols: usize) -> usize {
        let token_bytes = if self.ty.is_quantised() {
            2 * cols
        } else {
            4 * cols
        };
        let sweeps = self
            .tokens
            .len()
            .div_ceil((SWEEP_BYTES / token_bytes).max(48));
        self.tokens
            .len()
            .div_ceil(sweeps.max(1))
            .next_multiple_of(16)
            .max(16)
    }

    fn units(&self, cols: usize) -> usize {
        self.panel_count(cols) * self.tokens.len().div_ceil(self.sweep_tokens(cols))
    }
}

impl Cpu {
    /// Computes all products in one parallel region. Each must follow the one before it: in later
    /// rows, or in the same rows and later columns.
    #[allow(unsafe_code, reason = "threads store vectors into one matrix")]
    pub fn multiply(self, pool: &mut Pool, input: &Input, products: &[Product], out: &mut Rows) {
        let cols = input.cols();
        assert!(products.array_windows().all(|[a, b]| {
            a.rows().end <= b.row
                || a.rows() == b.rows() && a.column + LANES * a.panel_count(cols) <= b.column
        }));
        let (values, stride) =
            out.flat_mut(products.last().map_or(0, |product| product.rows().end));
        let out = SharedOutput::new(values, stride);
        // A unit is one panel of one sweep. Threads never share a sum.
        pool.split(
            products.iter().map(|product| product.units(cols)).sum(),
            |units, _| {
                let mut first_unit = 0;
                for product in products {
                    let count = product.panel_count(cols);
                    let sweep = product.sweep_tokens(cols);
                    for start in product.tokens.clone().step_by(sweep) {
                        let panels = units.start.saturating_sub(first_unit)
                            ..(units.end - first_unit).min(count);
                        if !panels.is_empty() {
                            let tokens = start..product.tokens.end.min(start + sweep);
                            let columns = product.column + LANES * panels.start
                                ..product.column + LANES * panels.end;
                            let row = product.row + start - product.tokens.start;
                            // SAFETY: products do not overlap, as asserted, and the pool gives a
                            // unit to one thread.
                            let out = unsafe { out.tile(row..row + tokens.len(), columns) };
                            let bytes = panel_bytes(product.ty, cols);
                            let panels = &product.panels[panels.start * bytes..panels.end * bytes];
                            self.sweep(Sweep {
                                ty: product.ty,
                                panels,
                                input,
                                tokens,
                                out,
                            });
                        }
                        first_unit += count;
                        if first_unit >= units.end {
                            return;
                        }
                    }
                }
            },
        );
    }

    fn sweep(self, sweep: Sweep) {
        #[cfg(target_arch = "x86_64")]
        if let Some(amx) = self.amx()
            && tiled::supports(sweep.ty)
            && sweep.tokens.len() >= tiled::MIN_TOKENS
        {
            return tiled::sweep(amx, sweep);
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
        if self.ty.is_quantised()
            && self.ty != Q8_0
            && unpacked::is_worthwhile::<S>(self.tokens.len())
        {
            return with_quant!(Q = self.ty, s.enter(Unpacking::<Q>(self, PhantomData)));
        }
        let cols = self.input.cols();
        let (most, steps) = if self.ty.is_quantised() {
            (S::QUANT_TOKENS, input::run_count(cols))
        } else {
            (S::ACCUMULATORS.min(8), cols.div_ceil(float::STRETCH))
        };
        let passes = self.tokens.len().div_ceil(most);
        let width = self.tokens.len().div_ceil(passes);
        for (out_vector, panel) in self
            .panels
            .chunks_exact(panel_bytes(self.ty, cols))
            .enumerate()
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
                    F32 => s.enter(FloatTile::<{ F32 as u8 }, T>(tile)),
                    F16 => s.enter(FloatTile::<{ F16 as u8 }, T>(tile)),
                    BF16 => s.enter(FloatTile::<{ BF16 as u8 }, T>(tile)),
                    ty => with_quant!(Q = ty, s.enter(QuantTile::<Q, T>(tile, PhantomData))),
                });
            }
        }
    }
}
