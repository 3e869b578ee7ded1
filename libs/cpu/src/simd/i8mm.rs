//! Arm's `smmla`: exact sums of eight byte products, for two tokens and two rows at once.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::neon::quarters;
use super::{Neon, Simd};

#[derive(Clone, Copy)]
pub struct I8mm(pub Neon, ());

type Line = [u8; 64];

impl I8mm {
    pub fn detect() -> Option<Self> {
        let neon = Neon::detect()?;
        is_aarch64_feature_detected!("i8mm").then_some(Self(neon, ()))
    }

    /// From two lines with four bytes of each row, to two with eight. Of each four rows, the first
    /// line gets the first two.
    #[inline(always)]
    pub fn join_quads(self, [early, late]: &[Line; 2]) -> [Line; 2] {
        let s = self.0;
        let early = s.load_line(early);
        let late = s.load_line(late);
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            [
                s.to_line(quarters!(|q| vzip1q_s32(early[q], late[q]))),
                s.to_line(quarters!(|q| vzip2q_s32(early[q], late[q]))),
            ]
        }
    }

    /// For each token, its start plus its quads' products with each row's, as sixteen i32. Each two
    /// of `weights` are from [`Self::join_quads`], and all bytes are signed.
    #[inline(always)]
    pub fn multiply(self, starts: [i32; 2], tokens: [&[i32]; 2], weights: &[Line]) -> [Line; 2] {
        let s = self.0;
        // A register has two rows of the first token, and then the same two of the second.
        let starts = [[[starts[0]; 2], [starts[1]; 2]]; 4];
        let mut sums = [s.load_line(&bytemuck::must_cast(starts)); 2];
        let [first, second] = tokens.map(|quads| quads.as_chunks::<2>().0);
        let octets = first.iter().zip(second);
        for ((first, second), lines) in octets.zip(weights.as_chunks::<2>().0) {
            for (sums, line) in sums.iter_mut().zip(lines) {
                let rows = s.load_line(line);
                // SAFETY: `self` proves the instruction, and each load reads the two quads given.
                unsafe {
                    let x = vcombine_s32(vld1_s32(first.as_ptr()), vld1_s32(second.as_ptr()));
                    asm!(
                        ".arch_extension i8mm",
                        "smmla {0:v}.4s, {x:v}.16b, {4:v}.16b",
                        "smmla {1:v}.4s, {x:v}.16b, {5:v}.16b",
                        "smmla {2:v}.4s, {x:v}.16b, {6:v}.16b",
                        "smmla {3:v}.4s, {x:v}.16b, {7:v}.16b",
                        inout(vreg) sums[0], inout(vreg) sums[1], inout(vreg) sums[2], inout(vreg) sums[3],
                        in(vreg) rows[0], in(vreg) rows[1], in(vreg) rows[2], in(vreg) rows[3],
                        x = in(vreg) x,
                        options(pure, nomem, nostack),
                    );
                }
            }
        }
        let [early, late] = sums;
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            [
                s.to_line(quarters!(|q| vcombine_s32(
                    vget_low_s32(early[q]),
                    vget_low_s32(late[q])
                ))),
                s.to_line(quarters!(|q| vcombine_s32(
                    vget_high_s32(early[q]),
                    vget_high_s32(late[q])
                ))),
            ]
        }
    }
}
