//! Chooses the scales and codes of a block of fewer than eight bits.

use std::array::from_fn;

use half::f16;
use jitllm_container::layout::Codes;

/// Sums are kept in this many parts, so that their loops vectorise.
const LANES: usize = 8;

fn inverse(value: f32) -> f32 {
    if value.abs() < 1e-30 {
        0.0
    } else {
        1.0 / value
    }
}

/// The value that is furthest from zero.
fn peak(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, |peak, value| {
        if value.abs() > peak.abs() {
            value
        } else {
            peak
        }
    })
}

/// Rounds to f16, and gives the bytes too.
fn narrow(value: f32) -> (f32, [u8; 2]) {
    (
        f16::from_f32(value).to_f32(),
        f16::from_f32(value).to_le_bytes(),
    )
}

/// Q4_0 and Q5_0, whose peak takes the lowest code.
pub fn by_peak(values: &[f32], bits: usize, codes: &mut Codes) {
    let middle = (1 << (bits - 1)) as f32;
    let scale = peak(values.iter().copied()) / -middle;
    codes.d = narrow(scale).1;
    for (code, value) in codes.q.iter_mut().zip(values) {
        *code = ((value * inverse(scale) + (middle + 0.5)) as u8).min((1 << bits) - 1);
    }
}

/// Values that share a step: each stands as `step * level + base`.
struct Run<'a, const N: usize> {
    values: &'a [f32; N],
    /// Large values matter more to a product than their squared error says.
    weights: [f32; N],
    levels: [f32; 2],
}

impl<'a, const N: usize> Run<'a, N> {
    fn new(values: &'a [f32; N], levels: [f32; 2]) -> Self {
        let usual = (values.iter().map(|value| value * value).sum::<f32>() / N as f32).sqrt();
        Self {
            values,
            weights: values.map(|value| usual + value.abs()),
            levels,
        }
    }

    fn nearest(&self, step: f32, base: f32) -> [f32; N] {
        // Adding 1.5 × 2²³ rounds to a whole number.
        const ROUNDER: f32 = 12_582_912.0;
        let inverse = inverse(step);
        let [low, high] = self.levels;
        let bounded = |level: f32| {
            if level > low {
                if level < high { level } else { high }
            } else {
                low
            }
        };
        from_fn(|i| bounded((self.values[i] - base) * inverse) + ROUNDER - ROUNDER)
    }

    fn sum(&self, term: impl Fn(usize) -> f32) -> f32 {
        let mut parts = [0.0; LANES];
        for first in (0..N).step_by(LANES) {
            (0..LANES)
                .for_each(|lane| parts[lane] += self.weights[first + lane] * term(first + lane));
        }
        parts.iter().sum()
    }

    fn error(&self, step: f32, base: f32) -> f32 {
        let levels = self.nearest(step, base);
        self.sum(|i| (step * levels[i] + base - self.values[i]).powi(2))
    }

    /// Rounds with each trial's step and base, fits those to the levels by least squares, and keeps
    /// the best. A base is never above zero, and only zero unless `has_base`.
    fn best_of(&self, trials: impl Iterator<Item = (f32, f32)>, has_base: bool) -> (f32, f32) {
        let total = self.sum(|_| 1.0);
        let values = self.sum(|i| self.values[i]);
        let fitted = trials.map(|(step, base)| {
            let at = self.nearest(step, base);
            let levels = self.sum(|i| at[i]);
            let squares = self.sum(|i| at[i] * at[i]);
            let products = self.sum(|i| at[i] * self.values[i]);
            let spread = total * squares - levels * levels;
            let base = if has_base && spread > 1e-6 * total * squares {
                ((squares * values - levels * products) / spread).min(0.0)
            } else {
                0.0
            };
            let step = (products - base * levels) * inverse(squares);
            // By this much the fit lowers the squared error.
            (step * products + base * values, step, base)
        });
        fitted
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or((0.0, 0.0), |(_, step, base)| (step, base))
    }
}

pub fn q4_k(values: &[f32], codes: &mut Codes) {
    let runs: [_; 8] = from_fn(|run| Run::<32>::new(&values.as_chunks().0[run], [0.0, 15.0]));
    let fits = runs.each_ref().map(|run| {
        let (low, high) = run
            .values
            .iter()
            .fold((0f32, f32::MIN), |(low, high), value| {
                (low.min(*value), high.max(*value))
            });
        // Each trial gives up some steps at either end of the range, or leaves them free.
        let margins = [-0.35, 0.0, 0.35, 0.7];
        let trials = margins
            .into_iter()
            .flat_map(|below| margins.map(|above| (below, (high - low) / (15.0 + below + above))));
        run.best_of(trials.map(|(below, step)| (step, low + below * step)), true)
    });
    let (d, dmin);
    (d, codes.d) = narrow(peak(fits.map(|fit| fit.0)) / 63.0);
    (dmin, codes.dmin) = narrow(-peak(fits.map(|fit| fit.1)) / 63.0);
    for (index, (run, (step, base))) in runs.iter().zip(fits).enumerate() {
        let around =
            |exact: f32| [exact as u8, (exact as u8).saturating_add(1)].map(|whole| whole.min(63));
        let pairs = around(step * inverse(d))
            .into_iter()
            .flat_map(|scale| around(-base * inverse(dmin)).map(|minimum| [scale, minimum]));
        let meaning =
            |[scale, minimum]: [u8; 2]| (d * f32::from(scale), -dmin * f32::from(minimum));
        let rated = pairs.map(|pair| (run.error(meaning(pair).0, meaning(pair).1), pair));
        let pair = rated
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or([0; 2], |(_, pair)| pair);
        codes.sub[2 * index..][..2].copy_from_slice(&pair);
        codes.q[32 * index..][..32].copy_from_slice(
            &run.nearest(meaning(pair).0, meaning(pair).1)
                .map(|level| level as u8),
        );
    }
}

pub fn q6_k(values: &[f32], codes: &mut Codes) {
    let runs: [_; 16] = from_fn(|run| Run::<16>::new(&values.as_chunks().0[run], [-32.0, 31.0]));
    let steps = runs.each_ref().map(|run| {
        let peak = peak(*run.values);
        run.best_of(
            (0..10).map(|trial| (peak / (0.4 * trial as f32 - 32.6), 0.0)),
            false,
        )
        .0
    });
    let d;
    (d, codes.d) = narrow(peak(steps) / -128.0);
    for (index, (run, step)) in runs.iter().zip(steps).enumerate() {
        let below = (step * inverse(d)).floor() as i8;
        let rated = [below, below.saturating_add(1)]
            .map(|scale| (run.error(d * f32::from(scale), 0.0), scale));
        let scale = rated[usize::from(rated[1].0 < rated[0].0)].1;
        codes.sub[index] = scale as u8;
        codes.q[16 * index..][..16].copy_from_slice(
            &run.nearest(d * f32::from(scale), 0.0)
                .map(|level| (level + 32.0) as u8),
        );
    }
}
