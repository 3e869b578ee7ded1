//! Rotary position embedding.

use jitllm_container::{Rope, RopePairing};
use jitllm_cpu::Cpu;

pub struct Rotation {
    frequencies: Vec<f32>,
    adjacent: bool,
    head_size: usize,
}

impl Rotation {
    pub fn new(rope: &Rope, head_size: usize) -> Self {
        let frequency = |pair: usize| {
            let divisor = rope.divisors.get(pair).copied().unwrap_or(1.0);
            f64::from(rope.theta).powf(-2.0 * pair as f64 / rope.dims as f64) as f32 / divisor
        };
        let frequencies = (0..rope.dims / 2).map(frequency).collect();
        Self { frequencies, adjacent: rope.pairing == RopePairing::Adjacent, head_size }
    }

    /// Fills a position's table: a cosine for each rotated value, then a signed sine for each.
    pub fn fill(&self, position: usize, table: &mut [f32]) {
        let pairs = self.frequencies.len();
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            // The angle is rounded to f32, as it was when the model was trained.
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            let (first, second) = if self.adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            (table[first], table[second]) = (cos as f32, cos as f32);
            (table[2 * pairs + first], table[2 * pairs + second]) = (-sin as f32, sin as f32);
        }
    }

    pub fn apply(&self, cpu: Cpu, table: &[f32], heads: &mut [f32]) {
        let dims = 2 * self.frequencies.len();
        cpu.rotate(heads, self.head_size, &table[..dims], &table[dims..2 * dims], self.adjacent);
    }
}
