//! Compares two samples without assuming how they are distributed.

/// How many standard deviations a difference in ranks must have. Many comparisons are made, so it is high.
pub const SURE: f64 = 3.3;
/// A machine's own drift stays below this.
const WORTH_TELLING: f64 = 1.4;

/// In rising order.
pub struct Sample(Vec<f64>);

impl Sample {
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// By nearest rank, and 0 if there is no value.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0
            .get((self.0.len() * percent).div_ceil(100).saturating_sub(1))
            .copied()
            .unwrap_or(0.0)
    }

    /// The Mann-Whitney statistic, in standard deviations.
    fn lead_over(&self, other: &Self) -> f64 {
        let below = |value: &f64| {
            other.0.partition_point(|one| one < value) + other.0.partition_point(|one| one <= value)
        };
        let wins = self.0.iter().map(below).sum::<usize>() as f64 / 2.0;
        let [m, n] = [self, other].map(|one| one.0.len() as f64);
        (wins - m * n / 2.0) / (m * n * (m + n + 1.0) / 12.0).sqrt().max(1e-9)
    }

    /// How many times `before` this is, if it has surely risen by at least `least`: in its middle, or in its tail.
    pub fn rise_from(&self, before: &Self, least: f64) -> Option<f64> {
        let ratio = |percent| self.percentile(percent) / before.percentile(percent).max(1e-9);
        if self.lead_over(before) >= SURE
            && ratio(50) >= WORTH_TELLING
            && self.percentile(50) - before.percentile(50) >= least
        {
            return Some(ratio(50).max(ratio(95)));
        }
        let far = (2.0 * before.percentile(95)).max(before.percentile(95) + 5.0 * least);
        let share = |sample: &Self| {
            sample.0.iter().filter(|value| **value > far).count() as f64
                / sample.0.len().max(1) as f64
        };
        // Slow requests come in clusters, so a few are no evidence.
        let is_heavy =
            share(self) * self.0.len() as f64 >= 5.0 && share(self) >= 0.05 + 2.0 * share(before);
        (is_heavy && !before.0.is_empty()).then(|| ratio(95))
    }
}

/// Where the ranks of a series rise most clearly, with at least `margin` values on each side, and how clearly.
pub fn change_point(series: &[f64], margin: usize) -> Option<(f64, usize)> {
    let sorted = Sample::of(series.iter().copied()).0;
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
