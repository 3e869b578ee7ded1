//! Cuts products into units for the threads. A unit is whole outputs, so threads never share a sum.

use std::ops::Range;

use jitllm_container::WeightType;
use jitllm_container::layout::panel_bytes;
use jitllm_sys::numa::{self, StripeOrder};

use super::float::WIDE_PANELS;
use crate::LANES;

/// Activations that one sweep of the weights keeps in the second-level cache.
const SWEEP_BYTES: usize = 384 << 10;
/// With more tokens than this, a kernel may take several panels at once.
const SINGLE_PANEL_TOKENS: usize = 8;

/// Whole panels of weights, the tokens that they multiply, and the row and column from which the
/// results go.
#[derive(Clone)]
pub struct Product<'a> {
    pub ty: WeightType,
    pub panels: &'a [u8],
    /// Of the panels within the pager's memory, which tells their NUMA nodes.
    pub offset: usize,
    pub tokens: Range<usize>,
    pub row: usize,
    pub column: usize,
}

impl Product<'_> {
    pub(super) fn rows(&self) -> Range<usize> {
        self.row..self.row + self.tokens.len()
    }

    pub(super) fn columns(&self, cols: usize) -> Range<usize> {
        self.column..self.column + LANES * (self.panels.len() / panel_bytes(self.ty, cols))
    }

    fn unit_bytes(&self, cols: usize) -> usize {
        let panels = match self.ty.is_quantised() {
            _ if self.tokens.len() <= SINGLE_PANEL_TOKENS => 1,
            true => 2,
            false => WIDE_PANELS,
        };
        panels * panel_bytes(self.ty, cols)
    }

    /// Only these bytes of the panels, or as many of them as there are.
    fn with_bytes(&self, bytes: Range<usize>, cols: usize) -> Self {
        Self {
            panels: &self.panels[bytes.start..bytes.end.min(self.panels.len())],
            offset: self.offset + bytes.start,
            column: self.column + LANES * (bytes.start / panel_bytes(self.ty, cols)),
            ..self.clone()
        }
    }

    /// The same with its tokens cut into sweeps, each of which reads the weights once.
    fn sweeps(&self, cols: usize) -> impl Iterator<Item = Self> {
        let token_bytes = if self.ty.is_quantised() { 2 } else { 4 } * cols;
        let most = (SWEEP_BYTES / token_bytes).max(48);
        let count = self.tokens.len().div_ceil(most).max(1);
        let each = self.tokens.len().div_ceil(count).next_multiple_of(16);
        let starts = self.tokens.clone().step_by(each.max(16));
        starts.map(move |start| Self {
            tokens: start..self.tokens.end.min(start + each),
            row: self.row + start - self.tokens.start,
            ..self.clone()
        })
    }

    /// The same cut into the units that start in each stripe.
    fn stripes(&self, cols: usize) -> impl Iterator<Item = Self> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let stripe_end = numa::stripe_end(self.offset + start) - self.offset;
            let bytes = start..stripe_end.next_multiple_of(self.unit_bytes(cols));
            start = bytes.end;
            (bytes.start < self.panels.len()).then(|| self.with_bytes(bytes, cols))
        })
    }
}

/// The units of some products, in the order in which the pool deals them out to its threads.
pub(super) struct Work<'a> {
    /// Each sweep, with the units that it has.
    sweeps: Vec<(Product<'a>, Range<usize>)>,
    cols: usize,
}

impl<'a> Work<'a> {
    /// The pool's threads are in the order of their NUMA nodes, so the weights are put in that too.
    pub fn new(products: &[Product<'a>], cols: usize, order: Option<&StripeOrder>) -> Self {
        let mut stripes = Vec::new();
        if let Some(order) = order {
            stripes.extend(products.iter().flat_map(|product| product.stripes(cols)));
            stripes.sort_by_key(|stripe| order.node_of(stripe.offset));
        }
        let products = if order.is_some() { &stripes } else { products };
        let mut end = 0;
        let with_units = |sweep: Product<'a>| {
            let start = end;
            end += sweep.panels.len().div_ceil(sweep.unit_bytes(cols));
            (sweep, start..end)
        };
        let sweeps = products.iter().flat_map(|product| product.sweeps(cols));
        Self {
            sweeps: sweeps.map(with_units).collect(),
            cols,
        }
    }

    pub fn units(&self) -> usize {
        self.sweeps.last().map_or(0, |(_, units)| units.end)
    }

    /// The parts of sweeps that make up these units.
    pub fn parts(&self, wanted: Range<usize>) -> impl Iterator<Item = Product<'a>> {
        let first = self
            .sweeps
            .partition_point(|(_, units)| units.end <= wanted.start);
        let sweeps = self.sweeps[first..].iter();
        sweeps
            .take_while(move |(_, units)| units.start < wanted.end)
            .map(move |(sweep, units)| {
                let bytes = sweep.unit_bytes(self.cols);
                let start = wanted.start.saturating_sub(units.start);
                let end = wanted.end - units.start;
                sweep.with_bytes(start * bytes..end * bytes, self.cols)
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLS: usize = 4096;
    const PANELS: usize = 899;

    fn product(panels: &[u8], tokens: usize) -> Product<'_> {
        Product {
            ty: WeightType::Q4_K,
            panels,
            offset: 5 << 18,
            tokens: 3..3 + tokens,
            row: 0,
            column: 0,
        }
    }

    #[test]
    fn every_output_is_in_one_unit_on_any_number_of_nodes() {
        let bytes = panel_bytes(WeightType::Q4_K, COLS);
        let panels = vec![0; PANELS * bytes];
        for (tokens, nodes) in [(1, 1), (1, 2), (9, 3), (100, 1), (100, 4)] {
            let order = (nodes > 1).then(|| StripeOrder::new(&vec![1; nodes]));
            let work = Work::new(&[product(&panels, tokens)], COLS, order.as_ref());
            let mut counts = vec![[0; PANELS]; tokens];
            for first in (0..work.units()).step_by(37) {
                for part in work.parts(first..work.units().min(first + 37)) {
                    assert_eq!(part.tokens.start, part.row + 3);
                    let source = &panels[part.column / LANES * bytes..];
                    assert_eq!(part.panels.as_ptr(), source.as_ptr());
                    for column in part.columns(COLS).step_by(LANES) {
                        part.rows().for_each(|row| counts[row][column / LANES] += 1);
                    }
                }
            }
            assert!(counts.as_flattened().iter().all(|count| *count == 1));
        }
    }

    #[test]
    fn nearly_all_of_a_nodes_share_lies_in_its_own_memory() {
        let panels = vec![0; PANELS * panel_bytes(WeightType::Q4_K, COLS)];
        for (tokens, cores) in [(1, &[4, 4][..]), (1, &[1; 4]), (100, &[1, 1]), (1, &[6, 2])] {
            let order = StripeOrder::new(cores);
            let work = Work::new(&[product(&panels, tokens)], COLS, Some(&order));
            let threads = (0..)
                .zip(cores)
                .flat_map(|(node, count)| vec![node; *count]);
            let threads: Vec<usize> = threads.collect();
            let is_local = |unit: &usize| {
                let part = work.parts(*unit..unit + 1).next().unwrap();
                let middle = part.offset + part.panels.len() / 2;
                order.node_of(middle) == threads[unit * threads.len() / work.units()]
            };
            let local = (0..work.units()).filter(is_local).count();
            assert!(10 * local > 9 * work.units(), "{local} with {cores:?}");
        }
    }
}
