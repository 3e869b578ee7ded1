//! Long-context scaling, as one divisor for each rotated pair's frequency.

use std::f64::consts::TAU;

use jitllm_container::Rope;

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
}

impl Scaling {
    /// Scales `rope` further. Its `dims` must have been checked.
    pub fn apply(&self, rope: &mut Rope) {
        rope.divisors.resize(rope.dims / 2, 1.0);
        for (pair, divisor) in rope.divisors.iter_mut().enumerate() {
            let frequency = f64::from(rope.theta).powf(-2.0 * pair as f64 / rope.dims as f64);
            *divisor *= self.divisor(frequency) as f32;
        }
    }

    fn divisor(&self, frequency: f64) -> f64 {
        match *self {
            Self::Linear { factor } => factor,
            Self::Llama3 { factor, low_frequency, high_frequency, original_context } => {
                let turns = original_context * frequency / TAU;
                let kept = ((turns - low_frequency) / (high_frequency - low_frequency)).clamp(0.0, 1.0);
                1.0 / (kept + (1.0 - kept) / factor)
            }
        }
    }
}
