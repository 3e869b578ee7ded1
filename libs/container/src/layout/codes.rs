//! One quantised block with its fields spread out: the step between GGUF's bit packing and ours.

use half::f16;

use super::plane::Transfer;
use crate::WeightType::{self, *};
use crate::{IQ4_LEVELS, MXFP4_LEVELS};

pub struct Codes {
    /// The block's f16 scale, and that of its minimums.
    pub d: [u8; 2],
    pub dmin: [u8; 2],
    /// Q4_K and Q5_K: scale and minimum of each 32 weights, alternating. Q2_K: both for each 16, in
    /// a nibble each. Q3_K: the scale of each 16, plus 32. Q6_K: the same, signed. IQ4_XS: its six
    /// bytes of scales, as in GGUF. MXFP4: its exponent, which takes the place of `d`.
    pub sub: [u8; 16],
    /// One code for each weight, in the row's order.
    pub q: [u8; 256],
}

impl Default for Codes {
    fn default() -> Self {
        Self {
            d: [0; 2],
            dmin: [0; 2],
            sub: [0; 16],
            q: [0; 256],
        }
    }
}

/// Where a GGUF block has `d`, which `dmin` follows.
fn scale_at(ty: WeightType) -> usize {
    match ty {
        Q2_K => 80,
        Q3_K => 108,
        Q6_K => 208,
        _ => 0,
    }
}

#[inline(always)]
fn move_codes(ty: WeightType, mut codes: Transfer) {
    match ty {
        Q8_0 => codes.plane(2, 32, 8, 0),
        Q4_0 | IQ4_NL => codes.plane(2, 16, 4, 0),
        Q4_1 => codes.plane(4, 16, 4, 0),
        Q5_0 => codes.plane(6, 16, 4, 0).plane(2, 1, 1, 4),
        Q5_1 => codes.plane(8, 16, 4, 0).plane(4, 1, 1, 4),
        Q2_K => codes.plane(16, 32, 2, 0),
        Q3_K => codes.plane(32, 32, 2, 0).plane(0, 32, 1, 2),
        Q4_K => codes.plane(16, 32, 4, 0),
        Q5_K => codes.plane(48, 32, 4, 0).plane(16, 32, 1, 4),
        Q6_K => codes.plane(0, 64, 4, 0).plane(128, 32, 2, 4),
        IQ4_XS => codes.plane(8, 16, 4, 0),
        MXFP4 => codes.plane(1, 16, 4, 0),
        F32 | F16 | BF16 => unreachable!("floats have no codes"),
    };
}

/// Q4_K's and Q5_K's follow no such pattern.
#[inline(always)]
fn move_scales(ty: WeightType, mut scales: Transfer) {
    match ty {
        Q2_K => scales.plane(0, 16, 8, 0),
        Q3_K => scales.plane(96, 8, 4, 0).plane(104, 4, 2, 4),
        Q6_K => scales.plane(192, 16, 8, 0),
        _ => return,
    };
}

/// 2 to the power of `exponent - 128`: half of the block's scale, since the levels are doubled.
fn mxfp4_scale(exponent: u8) -> f32 {
    f32::from_bits(match exponent {
        // These two are subnormal.
        0 | 1 => 1 << (21 + exponent),
        _ => u32::from(exponent - 1) << 23,
    })
}

impl Codes {
    pub fn read_gguf(&mut self, ty: WeightType, block: &[u8]) {
        if ty != MXFP4 {
            self.d.copy_from_slice(&block[scale_at(ty)..][..2]);
        }
        if ty.has_minimum() {
            self.dmin.copy_from_slice(&block[scale_at(ty) + 2..][..2]);
        }
        self.q[..ty.block_len()].fill(0);
        self.sub = [0; 16];
        move_codes(ty, Transfer::Read(block, &mut self.q[..ty.block_len()]));
        move_scales(ty, Transfer::Read(block, &mut self.sub));
        if ty == MXFP4 {
            self.sub[0] = block[0];
        } else if ty == IQ4_XS {
            self.sub[..6].copy_from_slice(&block[2..8]);
        } else if matches!(ty, Q4_K | Q5_K) {
            let packed = &block[4..16];
            for j in 0..4 {
                self.sub[2 * j] = packed[j] & 63;
                self.sub[2 * j + 1] = packed[j + 4] & 63;
                self.sub[2 * j + 8] = packed[j + 8] & 15 | packed[j] >> 6 << 4;
                self.sub[2 * j + 9] = packed[j + 8] >> 4 | packed[j + 4] >> 6 << 4;
            }
        }
    }

    pub fn write_gguf(&self, ty: WeightType, block: &mut [u8]) {
        block.fill(0);
        if ty != MXFP4 {
            block[scale_at(ty)..][..2].copy_from_slice(&self.d);
        }
        if ty.has_minimum() {
            block[scale_at(ty) + 2..][..2].copy_from_slice(&self.dmin);
        }
        move_codes(ty, Transfer::Write(&self.q[..ty.block_len()], block));
        move_scales(ty, Transfer::Write(&self.sub, block));
        if ty == MXFP4 {
            block[0] = self.sub[0];
        } else if ty == IQ4_XS {
            block[2..8].copy_from_slice(&self.sub[..6]);
        } else if matches!(ty, Q4_K | Q5_K) {
            for j in 0..4 {
                let scale = self.sub[2 * j + 8];
                let min = self.sub[2 * j + 9];
                block[4 + j] = self.sub[2 * j] | scale >> 4 << 6;
                block[8 + j] = self.sub[2 * j + 1] | min >> 4 << 6;
                block[12 + j] = scale & 15 | min << 4;
            }
        }
    }

    pub fn dequantise(&self, ty: WeightType, out: &mut [f32]) {
        let d = f16::from_le_bytes(self.d).to_f32();
        let dmin = f16::from_le_bytes(self.dmin).to_f32();
        for (half, (out, codes)) in out
            .chunks_exact_mut(16)
            .zip(self.q.chunks_exact(16))
            .enumerate()
        {
            let run = half / 2;
            let sub = &self.sub;
            let (scale, minimum) = match ty {
                Q4_1 | Q5_1 => (d, -dmin),
                Q2_K => (
                    d * f32::from(sub[half] & 15),
                    dmin * f32::from(sub[half] >> 4),
                ),
                Q3_K => (d * (f32::from(sub[half]) - 32.0), 0.0),
                Q4_K | Q5_K => (
                    d * f32::from(sub[2 * run]),
                    dmin * f32::from(sub[2 * run + 1]),
                ),
                Q6_K => (d * f32::from(sub[half] as i8), 0.0),
                IQ4_XS => {
                    let low = sub[2 + run / 2] >> (run % 2 * 4) & 15;
                    let high = sub[run / 4] >> (run % 4 * 2) & 3;
                    (d * (f32::from(low | high << 4) - 32.0), 0.0)
                }
                MXFP4 => (mxfp4_scale(sub[0]), 0.0),
                _ => (d, 0.0),
            };
            for (out, &code) in out.iter_mut().zip(codes) {
                let level = match ty {
                    IQ4_NL | IQ4_XS => IQ4_LEVELS[usize::from(code & 15)],
                    MXFP4 => MXFP4_LEVELS[usize::from(code & 15)],
                    Q3_K | Q4_0 | Q5_0 | Q6_K => code as i8 - (1 << (ty.bits() - 1)),
                    _ => code as i8,
                };
                *out = scale * f32::from(level) - minimum;
            }
        }
    }
}
