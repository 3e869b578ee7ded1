//! One quantised block with its fields spread out: the step between GGUF's bit packing and ours.

use half::f16;

use crate::WeightType::{self, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};

pub(crate) struct Codes {
    /// The block's f16 scale, and for Q4_K the f16 scale of its minimums.
    pub d: [u8; 2],
    pub dmin: [u8; 2],
    /// Q4_K: scale and minimum of each 32 weights, alternating. Q6_K: the signed scale of each 16.
    pub sub: [u8; 16],
    /// One code for each weight, in the row's order.
    pub q: [u8; 256],
}

impl Default for Codes {
    fn default() -> Self {
        Self { d: [0; 2], dmin: [0; 2], sub: [0; 16], q: [0; 256] }
    }
}

impl Codes {
    pub fn read_gguf(&mut self, ty: WeightType, block: &[u8]) {
        let d_at = if ty == Q6_K { 208 } else { 0 };
        self.d = [block[d_at], block[d_at + 1]];
        match ty {
            Q8_0 => self.q[..32].copy_from_slice(&block[2..34]),
            Q4_0 => split_nibbles(&block[2..18], &mut self.q[..32]),
            Q5_0 => {
                split_nibbles(&block[6..22], &mut self.q[..32]);
                for (k, q) in self.q[..32].iter_mut().enumerate() {
                    *q |= (block[2 + k / 8] >> (k % 8) & 1) << 4;
                }
            }
            Q4_K => {
                self.dmin = [block[2], block[3]];
                let packed = &block[4..16];
                for j in 0..4 {
                    self.sub[2 * j] = packed[j] & 63;
                    self.sub[2 * j + 1] = packed[j + 4] & 63;
                    self.sub[2 * j + 8] = packed[j + 8] & 15 | packed[j] >> 6 << 4;
                    self.sub[2 * j + 9] = packed[j + 8] >> 4 | packed[j + 4] >> 6 << 4;
                }
                for (bytes, q) in block[16..144].chunks_exact(32).zip(self.q.chunks_exact_mut(64)) {
                    split_nibbles(bytes, q);
                }
            }
            Q6_K => {
                self.sub.copy_from_slice(&block[192..208]);
                for (half, q) in self.q.chunks_exact_mut(128).enumerate() {
                    split_nibbles(&block[64 * half..][..64], q);
                    for (k, q) in q.iter_mut().enumerate() {
                        *q |= (block[128 + 32 * half + k % 32] >> (k / 32 * 2) & 3) << 4;
                    }
                }
            }
            _ => unreachable!("floats have no codes"),
        }
    }

    pub fn write_gguf(&self, ty: WeightType, block: &mut [u8]) {
        block.fill(0);
        block[if ty == Q6_K { 208 } else { 0 }..][..2].copy_from_slice(&self.d);
        match ty {
            Q8_0 => block[2..34].copy_from_slice(&self.q[..32]),
            Q4_0 => join_nibbles(&self.q[..32], &mut block[2..18]),
            Q5_0 => {
                join_nibbles(&self.q[..32], &mut block[6..22]);
                for (k, q) in self.q[..32].iter().enumerate() {
                    block[2 + k / 8] |= q >> 4 << (k % 8);
                }
            }
            Q4_K => {
                block[2..4].copy_from_slice(&self.dmin);
                for j in 0..4 {
                    let (scale, min) = (self.sub[2 * j + 8], self.sub[2 * j + 9]);
                    block[4 + j] = self.sub[2 * j] | scale >> 4 << 6;
                    block[8 + j] = self.sub[2 * j + 1] | min >> 4 << 6;
                    block[12 + j] = scale & 15 | min << 4;
                }
                for (bytes, q) in block[16..144].chunks_exact_mut(32).zip(self.q.chunks_exact(64)) {
                    join_nibbles(q, bytes);
                }
            }
            Q6_K => {
                block[192..208].copy_from_slice(&self.sub);
                for (half, q) in self.q.chunks_exact(128).enumerate() {
                    join_nibbles(q, &mut block[64 * half..][..64]);
                    for (k, q) in q.iter().enumerate() {
                        block[128 + 32 * half + k % 32] |= q >> 4 << (k / 32 * 2);
                    }
                }
            }
            _ => unreachable!("floats have no codes"),
        }
    }

    pub fn dequantise(&self, ty: WeightType, out: &mut [f32]) {
        let (d, dmin) = (f16::from_le_bytes(self.d).to_f32(), f16::from_le_bytes(self.dmin).to_f32());
        for (k, (out, &q)) in out.iter_mut().zip(&self.q).enumerate() {
            *out = match ty {
                Q8_0 => d * f32::from(q as i8),
                Q4_0 => d * (f32::from(q) - 8.0),
                Q5_0 => d * (f32::from(q) - 16.0),
                Q4_K => {
                    d * f32::from(self.sub[k / 32 * 2]) * f32::from(q)
                        - dmin * f32::from(self.sub[k / 32 * 2 + 1])
                }
                Q6_K => d * f32::from(self.sub[k / 16] as i8) * (f32::from(q) - 32.0),
                _ => unreachable!("floats have no codes"),
            };
        }
    }
}

/// Low nibbles fill the first half of `codes`, high nibbles the second.
pub(super) fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    let (low, high) = codes.split_at_mut(bytes.len());
    for ((byte, low), high) in bytes.iter().zip(low).zip(high) {
        (*low, *high) = (byte & 15, byte >> 4);
    }
}

pub(super) fn join_nibbles(codes: &[u8], bytes: &mut [u8]) {
    let (low, high) = codes.split_at(bytes.len());
    for ((byte, low), high) in bytes.iter_mut().zip(low).zip(high) {
        *byte = low & 15 | high << 4;
    }
}
