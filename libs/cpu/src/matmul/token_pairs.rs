//! Quantised products with Arm's `smmla`, which multiplies two tokens with two rows. Its sums are
//! exact, and [`add_scaled`] takes them as it takes those of `sdot`.

use std::marker::PhantomData;

use super::Sweep;
use super::quant::{Quant, add_scaled, magic, with_quant};
use super::unpacked::{CodeForm, Operands, Pass, sweep_unpacked};
use crate::simd::{Column, I8mm, Kernel, Simd};

/// With fewer tokens, unpacking for `smmla` costs more instructions than it saves.
pub(super) const MIN_TOKENS: usize = 7;
const TOKENS: usize = 4;

pub(super) fn sweep(i8mm: I8mm, sweep: Sweep) {
    with_quant!(
        Q = sweep.ty,
        i8mm.0.enter(InPairs::<Q>(i8mm, sweep, PhantomData))
    );
}

struct InPairs<'a, Q>(I8mm, Sweep<'a>, PhantomData<Q>);

impl<Q: Quant> Kernel for InPairs<'_, Q> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        sweep_unpacked::<S, Q, 1, TOKENS, 2>(s, self.1, self.0);
    }
}

impl CodeForm for I8mm {
    const SIGNED: bool = true;

    #[inline(always)]
    fn arrange(&self, quads: &mut [[u8; 64]; 8]) {
        for pair in quads.as_chunks_mut().0 {
            *pair = self.join_quads(pair);
        }
    }
}

impl<const T: usize> Pass<1, T> for I8mm {
    #[inline(always)]
    fn add<S: Simd, Q: Quant>(
        &mut self,
        s: S,
        [sums]: &mut [[S::F; T]; 1],
        operands: Operands<Q, 1>,
    ) {
        let columns = Column::<_, T>::each(operands.x, operands.stride, operands.weights.len());
        for ([run], x) in operands.weights.iter().zip(columns) {
            operands.ahead.advance_a_little();
            let quads = 8 / Q::SCALES;
            for part in 0..Q::SCALES {
                let weights = &run.quads[part * quads..][..quads];
                let mut dots = [s.splat_int(0); T];
                for t in (0..T).step_by(2) {
                    let tokens = [t, t + 1].map(|t| &x.get(t).quads[part * quads..][..quads]);
                    let starts = [t, t + 1].map(|t| magic::<Q>(x.get(t)).to_bits() as i32);
                    let lines = self.multiply(starts, tokens, weights);
                    dots[t] = s.load_line(&lines[0]);
                    dots[t + 1] = s.load_line(&lines[1]);
                }
                add_scaled::<S, Q, T>(s, sums, dots, &x, run.factors.as_ref(), part);
            }
        }
    }
}
