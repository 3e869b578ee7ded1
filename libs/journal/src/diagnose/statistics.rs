//! Rank statistics, which compare latencies without assuming how they are distributed.

/// A difference in ranks is significant at this many standard deviations. The bar is high because
/// many comparisons are made.
pub const SIGNIFICANT_RANKS: f64 = 3.3;

/// Measured values, in rising order.
pub struct Distribution(Vec<f64>);

impl Distribution {
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The nearest-rank percentile, or 0 if there are no values.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0
            .get((self.0.len() * percent).div_ceil(100).saturating_sub(1))
            .copied()
            .unwrap_or(0.0)
    }

    /// The Mann-Whitney statistic, in standard deviations.
    pub(super) fn mann_whitney_z(&self, other: &Self) -> f64 {
        let below = |value: &f64| {
            other.0.partition_point(|one| one < value) + other.0.partition_point(|one| one <= value)
        };
        let wins = self.0.iter().map(below).sum::<usize>() as f64 / 2.0;
        let m = self.0.len() as f64;
        let n = other.0.len() as f64;
        (wins - m * n / 2.0) / (m * n * (m + n + 1.0) / 12.0).sqrt().max(1e-9)
    }

    pub(super) fn ratio_to(&self, before: &Self, percent: usize) -> f64 {
        self.percentile(percent) / before.percentile(percent).max(1e-9)
    }

    /// Values above this are far slower than these, and by several times `least`.
    pub(super) fn tail_start(&self, least: f64) -> f64 {
        (2.0 * self.percentile(95)).max(self.percentile(95) + 5.0 * least)
    }

    pub(super) fn has_heavier_tail(&self, before: &Self, tail_start: f64) -> bool {
        let count = |all: &Self| all.0.iter().filter(|value| **value > tail_start).count();
        let share = |all: &Self| count(all) as f64 / all.0.len().max(1) as f64;
        // Slow requests come in clusters, so a few are no evidence.
        count(self) >= 5 && share(self) >= 0.05 + 2.0 * share(before) && !before.is_empty()
    }
}

/// Finds where a series steps up most clearly, with at least `margin` values on each side. Returns
/// the step's significance in standard deviations, and its index.
pub fn change_point(series: &[f64], margin: usize) -> Option<(f64, usize)> {
    let sorted = Distribution::of(series.iter().copied()).0;
    let n = series.len() as f64;
    let rank = |value: f64| {
        (sorted.partition_point(|one| *one < value) + sorted.partition_point(|one| *one <= value))
            as f64
            / 2.0
    };
    let leads = (1..).zip(series).scan(0.0, |sum, (count, value)| {
        *sum += n / 2.0 - rank(*value);
        Some((
            *sum / (count as f64 * (n - count as f64) * (n + 1.0) / 12.0).sqrt(),
            count,
        ))
    });
    leads
        .filter(|(_, count)| *count >= margin && count + margin <= series.len())
        .max_by(|a, b| a.0.total_cmp(&b.0))
}
