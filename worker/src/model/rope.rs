//! Rotary position embedding.

use jitllm_container::{ModelSpec, RopePairing};
use jitllm_cpu::Cpu;

pub struct Rotation {
    /// For each table, its pairs' frequencies and its magnitude.
    tables: Vec<(Vec<f32>, f64)>,
    dims: usize,
    adjacent: bool,
    head_size: usize,
}

impl Rotation {
    pub fn new(spec: &ModelSpec, context: usize) -> Self {
        let rope = &spec.rope;
        let frequencies = |theta: f32, divisors: &[f32]| {
            let plain =
                |pair: usize| f64::from(theta).powf(-2.0 * pair as f64 / rope.dims as f64) as f32;
            (0..rope.dims / 2)
                .map(|pair| plain(pair) / divisors.get(pair).unwrap_or(&1.0))
                .collect()
        };
        let divisors = rope
            .long_for(context)
            .map_or(&rope.divisors, |long| &long.divisors);
        let mut tables = vec![(
            frequencies(rope.theta, divisors),
            rope.magnitude.unwrap_or(1.0).into(),
        )];
        tables.extend(
            spec.local_theta()
                .map(|theta| (frequencies(theta, &[]), 1.0)),
        );
        Self {
            tables,
            dims: rope.dims,
            adjacent: rope.pairing == RopePairing::Adjacent,
            head_size: spec.head_size,
        }
    }

    /// Fills a position's tables. Each has a cosine for each rotated value, then a signed sine for each.
    pub fn fill(&self, position: usize, row: &mut [f32]) {
        for ((frequencies, magnitude), table) in
            self.tables.iter().zip(row.chunks_mut(2 * self.dims))
        {
            for (pair, frequency) in frequencies.iter().enumerate() {
                // The angle is rounded to f32, as it was when the model was trained.
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                let [sin, cos] = [sin, cos].map(|value| (value * magnitude) as f32);
                let (first, second) = if self.adjacent {
                    (2 * pair, 2 * pair + 1)
                } else {
                    (pair, pair + self.dims / 2)
                };
                table[first] = cos;
                table[second] = cos;
                table[self.dims + first] = -sin;
                table[self.dims + second] = sin;
            }
        }
    }

    pub fn apply(&self, cpu: Cpu, table: &[f32], heads: &mut [f32]) {
        cpu.rotate(
            heads,
            self.head_size,
            &table[..self.dims],
            &table[self.dims..2 * self.dims],
            self.adjacent,
        );
    }
}
