//! Each kernel against its formula in f64, and against itself on other tiers and in other chunks.

use jitllm_model::{Activation, Rows};

use super::*;
use crate::Cpu;
use crate::simd::OutputTile;

const TOKENS: usize = 23;

fn random_rows(width: usize) -> Rows {
    let mut rng = fastrand::Rng::with_seed(width as u64);
    let mut rows = Rows::new(TOKENS, width);
    for row in rows.first_mut(TOKENS) {
        row[..width].fill_with(|| rng.f32() - 0.3);
    }
    rows
}

/// Calls `work` for each chunk with its first row, the state and that chunk's rows of `out`. The
/// results must not depend on the tier or on the size of the chunks.
fn in_every_way(
    lines: usize,
    width: usize,
    work: impl Fn(Cpu, usize, Piece, OutputTile),
) -> Vec<Vec<f32>> {
    let run = |cpu: Cpu, chunk: usize| {
        let mut out = random_rows(width);
        let (values, stride) = out.flat_mut(TOKENS);
        let mut all = OutputTile::whole(values, stride).split_off_vectors(width.div_ceil(LANES));
        let mut state: Option<Vec<Line>> = None;
        for first in (0..TOKENS).step_by(chunk) {
            let mut after = vec![[f32::NAN; LANES]; lines];
            let piece = Piece {
                before: state.as_deref(),
                after: &mut after,
            };
            work(cpu, first, piece, all.split_off_rows(chunk));
            state = Some(after);
        }
        Vec::from_iter((0..TOKENS).map(|row| out.row(row)[..width].to_vec()))
    };
    let whole = run(Cpu::PORTABLE, TOKENS);
    for cpu in Cpu::available() {
        for chunk in [1, 5, TOKENS] {
            assert_eq!(run(cpu, chunk), whole, "{} by {chunk}", cpu.name());
        }
    }
    whole
}

fn assert_near(found: f32, expected: f64) {
    let error = (f64::from(found) - expected).abs();
    assert!(
        error < 1e-4 * expected.abs().max(1.0),
        "{found} for {expected}"
    );
}

#[test]
fn the_convolution_follows_its_formula() {
    for (channels, taps) in [(37, 4), (16, 2), (5, 3)] {
        let parameters = random_rows(taps * channels);
        let weights = &parameters.row(0)[..taps * channels];
        let bias = &parameters.row(1)[..channels];
        let found = in_every_way(11, channels, |cpu, _, piece, tile| {
            cpu.run(Convolve {
                piece,
                tile,
                first_channel: 0,
                weights,
                bias: Some(bias),
                taps,
                activation: Activation::Silu,
            });
        });
        let inputs = random_rows(channels);
        for (token, found) in found.iter().enumerate() {
            for (channel, found) in found.iter().enumerate() {
                let mut sum = f64::from(bias[channel]);
                for back in 0..taps.min(token + 1) {
                    let weight = weights[(taps - 1 - back) * channels + channel];
                    sum += f64::from(weight * inputs.row(token - back)[channel]);
                }
                assert_near(*found, sum / (1.0 + (-sum).exp()));
            }
        }
    }
}

#[test]
fn scans_follow_their_formulas() {
    for (size, width, skip) in [
        (8, 16, None),
        (7, 5, None),
        (9, 11, Some(0.5)),
        (1, 1, None),
    ] {
        let inputs = random_rows(2 * size + width + 2);
        let columns = TileColumns {
            query: 2,
            key: 2 + size,
            key_size: size,
            values: 2 + 2 * size..2 + 2 * size + width,
            decay: 0,
            strength: 1,
        };
        let found = in_every_way(size + 1, width, |cpu, first_row, piece, results| {
            cpu.run(ScanTile {
                piece,
                inputs: &inputs,
                first_row,
                columns: columns.clone(),
                skip,
                results,
            });
        });
        for (column, value_at) in columns.values.clone().enumerate() {
            let mut state = vec![0.0; size];
            for (token, found) in found.iter().enumerate() {
                let row: Vec<_> = inputs.row(token).iter().copied().map(f64::from).collect();
                let dot = |state: &[f64], at: usize| -> f64 {
                    state.iter().zip(&row[at..]).map(|(a, b)| a * b).sum()
                };
                state.iter_mut().for_each(|x| *x *= row[columns.decay]);
                let recalled = skip.map_or(dot(&state, columns.key), |_| 0.0);
                for (x, key) in state.iter_mut().zip(&row[columns.key..]) {
                    *x += key * row[columns.strength] * (row[value_at] - recalled);
                }
                let skipped = f64::from(skip.unwrap_or(0.0)) * row[value_at];
                assert_near(found[column], dot(&state, columns.query) + skipped);
            }
        }
    }
}
