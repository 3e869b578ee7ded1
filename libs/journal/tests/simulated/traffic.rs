//! Seeded traffic from five keys, with incidents.

use std::f64::consts::TAU;

use fastrand::Rng;

pub const KEYS: [&str; 5] = ["agents", "batch", "chat", "docs", "eval"];
const ROUTES: [&str; 2] = ["/v1/chat/completions", "/v1/messages"];
pub const STABLE: &str = "stable";
pub const CANARY: &str = "canary";

#[derive(Clone, Copy, Debug)]
pub enum Rhythm {
    Steady,
    /// Each key has spells of several times its rate.
    Bursty,
    /// One whole day, in which the keys peak at different hours.
    Daily,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    BrokenPrefix,
    LongerPrompts(f64),
    LongerOutputs(f64),
    /// They double, evenly from the beginning to the end.
    DriftingPrompts,
    Flood,
    SlowUpload,
    /// A second model takes a tenth of the traffic.
    Canary {
        is_bad: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Incident {
    pub fault: Fault,
    /// `None` for all.
    pub key: Option<usize>,
    pub began: f64,
}

pub struct Request {
    pub at: f64,
    pub model: &'static str,
    pub key: usize,
    pub route: &'static str,
    pub prompt: usize,
    /// The tokens that earlier prompts have too, and whether the cache can reuse them.
    pub shared: usize,
    pub is_reusable: bool,
    pub outputs: usize,
    pub upload_ms: f64,
}

pub struct Traffic {
    pub rhythm: Rhythm,
    pub seconds: f64,
    /// Of all keys together, a second.
    pub rate: f64,
    pub incidents: Vec<Incident>,
}

pub fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

fn exponential(rng: &mut Rng, mean: f64) -> f64 {
    -mean * (1.0 - rng.f64()).ln()
}

pub fn between(rng: &mut Rng, least: f64, most: f64) -> f64 {
    least + (most - least) * rng.f64()
}

impl Traffic {
    /// In order of arrival.
    pub fn requests(&self, rng: &mut Rng) -> Vec<Request> {
        let mut all = Vec::new();
        let peak = rng.f64();
        for key in 0..KEYS.len() {
            self.add_key(rng, key, peak, &mut all);
        }
        all.sort_by(|a, b| a.at.total_cmp(&b.at));
        all
    }

    fn add_key(&self, rng: &mut Rng, key: usize, peak: f64, all: &mut Vec<Request>) {
        let own_rate = self.rate / KEYS.len() as f64 * between(rng, 0.7, 1.3);
        let own_peak = peak + between(rng, -0.15, 0.15);
        let usual_prompt = between(rng, 400.0, 1400.0);
        let usual_outputs = between(rng, 50.0, 160.0);
        let shared_part = between(rng, 0.5, 0.8);
        // Conversations make neighbouring prompts alike.
        let mut mood = 0.0;
        let mut spell = 0.0..0.0;
        let mut at = 0.0;
        while at < self.seconds {
            if at > spell.end {
                let start = at + exponential(rng, 300.0);
                spell = start..start + exponential(rng, 25.0);
            }
            let faults = || {
                let own = self.incidents.iter().filter(|one| one.began <= at);
                own.filter(|one| one.key.is_none_or(|own| own == key))
            };
            let pace = match self.rhythm {
                _ if faults().any(|one| matches!(one.fault, Fault::Flood)) => 8.0,
                Rhythm::Steady => 1.0,
                Rhythm::Bursty if spell.contains(&at) => 5.0,
                Rhythm::Bursty => 0.7,
                Rhythm::Daily => 1.0 + 0.7 * (TAU * (at / self.seconds - own_peak)).cos(),
            };
            mood = 0.5 * mood + 0.35 * normal(rng);
            let mut prompt = usual_prompt * f64::exp(mood);
            let mut outputs = usual_outputs * (0.5 * normal(rng)).exp();
            let mut model = STABLE;
            let mut is_reusable = rng.f64() > 0.03;
            let mut upload_ms = 0.1 + rng.f64();
            for incident in faults() {
                match incident.fault {
                    Fault::BrokenPrefix => is_reusable = false,
                    Fault::LongerPrompts(factor) => prompt *= factor,
                    Fault::LongerOutputs(factor) => outputs *= factor,
                    Fault::DriftingPrompts => {
                        prompt *= 1.0 + (at - incident.began) / (self.seconds - incident.began);
                    }
                    Fault::SlowUpload => upload_ms = between(rng, 200.0, 900.0),
                    Fault::Canary { is_bad } if rng.f64() < 0.1 => {
                        model = CANARY;
                        is_reusable &= !is_bad;
                    }
                    Fault::Canary { .. } | Fault::Flood => {}
                }
            }
            all.push(Request {
                at,
                model,
                key,
                route: ROUTES[usize::from(key > 2 && rng.bool())],
                prompt: prompt as usize,
                shared: (prompt * shared_part) as usize,
                is_reusable,
                outputs: 2 + outputs as usize,
                upload_ms,
            });
            at += exponential(rng, 1.0 / (own_rate * pace));
        }
    }
}
