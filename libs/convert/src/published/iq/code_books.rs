//! The code books of the IQ types.
//!
//! They are constants of the GGUF format, from the authors of ggml (MIT licence).
//! `scripts/record-weights.py` reads them from the `gguf` package and writes the files.

/// Each entry stands for `N` weights. It is a u16 that holds their indexes into `levels`, with the
/// first weight's in the lowest bits.
pub(super) struct CodeBook<const N: usize> {
    entries: &'static [u8],
    levels: &'static [i8],
}

impl<const N: usize> CodeBook<N> {
    #[inline]
    pub fn entry(&self, index: usize) -> [i8; N] {
        let entry = u16::from_le_bytes(self.entries.as_chunks().0[index]);
        let bits = 16 / N;
        std::array::from_fn(|i| self.levels[usize::from(entry >> (i * bits)) % (1 << bits)])
    }
}

const IQ2_LEVELS: &[i8] = &[8, 25, 43];

/// In eighths, so that a weight's shift by an eighth is a whole number too.
pub(super) const IQ1: CodeBook<8> = CodeBook {
    entries: include_bytes!("code_books/iq1_s.bin"),
    levels: &[-8, 0, 8],
};
pub(super) const IQ2_XXS: CodeBook<8> = CodeBook {
    entries: include_bytes!("code_books/iq2_xxs.bin"),
    levels: IQ2_LEVELS,
};
pub(super) const IQ2_XS: CodeBook<8> = CodeBook {
    entries: include_bytes!("code_books/iq2_xs.bin"),
    levels: IQ2_LEVELS,
};
pub(super) const IQ2_S: CodeBook<8> = CodeBook {
    entries: include_bytes!("code_books/iq2_s.bin"),
    levels: IQ2_LEVELS,
};
pub(super) const IQ3_XXS: CodeBook<4> = CodeBook {
    entries: include_bytes!("code_books/iq3_xxs.bin"),
    levels: &[4, 12, 20, 28, 36, 44, 52, 62],
};
pub(super) const IQ3_S: CodeBook<4> = CodeBook {
    entries: include_bytes!("code_books/iq3_s.bin"),
    levels: &[1, 3, 5, 7, 9, 11, 13, 15],
};
