//! The one way in which GGUF and the panels both pack small values into bytes.

/// Some bits of each value. The first `stripe` values have the lowest bits of the `stripe` bytes
/// from `at` on, the next values have the next bits, and when those bytes are full, the next stripe
/// of bytes begins.
#[derive(Clone, Copy)]
struct Plane {
    at: usize,
    stripe: usize,
    bits: usize,
    /// Where these bits belong in a value.
    shift: usize,
}

impl Plane {
    /// The first byte and the first bit of a stripe of values, and the mask of a value's bits.
    #[inline(always)]
    fn locate(self, stripe: usize) -> (usize, usize, u8) {
        (
            self.at + stripe * self.bits / 8 * self.stripe,
            stripe * self.bits % 8,
            u8::MAX >> (8 - self.bits),
        )
    }

    /// Sets these bits in `values`.
    #[inline(always)]
    fn read(self, bytes: &[u8], values: &mut [u8]) {
        for (stripe, values) in values.chunks_exact_mut(self.stripe).enumerate() {
            let (at, bit, mask) = self.locate(stripe);
            values
                .iter_mut()
                .zip(&bytes[at..][..self.stripe])
                .for_each(|(value, byte)| *value |= (byte >> bit & mask) << self.shift);
        }
    }

    /// Sets these bits in `bytes`.
    #[inline(always)]
    fn write(self, values: &[u8], bytes: &mut [u8]) {
        for (stripe, values) in values.chunks_exact(self.stripe).enumerate() {
            let (at, bit, mask) = self.locate(stripe);
            values
                .iter()
                .zip(&mut bytes[at..][..self.stripe])
                .for_each(|(value, byte)| *byte |= (value >> self.shift & mask) << bit);
        }
    }
}

/// Moves planes from the first slice to the second, which starts as zeros.
pub(super) enum Transfer<'a> {
    Read(&'a [u8], &'a mut [u8]),
    Write(&'a [u8], &'a mut [u8]),
}

impl Transfer<'_> {
    /// Inlined, so that the compiler knows each plane's numbers.
    #[inline(always)]
    pub fn plane(&mut self, at: usize, stripe: usize, bits: usize, shift: usize) -> &mut Self {
        let plane = Plane {
            at,
            stripe,
            bits,
            shift,
        };
        match self {
            Self::Read(bytes, values) => plane.read(bytes, values),
            Self::Write(values, bytes) => plane.write(values, bytes),
        }
        self
    }
}
