//! Rotary position embeddings (RoPE): their settings, and the cosines and sines of a position.

use serde::{Deserialize, Serialize};

use crate::batch::Place;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rope {
    pub theta: f32,
    /// How many of a head's values are rotated.
    pub dims: usize,
    pub pairing: RopePairing,
    /// Long-context scaling: each pair's frequency is divided by its entry. Empty for none.
    pub divisors: Vec<f32>,
    /// Multiplies the cosines and sines. `None` means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub magnitude: Option<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long: Option<LongRope>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query_growth: Option<QueryGrowth>,
    /// For each pair, the index in a token's [`Place`] that it turns with, as in Qwen's M-RoPE.
    /// With these, an image takes up as many positions as its longer side has tokens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub axes: Vec<u8>,
}

/// Queries are multiplied by `1 + beta * ln(1 + floor(position / period))`, as in Ministral 3.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueryGrowth {
    pub beta: f32,
    pub period: usize,
}

/// The divisors to use when the model is served with a context above `original_context`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LongRope {
    pub original_context: usize,
    pub divisors: Vec<f32>,
}

/// Weights keep the row order of their source, so the spec says which values rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RopePairing {
    /// `2i` with `2i + 1`, as in GGUF's llama.
    Adjacent,
    /// `i` with `i + dims / 2`, as in transformers.
    Halves,
}

impl Rope {
    /// The divisor of a pair that does not rotate at all, as GGUF writes it.
    pub const STILL: f32 = 1e30;

    /// One without long-context scaling.
    pub fn plain(theta: f32, dims: usize, pairing: RopePairing) -> Self {
        Self {
            theta,
            dims,
            pairing,
            divisors: Vec::new(),
            magnitude: None,
            long: None,
            query_growth: None,
            axes: Vec::new(),
        }
    }

    /// The choice holds for all positions, or cached keys would go stale as a sequence grew.
    pub fn long_for(&self, context: usize) -> Option<&LongRope> {
        self.long
            .as_ref()
            .filter(|long| context > long.original_context)
    }

    fn frequencies(&self, context: usize) -> Vec<f32> {
        let divisors = self
            .long_for(context)
            .map_or(&self.divisors, |long| &long.divisors);
        let frequency = |pair: usize| {
            let exponent = -2.0 * pair as f64 / self.dims as f64;
            match divisors.get(pair).unwrap_or(&1.0) {
                divisor if *divisor >= Self::STILL => 0.0,
                divisor => f64::from(self.theta).powf(exponent) as f32 / divisor,
            }
        };
        (0..self.dims / 2).map(frequency).collect()
    }
}

/// Makes a position's row of tables, with one table for each of the model's RoPEs.
///
/// A table has a cosine for each rotated value, and then a sine for each. The sine is negated for
/// the first value of a pair. If queries grow, their factor follows.
#[derive(Clone, Debug)]
pub struct RopeTables(Vec<Table>);

#[derive(Clone, Debug)]
struct Table {
    frequencies: Vec<f32>,
    magnitude: f64,
    pairing: RopePairing,
    query_growth: Option<QueryGrowth>,
    axes: Vec<u8>,
}

impl RopeTables {
    pub fn new(ropes: &[Rope], context: usize) -> Self {
        let table = |rope: &Rope| Table {
            frequencies: rope.frequencies(context),
            magnitude: rope.magnitude.unwrap_or(1.0).into(),
            pairing: rope.pairing,
            query_growth: rope.query_growth,
            axes: rope.axes.clone(),
        };
        Self(ropes.iter().map(table).collect())
    }

    /// Half of the pairs turn with a patch's row and half with its column, at the same frequencies.
    pub(crate) fn for_patches(ropes: &[Rope]) -> Self {
        let half = |rope: &Rope| Rope::plain(rope.theta, rope.dims / 2, rope.pairing);
        let mut tables = Self::new(&ropes.iter().map(half).collect::<Vec<_>>(), 0);
        for table in &mut tables.0 {
            let pairs = table.frequencies.len();
            table.frequencies.extend_from_within(..);
            table.axes = [vec![1; pairs], vec![2; pairs]].concat();
        }
        tables
    }

    /// Where the table with this index starts in the row.
    pub fn offset(&self, index: usize) -> usize {
        self.0[..index]
            .iter()
            .map(|table| 4 * table.frequencies.len() + usize::from(table.query_growth.is_some()))
            .sum()
    }

    /// The floats in a row.
    pub fn width(&self) -> usize {
        self.offset(self.0.len())
    }

    pub fn fill(&self, place: Place, row: &mut [f32]) {
        for (index, table) in self.0.iter().enumerate() {
            table.fill(place, &mut row[self.offset(index)..]);
        }
    }
}

impl Table {
    fn fill(&self, place: Place, out: &mut [f32]) {
        let pairs = self.frequencies.len();
        let (cosines, sines) = out.split_at_mut(2 * pairs);
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let position = place[self.axes.get(pair).map_or(0, |axis| usize::from(*axis))];
            // The angle is rounded to f32, as it was when the model was trained.
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            let sin = (sin * self.magnitude) as f32;
            let cos = (cos * self.magnitude) as f32;
            let [first, second] = match self.pairing {
                RopePairing::Adjacent => [2 * pair, 2 * pair + 1],
                RopePairing::Halves => [pair, pair + pairs],
            };
            cosines[first] = cos;
            cosines[second] = cos;
            sines[first] = -sin;
            sines[second] = sin;
        }
        if let Some(QueryGrowth { beta, period }) = self.query_growth {
            sines[2 * pairs] = 1.0 + beta * ((1 + place[0] / period) as f64).ln() as f32;
        }
    }
}
