//! A causal convolution of each channel by itself.

use jitllm_model::Activation;

use super::Piece;
use crate::LANES;
use crate::simd::{Kernel, OutputTile, Simd};
use crate::vector::{activated, load_padded};

pub struct Convolve<'a> {
    /// The earlier inputs.
    pub piece: Piece<'a>,
    /// The piece's channels of the chunk's rows, which the results replace.
    pub tile: OutputTile<'a>,
    pub first_channel: usize,
    /// Of all channels, for one tap after another.
    pub weights: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub taps: usize,
    pub activation: Activation,
}

impl Kernel for Convolve<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let channels = self.weights.len() / self.taps;
        let earlier = self.taps - 1;
        let state = &mut self.piece.into_copy()[..self.tile.vectors() * earlier];
        for row in 0..self.tile.rows() {
            for (vector, history) in state.chunks_exact_mut(earlier).enumerate() {
                let first = self.first_channel + vector * LANES;
                let len = LANES.min(channels - first);
                let mut sum = match self.bias {
                    Some(bias) => load_padded(s, &bias[first..][..len], 0.0),
                    None => s.splat(0.0),
                };
                // From the latest input back, so that each can take the place of the one before.
                let mut input = s.load(self.tile.at(row, vector));
                for tap in (0..self.taps).rev() {
                    let weights = &self.weights[tap * channels + first..][..len];
                    sum = s.fma(load_padded(s, weights, 0.0), input, sum);
                    if tap > 0 {
                        let older = s.load(&history[tap - 1]);
                        history[tap - 1] = s.to_array(input);
                        input = older;
                    }
                }
                *self.tile.at(row, vector) = s.to_array(activated(s, self.activation, sum));
            }
        }
    }
}
