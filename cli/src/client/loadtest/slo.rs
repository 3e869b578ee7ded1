//! Targets for the 95th percentiles of latency.

use std::fmt;
use std::str::FromStr;

use jitllm_sys::units::parse_duration;

use super::summary::Summary;

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Ttft,
    Itl,
    Total,
}

impl Metric {
    pub const ALL: [Self; 3] = [Self::Ttft, Self::Itl, Self::Total];
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(["ttft", "itl", "total"][*self as usize])
    }
}

/// Each with its limit in milliseconds.
#[derive(Clone)]
pub struct Slo(pub Vec<(Metric, f64)>);

impl FromStr for Slo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let usage = || "write targets for ttft, itl or total, as in ttft=2s,itl=100ms".to_owned();
        let mut targets = Vec::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let (name, limit) = part.split_once('=').ok_or_else(usage)?;
            let metric = match name.trim().to_ascii_lowercase().as_str() {
                "ttft" => Metric::Ttft,
                "itl" => Metric::Itl,
                // It is `diagnose`'s word for it.
                "total" | "e2e" => Metric::Total,
                _ => return Err(usage()),
            };
            let limit = parse_duration(limit.trim())?;
            if limit.is_zero() || targets.iter().any(|(known, _)| *known == metric) {
                return Err(format!("give {metric} one target above zero"));
            }
            targets.push((metric, limit.as_secs_f64() * 1e3));
        }
        (!targets.is_empty())
            .then_some(Self(targets))
            .ok_or_else(usage)
    }
}

impl Slo {
    /// The target that is furthest from being met, if any is not.
    pub fn worst_miss(&self, run: &Summary) -> Option<Metric> {
        let over = |&(metric, limit): &(Metric, f64)| Some((metric, run.p95_ms(metric)? / limit));
        let missed = self.0.iter().filter_map(over).filter(|one| one.1 > 1.0);
        missed.max_by(|a, b| a.1.total_cmp(&b.1)).map(|one| one.0)
    }

    /// In words. A refused request has no latency, but misses every target.
    pub fn misses(&self, run: &Summary) -> Vec<String> {
        let missed = self.0.iter().filter_map(|&(metric, limit)| {
            let found = run.p95_ms(metric).filter(|found| *found > limit)?;
            Some(format!("p95 {metric} is {found:.1} ms, over {limit} ms"))
        });
        let refused = (run.refused > 0).then(|| format!("{} were refused", run.refused));
        missed.chain(refused).collect()
    }
}
