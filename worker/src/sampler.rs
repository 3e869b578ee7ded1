//! Logits to a token. The choice is a pure function of the logits, the settings and the position.

use std::cmp::Ordering;

use jitllm_cpu::Cpu;
use jitllm_proto::worker::{Alternative, Sampling, Token};
use xxhash_rust::xxh3::xxh3_64;

use crate::steering::{BARRED, Steer};

/// Below this temperature, sampling is greedy.
const COLDEST: f32 = 1e-5;

/// How to get a token from one row of logits.
#[derive(Clone, Copy)]
pub struct Pick<'a> {
    pub settings: Sampling,
    /// The token's own.
    pub position: usize,
    /// A token that is not chosen but given, for its log-probability.
    pub given: Option<u32>,
    /// A device leaves such a row to the host.
    pub steer: Option<Steer<'a>>,
}

impl Pick<'_> {
    pub const GREEDY: Self = Self {
        settings: Sampling {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            choice: 0,
            logprobs: None,
        },
        position: 0,
        given: None,
        steer: None,
    };

    fn is_greedy(&self) -> bool {
        self.settings.temperature < COLDEST
            || self.settings.top_k == 1
            || self.settings.top_p <= 0.0
    }

    /// Keyed, not drawn from a stream, so that a resumed sequence goes on as it would have.
    fn uniform(&self) -> f64 {
        let key = [
            self.settings.seed,
            self.settings.choice.into(),
            self.position as u64,
        ]
        .map(u64::to_le_bytes);
        (xxh3_64(key.as_flattened()) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn on_device(&self) -> jitllm_gpu::Pick {
        let Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            logprobs,
            ..
        } = self.settings;
        let temperature = if self.is_greedy() { 0.0 } else { temperature };
        let uniform = (self.uniform() as f32).min(1f32.next_down());
        jitllm_gpu::Pick {
            temperature,
            top_k,
            top_p,
            min_p,
            uniform,
            alternatives: logprobs,
            given: self.given,
        }
    }
}

/// `None` if the logits were not finite.
pub fn from_device(picked: jitllm_gpu::Picked) -> Option<Token> {
    let (&(id, logprob), alternatives) = picked.split_first()?;
    let alternatives = alternatives
        .iter()
        .map(|&(id, logprob)| Alternative { id, logprob })
        .collect();
    Some(Token {
        id,
        logprob,
        alternatives,
        ..Token::default()
    })
}

#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    weight: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.weight.total_cmp(&a.weight).then(a.id.cmp(&b.id))
}

/// One thread's buffers.
#[derive(Default)]
pub struct Sampler {
    steered: Vec<f32>,
    weights: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    pub fn bytes(vocab_size: usize) -> usize {
        vocab_size * (2 * size_of::<f32>() + size_of::<Candidate>())
    }

    /// `None` if the logits are not all finite. Log-probabilities are the model's own, before any setting.
    pub fn sample(&mut self, cpu: Cpu, logits: &[f32], pick: &Pick) -> Option<Token> {
        let settings = &pick.settings;
        let top = Some(cpu.max_finite(logits)).filter(|top| top.is_finite())?;
        self.weights.resize(logits.len(), 0.0);
        let id = match (pick.given, pick.steer) {
            (Some(id), _) => id,
            (None, None) => self.choose(cpu, logits, top, pick)?,
            (None, Some(steer)) => {
                let mut steered = std::mem::take(&mut self.steered);
                logits.clone_into(&mut steered);
                steer.apply(&mut steered);
                let top =
                    Some(cpu.max_finite(&steered)).filter(|top| top.is_finite() && *top > BARRED);
                let id = top.and_then(|top| self.choose(cpu, &steered, top, pick));
                self.steered = steered;
                id?
            }
        };
        let mut token = Token {
            id,
            ..Token::default()
        };
        if let Some(count) = settings.logprobs {
            let log_total = cpu.exp_sum(logits, top, 1.0, &mut self.weights).ln();
            let logprob = |id: u32| logits[id as usize] - top - log_total;
            best(logits, count as usize, &mut self.candidates);
            token.logprob = logprob(id);
            token.alternatives = self
                .candidates
                .iter()
                .map(|c| Alternative {
                    id: c.id,
                    logprob: logprob(c.id),
                })
                .collect();
        }
        Some(token)
    }

    fn choose(&mut self, cpu: Cpu, logits: &[f32], top: f32, pick: &Pick) -> Option<u32> {
        if pick.is_greedy() {
            return logits
                .iter()
                .position(|logit| *logit == top)
                .map(|id| id as u32);
        }
        let total = cpu.exp_sum(
            logits,
            top,
            1.0 / pick.settings.temperature,
            &mut self.weights,
        );
        self.filter(&pick.settings, total);
        if pick.steer.is_some() {
            // No weight is quite zero.
            self.candidates
                .retain(|candidate| logits[candidate.id as usize] > BARRED);
        }
        self.draw(pick.uniform())
    }

    /// Applies top-k, then top-p over what is left, then min-p. The likeliest token has weight one.
    fn filter(&mut self, settings: &Sampling, mut total: f32) {
        if settings.top_k > 0 {
            best(&self.weights, settings.top_k as usize, &mut self.candidates);
            total = self
                .candidates
                .iter()
                .map(|candidate| candidate.weight)
                .sum();
        } else {
            // Tokens under this floor add up to less than top-p leaves out, so they need no sorting.
            let floor = ((1.0 - settings.top_p) * total / self.weights.len() as f32)
                .max(settings.min_p)
                .min(1.0);
            self.candidates.clear();
            self.candidates
                .extend(numbered(&self.weights).filter(|candidate| candidate.weight >= floor));
            if settings.top_p < 1.0 {
                self.candidates.sort_unstable_by(likelier_first);
            }
        }
        let mut before = 0.0;
        let wanted = if settings.top_p < 1.0 {
            settings.top_p * total
        } else {
            f32::INFINITY
        };
        self.candidates.retain(|candidate| {
            let inside = before < f64::from(wanted);
            before += f64::from(candidate.weight);
            inside && candidate.weight >= settings.min_p
        });
    }

    fn draw(&self, uniform: f64) -> Option<u32> {
        let mut left = uniform
            * self
                .candidates
                .iter()
                .map(|candidate| f64::from(candidate.weight))
                .sum::<f64>();
        let drawn = self.candidates.iter().find(|candidate| {
            left -= f64::from(candidate.weight);
            left < 0.0
        });
        drawn
            .or(self.candidates.last())
            .map(|candidate| candidate.id)
    }
}

fn numbered(values: &[f32]) -> impl Iterator<Item = Candidate> {
    (0..)
        .zip(values)
        .map(|(id, &weight)| Candidate { id, weight })
}

/// The `count` largest values, in order.
fn best(values: &[f32], count: usize, out: &mut Vec<Candidate>) {
    out.clear();
    if count == 0 {
        return;
    }
    let mut floor = f32::NEG_INFINITY;
    for candidate in numbered(values) {
        if candidate.weight > floor {
            out.push(candidate);
            if out.len() == 2 * count {
                floor = out
                    .select_nth_unstable_by(count - 1, likelier_first)
                    .1
                    .weight;
                out.truncate(count);
            }
        }
    }
    out.sort_unstable_by(likelier_first);
    out.truncate(count);
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];
    const PLAIN: Sampling = Sampling {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 7,
        choice: 0,
        logprobs: None,
    };

    #[test]
    fn each_setting_gives_its_distribution() {
        let cases = [
            (PLAIN, PROBABILITIES),
            (
                Sampling {
                    temperature: 0.5,
                    ..PLAIN
                },
                [1.0, 16.0, 4.0, 9.0],
            ),
            (
                Sampling {
                    temperature: 1e-6,
                    ..PLAIN
                },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (
                Sampling {
                    top_p: 0.0,
                    ..PLAIN
                },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (
                Sampling {
                    top_p: 0.75,
                    ..PLAIN
                },
                [0.0, 4.0, 2.0, 3.0],
            ),
            (Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]),
            (
                Sampling {
                    top_k: 3,
                    top_p: 0.75,
                    ..PLAIN
                },
                [0.0, 4.0, 0.0, 3.0],
            ),
            (
                Sampling {
                    min_p: 0.4,
                    ..PLAIN
                },
                [0.0, 4.0, 2.0, 3.0],
            ),
        ];
        let mut sampler = Sampler::default();
        let logits = PROBABILITIES.map(f32::ln);
        for (settings, odds) in cases {
            let mut shares = [0.0; 4];
            for position in 0..10_000 {
                shares[sampler
                    .sample(
                        Cpu::PORTABLE,
                        &logits,
                        &Pick {
                            settings,
                            position,
                            ..Pick::GREEDY
                        },
                    )
                    .unwrap()
                    .id as usize] += 1e-4;
            }
            for (share, odd) in shares.into_iter().zip(odds) {
                let expected = odd / odds.iter().sum::<f32>();
                assert!(
                    (share - expected).abs() <= 0.04 * expected.sqrt(),
                    "{settings:?}: {shares:?}"
                );
            }
        }
    }

    #[test]
    fn log_probabilities_ignore_the_settings_and_nan_is_refused() {
        let settings = Sampling {
            temperature: 0.3,
            logprobs: Some(2),
            ..PLAIN
        };
        let token = Sampler::default()
            .sample(
                Cpu::PORTABLE,
                &PROBABILITIES.map(f32::ln),
                &Pick {
                    settings,
                    ..Pick::GREEDY
                },
            )
            .unwrap();
        assert!((token.logprob.exp() - PROBABILITIES[token.id as usize]).abs() < 1e-6);
        assert_eq!(
            token.alternatives.iter().map(|a| a.id).collect::<Vec<_>>(),
            [1, 3]
        );
        assert!(
            Sampler::default()
                .sample(Cpu::PORTABLE, &[0.0, f32::NAN], &Pick::GREEDY)
                .is_none()
        );
    }
}
