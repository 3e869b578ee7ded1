//! The gated delta rule and Mamba-2's scan, on sixteen columns of one head's matrix.

use std::ops::Range;

use super::{Line, Piece};
use crate::Rows;
use crate::simd::{Kernel, OutputTile, Simd};
use crate::vector::load_padded;

/// Where a tile's inputs are in a token's row.
#[derive(Clone)]
pub struct TileColumns {
    pub query: usize,
    pub key: usize,
    pub key_size: usize,
    /// Up to sixteen.
    pub values: Range<usize>,
    pub decay: usize,
    pub strength: usize,
}

pub struct ScanTile<'a> {
    pub piece: Piece<'a>,
    pub inputs: &'a Rows,
    /// Of `inputs`. The chunk has as many rows as `results`.
    pub first_row: usize,
    pub columns: TileColumns,
    /// Mamba-2's factor for the value in the result, or `None` for the delta rule.
    pub skip: Option<f32>,
    pub results: OutputTile<'a>,
}

impl Kernel for ScanTile<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.skip {
            None => self.scan::<S, true>(s),
            Some(_) => self.scan::<S, false>(s),
        }
    }
}

impl ScanTile<'_> {
    #[inline(always)]
    fn scan<S: Simd, const IS_DELTA: bool>(mut self, s: S) {
        let columns = self.columns;
        let size = columns.key_size;
        let state = &mut self.piece.into_copy()[..size];
        let tokens = self.results.rows();
        let row_of = |token: usize| self.inputs.row(self.first_row + token.min(tokens - 1));
        let mut recalled = s.splat(0.0);
        if IS_DELTA {
            recalled = recall(s, state, &row_of(0)[columns.key..][..size]);
        }
        for token in 0..tokens {
            let row = row_of(token);
            let decay = s.splat(row[columns.decay]);
            let values = load_padded(s, &row[columns.values.clone()], 0.0);
            let mut change = values;
            if IS_DELTA {
                change = s.sub(values, s.mul(recalled, decay));
            }
            let mut update = Update::<S> {
                decay,
                change: s.mul(change, s.splat(row[columns.strength])),
                result: [s.splat(0.0); 2],
                recalled: [s.splat(0.0); 2],
            };
            let factors = [
                &row[columns.key..][..size],
                &row[columns.query..][..size],
                &row_of(token + 1)[columns.key..][..size],
            ];
            update.apply::<IS_DELTA>(s, state, factors);
            recalled = s.add(update.recalled[0], update.recalled[1]);
            let mut result = s.add(update.result[0], update.result[1]);
            if let Some(skip) = self.skip {
                result = s.fma(values, s.splat(skip), result);
            }
            *self.results.at(token, 0) = s.to_array(result);
        }
    }
}

/// `key * state`, with the same bits as [`Update::recalled`] adds up to.
#[inline(always)]
fn recall<S: Simd>(s: S, state: &[Line], key: &[f32]) -> S::F {
    let mut sums = [s.splat(0.0); 2];
    let (pairs, last) = state.as_chunks::<2>();
    for (lines, key) in pairs.iter().zip(key.as_chunks::<2>().0) {
        sums[0] = s.fma(s.load(&lines[0]), s.splat(key[0]), sums[0]);
        sums[1] = s.fma(s.load(&lines[1]), s.splat(key[1]), sums[1]);
    }
    if let ([line], Some(key)) = (last, key.last()) {
        sums[0] = s.fma(s.load(line), s.splat(*key), sums[0]);
    }
    s.add(sums[0], sums[1])
}

/// One token's pass over the state. Even and odd lines have a sum each, which hides their latency.
struct Update<S: Simd> {
    decay: S::F,
    change: S::F,
    result: [S::F; 2],
    /// What the next token's key finds in the new state, which saves that token a pass.
    recalled: [S::F; 2],
}

impl<S: Simd> Update<S> {
    /// `factors` are the key, the query and the next token's key.
    #[inline(always)]
    fn apply<const IS_DELTA: bool>(&mut self, s: S, state: &mut [Line], factors: [&[f32]; 3]) {
        let [key, query, next] = factors;
        let (pairs, last) = state.as_chunks_mut::<2>();
        let keys = key.as_chunks::<2>().0.iter();
        let queries = query.as_chunks::<2>().0;
        let nexts = next.as_chunks::<2>().0;
        for (lines, ((key, query), next)) in pairs.iter_mut().zip(keys.zip(queries).zip(nexts)) {
            self.line::<IS_DELTA>(s, 0, &mut lines[0], [key[0], query[0], next[0]]);
            self.line::<IS_DELTA>(s, 1, &mut lines[1], [key[1], query[1], next[1]]);
        }
        if let [line] = last {
            let at = key.len() - 1;
            self.line::<IS_DELTA>(s, 0, line, [key[at], query[at], next[at]]);
        }
    }

    #[inline(always)]
    fn line<const IS_DELTA: bool>(&mut self, s: S, sum: usize, line: &mut Line, factors: [f32; 3]) {
        let [key, query, next] = factors;
        let new = s.fma(self.change, s.splat(key), s.mul(s.load(line), self.decay));
        *line = s.to_array(new);
        self.result[sum] = s.fma(new, s.splat(query), self.result[sum]);
        if IS_DELTA {
            self.recalled[sum] = s.fma(new, s.splat(next), self.recalled[sum]);
        }
    }
}
