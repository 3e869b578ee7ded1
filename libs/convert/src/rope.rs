//! Long-context scaling, as one divisor for each rotated pair's frequency.

use std::f64::consts::TAU;

use jitllm_model::Rope;

pub(crate) enum Scaling {
    Linear {
        factor: f64,
    },
    /// Slows long wavelengths by `factor`, keeps short ones, and blends those between.
    Llama3 {
        factor: f64,
        low_frequency: f64,
        high_frequency: f64,
        original_context: f64,
    },
    Yarn(Yarn),
}

/// The same idea, blended by a pair's index. `turns` are those within the original context where
/// blending starts and ends.
pub(crate) struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    pub turns: [Option<f64>; 2],
    pub whole_pairs: bool,
}

/// YaRN's usual factor for cosines and sines is this with a `weight` of 1.
pub(crate) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl Yarn {
    fn kept(&self, pair: usize, rope: &Rope) -> f64 {
        let dims = rope.dims as f64;
        let pair_with = |turns: f64| {
            dims * (self.original_context as f64 / (turns * TAU)).ln()
                / (2.0 * f64::from(rope.theta).ln())
        };
        let first = pair_with(self.turns[0].unwrap_or(32.0));
        let last = pair_with(self.turns[1].unwrap_or(1.0));
        let [first, last] = if self.whole_pairs {
            [first.floor(), last.ceil()]
        } else {
            [first, last]
        };
        let first = first.max(0.0);
        let last = last.min(dims - 1.0);
        1.0 - ((pair as f64 - first) / if last == first { 0.001 } else { last - first })
            .clamp(0.0, 1.0)
    }
}

impl Scaling {
    /// Scales a RoPE further, which may lengthen the model's context. Its `dims` must have been
    /// checked.
    pub fn apply(&self, rope: &mut Rope, context: &mut usize) {
        let scaled =
            |pair| rope.divisors.get(pair).unwrap_or(&1.0) * self.divisor(pair, rope) as f32;
        rope.divisors = (0..rope.dims / 2).map(scaled).collect();
        // Qwen's instructions for YaRN leave the stated context as it was.
        if let Self::Yarn(yarn) = self {
            *context = (*context).max((yarn.original_context as f64 * yarn.factor) as usize);
        }
    }

    fn divisor(&self, pair: usize, rope: &Rope) -> f64 {
        let (factor, kept) = match *self {
            Self::Linear { factor } => return factor,
            Self::Llama3 {
                factor,
                low_frequency,
                high_frequency,
                original_context,
            } => {
                let turns = original_context
                    * f64::from(rope.theta).powf(-2.0 * pair as f64 / rope.dims as f64)
                    / TAU;
                (
                    factor,
                    ((turns - low_frequency) / (high_frequency - low_frequency)).clamp(0.0, 1.0),
                )
            }
            Self::Yarn(ref yarn) => (yarn.factor, yarn.kept(pair, rope)),
        };
        1.0 / (kept + (1.0 - kept) / factor)
    }
}
