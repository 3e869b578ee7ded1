//! Reads a block of an IQ type into whole numbers, without loss.
//!
//! A block has eight *runs* of 32 weights, and a run has four *octets* of eight.

use std::array::from_fn;

use half::f16;

use super::IqType::{self, *};
use super::{BLOCK_LEN, code_books};

/// A weight is `unit` times its scale times its level.
pub(super) struct Block {
    pub unit: f32,
    /// One for each 16 weights: an odd number up to 31, or for the IQ1 types up to 15.
    pub scales: [u8; 16],
    pub levels: [i8; BLOCK_LEN],
}

/// The code of an octet's scale, and its levels.
type Octet = (usize, [i8; 8]);

impl Block {
    pub fn decode(ty: IqType, bytes: &[u8]) -> Self {
        let fields = Fields(bytes);
        let d = match ty {
            // Its bits are spread over the tops of the four words of scales.
            IQ1_M => (0..4)
                .map(|word| fields.bits(48 + 2 * word, 12, 4) << (4 * word))
                .sum(),
            _ => fields.bits(0, 0, 8) | fields.bits(1, 0, 8) << 8,
        };
        let d = f16::from_bits(d as u16).to_f32();
        match ty {
            IQ1_S => Self::of_octets(d / 8.0, |octet| fields.iq1_s(octet)),
            IQ1_M => Self::of_octets(d / 8.0, |octet| fields.iq1_m(octet)),
            IQ2_XXS => Self::of_octets(d / 8.0, |octet| fields.iq2_xxs(octet)),
            IQ2_XS => Self::of_octets(d / 8.0, |octet| fields.iq2_xs(octet)),
            IQ2_S => Self::of_octets(d / 8.0, |octet| fields.iq2_s(octet)),
            IQ3_XXS => Self::of_octets(d / 4.0, |octet| fields.iq3_xxs(octet)),
            IQ3_S => Self::of_octets(d, |octet| fields.iq3_s(octet)),
        }
    }

    fn of_octets(unit: f32, read: impl Fn(usize) -> Octet) -> Self {
        let mut scales = [0; 16];
        let mut levels = [0; BLOCK_LEN];
        for (octet, out) in levels.as_chunks_mut().0.iter_mut().enumerate() {
            let (scale, levels) = read(octet);
            scales[octet / 2] = 2 * scale as u8 + 1;
            *out = levels;
        }
        Self {
            unit,
            scales,
            levels,
        }
    }
}

/// A block's bytes, with a method for each type that reads one octet.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    /// Up to nine bits, which start `skipped` bits after the start of the byte `at`.
    #[inline]
    fn bits(self, at: usize, skipped: usize, count: usize) -> usize {
        let byte = at + skipped / 8;
        let next = self.0.get(byte + 1).copied().unwrap_or(0);
        usize::from(u16::from_le_bytes([self.0[byte], next]) >> (skipped % 8)) % (1 << count)
    }

    /// One of the fields of `width` bits that follow each other from the byte `at`.
    #[inline]
    fn item(self, at: usize, index: usize, width: usize) -> usize {
        self.bits(at, index * width, width)
    }

    /// Each run has a u16 with the top bits of its four entries, its scale and its shift.
    fn iq1_s(self, octet: usize) -> Octet {
        let word = 34 + octet / 4 * 2;
        let entry = self.item(2, octet, 8) | self.item(word, octet % 4, 3) << 8;
        (
            self.bits(word, 12, 3),
            shifted(entry, self.bits(word, 15, 1)),
        )
    }

    /// Each octet has a nibble with the top bits of its entry and its shift.
    fn iq1_m(self, octet: usize) -> Octet {
        let nibble = self.item(32, octet, 4);
        let entry = self.item(0, octet, 8) | (nibble % 8) << 8;
        let scale = self.item(48 + octet / 8 * 2, octet / 2 % 4, 3);
        (scale, shifted(entry, nibble / 8))
    }

    /// Each run has four entries, and then a u32 with their signs and its scale.
    fn iq2_xxs(self, octet: usize) -> Octet {
        let run = 2 + octet / 4 * 8;
        let sizes = code_books::IQ2_XXS.entry(self.item(run, octet % 4, 8));
        let signs = with_parity(self.item(run + 4, octet % 4, 7));
        (self.bits(run + 4, 28, 4), signed(sizes, signs))
    }

    /// Each octet has a u16 with its entry and its signs.
    fn iq2_xs(self, octet: usize) -> Octet {
        let word = 2 + 2 * octet;
        let sizes = code_books::IQ2_XS.entry(self.bits(word, 0, 9));
        let signs = with_parity(self.bits(word, 9, 7));
        (self.item(66, octet / 2, 4), signed(sizes, signs))
    }

    fn iq2_s(self, octet: usize) -> Octet {
        let entry = self.item(2, octet, 8) | self.item(66, octet, 2) << 8;
        let sizes = code_books::IQ2_S.entry(entry);
        (
            self.item(74, octet / 2, 4),
            signed(sizes, self.item(34, octet, 8)),
        )
    }

    /// After all entries, each run has a u32 with its signs and its scale.
    fn iq3_xxs(self, octet: usize) -> Octet {
        let word = 66 + octet / 4 * 4;
        let sizes = joined(|half| code_books::IQ3_XXS.entry(self.item(2, 2 * octet + half, 8)));
        let signs = with_parity(self.item(word, octet % 4, 7));
        (self.bits(word, 28, 4), signed(sizes, signs))
    }

    fn iq3_s(self, octet: usize) -> Octet {
        let sizes = joined(|half| {
            let index = 2 * octet + half;
            code_books::IQ3_S.entry(self.item(2, index, 8) | self.item(66, index, 1) << 8)
        });
        (
            self.item(106, octet / 4, 4),
            signed(sizes, self.item(74, octet, 8)),
        )
    }
}

fn shifted(entry: usize, goes_down: usize) -> [i8; 8] {
    let shift = 1 - 2 * goes_down as i8;
    code_books::IQ1.entry(entry).map(|level| level + shift)
}

fn joined(half: impl Fn(usize) -> [i8; 4]) -> [i8; 8] {
    let halves = [half(0), half(1)];
    from_fn(|i| halves[i / 4][i % 4])
}

/// Where seven signs are stored, the eighth makes the count of negative weights even.
fn with_parity(signs: usize) -> usize {
    signs | (signs.count_ones() as usize % 2) << 7
}

fn signed(sizes: [i8; 8], signs: usize) -> [i8; 8] {
    from_fn(|i| sizes[i] * (1 - 2 * (signs >> i & 1) as i8))
}
