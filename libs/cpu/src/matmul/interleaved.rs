//! Quantised products of a few tokens, which memory limits: several distant panels advance
//! together, a run at a time. A Zen 3 core reads three streams a tenth or more faster than one,
//! however that is prefetched.

use std::array::from_mut;
use std::marker::PhantomData;

use jitllm_container::layout::{LINE_BYTES, panel_bytes};

use super::Sweep;
use super::quant::{Quant, add_run, factors, group_factors};
use crate::simd::{Column, Kernel, Simd, prefetch};

const STREAMS: usize = 3;
/// How far each stream runs behind its prefetches.
const DISTANCE: usize = 896;

pub(super) struct Interleaved<'a, Q, const T: usize>(pub Sweep<'a>, pub PhantomData<Q>);

impl<Q: Quant, const T: usize> Kernel for Interleaved<'_, Q, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if T > S::INTERLEAVED_TOKENS {
            unreachable!();
        }
        let Sweep {
            panels,
            input,
            tokens,
            mut out,
            ..
        } = self.0;
        let (rows, stride) = input.runs_from(tokens.start, T);
        let panel_bytes = panel_bytes(Q::TYPE, input.cols());
        let count = panels.len() / panel_bytes;
        let length = count.div_ceil(STREAMS);
        let mut scales = [[Q::NO_FACTORS; 8]; STREAMS];
        for first in 0..length {
            let mut sums = [[s.splat(0.0); T]; STREAMS];
            let sums = &mut sums[..(count - first).div_ceil(length)];
            for index in 0..panel_bytes / Q::SHAPE.bytes() {
                let start = first * panel_bytes + index * Q::SHAPE.bytes();
                let group = |stream: usize| {
                    &panels[start + stream * length * panel_bytes..][..Q::SHAPE.bytes()]
                };
                if Q::SHAPE.runs > 2 {
                    for (stream, scales) in scales.iter_mut().enumerate().take(sums.len()) {
                        *scales = group_factors::<S, Q>(s, group(stream));
                    }
                }
                for within in 0..Q::SHAPE.runs {
                    let x = Column::new(&rows[index * Q::SHAPE.runs + within..], stride);
                    for (stream, (sums, scales)) in sums.iter_mut().zip(&scales).enumerate() {
                        let group = group(stream);
                        for line in (0..Q::RUN_SHARE).step_by(LINE_BYTES) {
                            prefetch(
                                group
                                    .as_ptr()
                                    .wrapping_add(within * Q::RUN_SHARE + DISTANCE + line),
                            );
                        }
                        let run = &group[Q::SHAPE.head_bytes + within * Q::SHAPE.run_bytes..]
                            [..Q::SHAPE.run_bytes];
                        let own = factors::<S, Q>(s, group, within % 2);
                        let factors = if Q::SHAPE.runs > 2 {
                            &scales[within]
                        } else {
                            &own
                        };
                        add_run::<S, Q, Q, 1, T>(s, from_mut(sums), [run], &x, [factors]);
                    }
                }
            }
            for (stream, sums) in sums.iter().enumerate() {
                for (t, sum) in sums.iter().enumerate() {
                    let unit = s.splat(input.unit(tokens.start + t));
                    *out.at(t, first + stream * length) = s.to_array(s.mul(*sum, unit));
                }
            }
        }
    }
}
