//! Finds where a series of values has risen, by the standard of its own noise.
//!
//! Requests come in bursts and conversations, so neighbouring values are alike. A test that took
//! them for independent would find a rise in any busy hour.

use std::ops::Range;

/// In standard errors. The bar is high because many series are tried, each at every point.
pub const SIGNIFICANT: f64 = 5.0;
/// A level is not judged on fewer values.
pub const LEAST_VALUES: usize = 10;
/// A ramp must explain so many times the noise more than a step does.
const RAMP_MARGIN: f64 = 6.0;
/// The starts and ends of ramps that are tried.
const RAMP_GRID: usize = 32;

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    let squares = values.iter().map(|value| (value - mean).powi(2));
    squares.sum::<f64>() / (values.len().max(2) - 1) as f64
}

/// The variance of a long run's mean, times its length. It comes from the differences between
/// neighbouring blocks, which a step or a ramp hardly changes.
fn noise(values: &[f64]) -> f64 {
    let sums = running_sums(values.iter().copied());
    let at_scale = |block: usize| {
        let starts = 0..sums.len().saturating_sub(2 * block);
        let square = |i: usize| (sums[i] - 2.0 * sums[i + block] + sums[i + 2 * block]).powi(2);
        let squares: Vec<_> = starts.map(square).collect();
        // The largest may be the very step that is sought. Leaving it out lowers the rest a little.
        let largest = (0..squares.len()).max_by(|a, b| squares[*a].total_cmp(&squares[*b]));
        let is_apart = |i: &usize| largest.is_some_and(|largest| i.abs_diff(largest) >= block);
        let rest: Vec<_> = (0..squares.len())
            .filter(is_apart)
            .map(|i| squares[i])
            .collect();
        1.15 * mean(&rest) / (2 * block) as f64
    };
    let blocks = [1, values.len() / 128, values.len() / 32];
    let scales = blocks.into_iter().map(|block| at_scale(block.max(1)));
    scales.fold(1e-12, f64::max)
}

/// How far the mean of some values lies above that of earlier ones.
#[derive(Clone, Copy)]
pub struct Shift {
    pub size: f64,
    error: f64,
}

impl Shift {
    /// `None` if either side has too few values.
    pub fn between(before: &[f64], after: &[f64]) -> Option<Self> {
        if before.len().min(after.len()) < LEAST_VALUES {
            return None;
        }
        let sides = [before, after];
        let centred = sides.map(|side| {
            let mean = mean(side);
            side.iter().map(|value| value - mean).collect::<Vec<_>>()
        });
        let noise = noise(&centred.concat());
        let errors = sides.map(|side| noise.max(variance(side)) / side.len() as f64);
        // Few values say little about their own noise.
        let doubt = 1.0 + 8.0 / before.len().min(after.len()) as f64;
        Some(Self {
            size: mean(after) - mean(before),
            error: (errors[0] + errors[1]).sqrt() * doubt,
        })
    }

    /// In standard errors.
    pub fn significance(self) -> f64 {
        self.size / self.error
    }

    pub fn reaches(self, size: f64, significance: f64) -> bool {
        self.size >= size && self.significance() >= significance
    }

    pub fn beyond(self, other: Self) -> Self {
        Self {
            size: self.size - other.size,
            error: self.error.hypot(other.error),
        }
    }
}

/// Whether values come in spells of alike ones.
pub fn is_clustered(values: &[f64]) -> bool {
    noise(values) >= 2.5 * variance(values)
}

/// Whether every quarter of `after` is raised, and its end too, and not just some burst in it.
pub fn is_sustained(before: &[f64], after: &[f64]) -> bool {
    let least = mean(before) + (mean(after) - mean(before)) / 4.0;
    let quarter = (after.len() / 4).max(LEAST_VALUES);
    let latest = &after[after.len().saturating_sub((quarter / 2).max(LEAST_VALUES))..];
    let mut parts = after.rchunks_exact(quarter).chain([latest]);
    parts.all(|part| mean(part) >= least)
}

/// Whether much of the rise happens right where the two meet.
pub fn is_sudden(before: &[f64], after: &[f64]) -> bool {
    let near = ((before.len() + after.len()) / 16).max(10 * LEAST_VALUES);
    let last = &before[before.len().saturating_sub(near)..];
    let first = &after[..after.len().min(near)];
    let half = (mean(after) - mean(before)) / 2.0;
    Shift::between(last, first).is_some_and(|shift| shift.reaches(half, 3.0))
}

/// Whether no stretch of `before` that is as long as `after` came halfway to its level. A burst
/// like earlier ones is part of the traffic.
pub fn stands_out(before: &[f64], after: &[f64]) -> bool {
    let len = after.len().min(before.len() / 2).max(1);
    let sums = running_sums(before.iter().copied());
    let stretches = sums.iter().zip(&sums[len.min(before.len())..]);
    let highest = stretches
        .map(|(start, end)| (end - start) / len as f64)
        .fold(f64::MIN, f64::max);
    highest < mean(before).midpoint(mean(after))
}

fn running_sums(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let sums = values.scan(0.0, |sum, value| {
        *sum += value;
        Some(*sum)
    });
    [0.0].into_iter().chain(sums).collect()
}

/// Places are indexes of values.
pub struct Rise {
    /// The values at the earlier level.
    pub baseline: Range<usize>,
    pub began: usize,
    /// Those at the higher level. They end before the series does if it has fallen again.
    pub raised: Range<usize>,
    pub is_gradual: bool,
    pub significance: f64,
}

pub struct Series {
    sums: Vec<f64>,
    /// Of each value times its index.
    moments: Vec<f64>,
    noise: f64,
}

impl Series {
    pub fn of(values: &[f64]) -> Self {
        let moments = values.iter().zip(0..).map(|(x, i)| x * f64::from(i));
        Self {
            sums: running_sums(values.iter().copied()),
            moments: running_sums(moments),
            noise: noise(values),
        }
    }

    fn len(&self) -> usize {
        self.sums.len() - 1
    }

    fn sum(&self, range: Range<usize>) -> f64 {
        self.sums[range.end] - self.sums[range.start]
    }

    fn mean(&self, range: Range<usize>) -> f64 {
        self.sum(range.clone()) / range.len() as f64
    }

    /// The significance of a step at `cut`. It is negative for a fall.
    fn step(&self, range: &Range<usize>, cut: usize) -> f64 {
        let size = self.mean(cut..range.end) - self.mean(range.start..cut);
        let scale = 1.0 / (cut - range.start) as f64 + 1.0 / (range.end - cut) as f64;
        size / (self.noise * scale).sqrt()
    }

    fn clearest_step(&self, range: &Range<usize>) -> Option<(f64, usize)> {
        let cuts = range.start + LEAST_VALUES..=range.end.saturating_sub(LEAST_VALUES);
        let steps = cuts.map(|cut| (self.step(range, cut).abs(), cut));
        steps.max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Cuts the series wherever it steps, up or down.
    fn levels(&self) -> Vec<Range<usize>> {
        let mut levels = Vec::new();
        let mut uncut = Vec::from_iter(std::iter::once(0..self.len()));
        while let Some(range) = uncut.pop() {
            match self.clearest_step(&range) {
                Some((significance, cut)) if significance >= SIGNIFICANT => {
                    uncut.extend([cut..range.end, range.start..cut]);
                }
                _ => levels.push(range),
            }
        }
        levels
    }

    /// Whether a step that was found could just as well have been at `other`.
    pub fn could_begin_at(&self, rise: &Rise, other: usize) -> bool {
        let range = rise.baseline.start..rise.raised.end;
        let is_inside = range.start < other && other < range.end;
        let fit = |cut| self.step(&range, cut).powi(2);
        is_inside && fit(other) >= (fit(rise.began) - 9.0).min(0.95 * fit(rise.began))
    }

    /// A rise of at least `least` that lasts to the end, or else the highest that is over.
    pub fn rise(&self, least: f64) -> Option<Rise> {
        let levels = self.levels();
        let means: Vec<_> = levels.iter().map(|one| self.mean(one.clone())).collect();
        let now = *means.last()?;
        let lasts = |first: &usize| {
            let base = means[first - 1];
            let least_kept = (least / 2.0).max((means[*first] - base) / 4.0);
            now >= base + least
                && means[*first..]
                    .iter()
                    .all(|mean| *mean >= base + least_kept)
        };
        match (1..levels.len()).find(lasts) {
            Some(first) => Some(self.lasting_rise(&levels[first - 1..], &means[first - 1..])),
            None => self.past_rise(&levels, &means, least),
        }
    }

    /// All levels but the first are raised.
    fn lasting_rise(&self, levels: &[Range<usize>], means: &[f64]) -> Rise {
        let all = levels[0].start..self.len();
        let steps: Vec<_> = means.array_windows().map(|[a, b]| b - a).collect();
        let largest = steps.iter().copied().fold(0.0, f64::max);
        let has_main_step = largest >= 0.5 * steps.iter().sum::<f64>();
        let is_staircase = |ramp_fit: f64| {
            let spread = |one: &Range<usize>| {
                one.len() as f64 * (self.mean(one.clone()) - self.mean(all.clone())).powi(2)
            };
            let fit = levels.iter().map(spread).sum::<f64>() / self.noise;
            has_main_step && fit > ramp_fit + SIGNIFICANT.powi(2) * (steps.len() - 1) as f64
        };
        if let Some((fit, ramp)) = self.ramp(&all)
            && !is_staircase(fit)
        {
            let quarter = ramp.len() / 4;
            return Rise {
                baseline: all.start..ramp.start + quarter,
                began: ramp.start,
                raised: ramp.end - quarter..all.end,
                is_gradual: true,
                significance: fit.sqrt(),
            };
        }
        // An old, small step is not the news. A short level is only the way up, as a queue fills.
        let main = steps.iter().position(|step| *step >= largest / 3.0);
        let mut base = main.unwrap_or(0);
        while base > 0 && levels[base].len() < (2 * LEAST_VALUES).max(all.len() / 20) {
            base -= 1;
        }
        self.step_rise(levels[base].clone(), all.end)
    }

    fn past_rise(&self, levels: &[Range<usize>], means: &[f64], least: f64) -> Option<Rise> {
        let now = *means.last()?;
        let peak = (1..means.len()).max_by(|a, b| means[*a].total_cmp(&means[*b]))?;
        if means[peak] < now + least {
            return None;
        }
        let is_low = |level: &usize| means[*level] < now.midpoint(means[peak]);
        let before = (0..peak).rfind(is_low)?;
        let after = (peak..means.len()).find(is_low)?;
        Some(self.step_rise(levels[before].clone(), levels[after].start))
    }

    fn step_rise(&self, baseline: Range<usize>, end: usize) -> Rise {
        Rise {
            began: baseline.end,
            raised: baseline.end..end,
            is_gradual: false,
            significance: self.step(&(baseline.start..end), baseline.end),
            baseline,
        }
    }

    /// The best rising ramp and its fit, if that is long, and clearly better than a step's.
    fn ramp(&self, range: &Range<usize>) -> Option<(f64, Range<usize>)> {
        let (step, _) = self.clearest_step(range)?;
        let point = |index| range.start + range.len() * index / RAMP_GRID;
        let ramps = (0..RAMP_GRID)
            .flat_map(|start| (start + 1..=RAMP_GRID).map(move |end| point(start)..point(end)));
        let fits = ramps
            .filter(|ramp| ramp.len() > 1)
            .map(|ramp| (self.ramp_fit(range, &ramp), ramp));
        let (fit, ramp) = fits.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let is_long = ramp.len() >= (range.len() / 8).max(2 * LEAST_VALUES);
        (is_long && fit >= step.powi(2) + RAMP_MARGIN).then_some((fit, ramp))
    }

    /// The squares that it explains, over the noise. Its height goes from 0 to 1.
    fn ramp_fit(&self, range: &Range<usize>, ramp: &Range<usize>) -> f64 {
        let count = range.len() as f64;
        let len = ramp.len() as f64;
        let beyond = (range.end - ramp.end) as f64;
        let heights = (len - 1.0) / 2.0 + beyond;
        let squares = (len - 1.0) * (2.0 * len - 1.0) / (6.0 * len) + beyond;
        let moment = self.moments[ramp.end] - self.moments[ramp.start];
        let on_ramp = (moment - ramp.start as f64 * self.sum(ramp.clone())) / len;
        let products = on_ramp + self.sum(ramp.end..range.end);
        let covariance = products - heights * self.mean(range.clone());
        covariance.max(0.0).powi(2) / (squares - heights * heights / count) / self.noise
    }
}
