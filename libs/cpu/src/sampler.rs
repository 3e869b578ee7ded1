//! Logits to a token. The choice is a pure function of the logits, the settings and the position.

use std::cmp::Ordering;

use jitllm_model::{Alternative, FORBIDDEN_LOGIT, SampleRequest, SampledToken, SamplingParams};

use crate::Cpu;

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
    processed: Vec<f32>,
    weights: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    #[cfg(test)]
    pub fn most_bytes(vocab_size: usize) -> usize {
        vocab_size * (2 * size_of::<f32>() + size_of::<Candidate>())
    }

    /// `None` if the logits are not all finite. Log-probabilities are the model's own, before any
    /// setting.
    pub fn sample(
        &mut self,
        cpu: Cpu,
        logits: &[f32],
        request: &SampleRequest,
    ) -> Option<SampledToken> {
        let params = &request.params;
        let top = Some(cpu.max_finite(logits)).filter(|top| top.is_finite())?;
        self.weights.resize(logits.len(), 0.0);
        let id = match request.given {
            Some(id) => id,
            None if request.processor.is_some() => self.choose_processed(cpu, logits, request)?,
            None => self.choose(cpu, logits, top, request)?,
        };
        let mut token = SampledToken {
            id,
            ..SampledToken::default()
        };
        if let Some(count) = params.logprobs {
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

    fn choose_processed(
        &mut self,
        cpu: Cpu,
        logits: &[f32],
        request: &SampleRequest,
    ) -> Option<u32> {
        let mut processed = std::mem::take(&mut self.processed);
        logits.clone_into(&mut processed);
        request.processor?.apply(request.position, &mut processed);
        let top = cpu.max_finite(&processed);
        let has_choice = top.is_finite() && top > FORBIDDEN_LOGIT;
        let id = if has_choice {
            self.choose(cpu, &processed, top, request)
        } else {
            None
        };
        self.processed = processed;
        id
    }

    fn choose(
        &mut self,
        cpu: Cpu,
        logits: &[f32],
        top: f32,
        request: &SampleRequest,
    ) -> Option<u32> {
        if request.params.is_greedy() {
            return logits
                .iter()
                .position(|logit| *logit == top)
                .map(|id| id as u32);
        }
        let total = cpu.exp_sum(
            logits,
            top,
            1.0 / request.params.temperature,
            &mut self.weights,
        );
        self.filter(&request.params, total);
        if request.processor.is_some() {
            // No weight is quite zero.
            self.candidates
                .retain(|candidate| logits[candidate.id as usize] > FORBIDDEN_LOGIT);
        }
        self.draw(request.uniform())
    }

    /// Applies top-k, then top-p over what is left, then min-p. The likeliest token has weight one.
    fn filter(&mut self, params: &SamplingParams, mut total: f32) {
        if params.top_k > 0 {
            best(&self.weights, params.top_k as usize, &mut self.candidates);
            total = self
                .candidates
                .iter()
                .map(|candidate| candidate.weight)
                .sum();
        } else {
            // Tokens under this floor add up to less than top-p leaves out, so they need no
            // sorting.
            let floor = ((1.0 - params.top_p) * total / self.weights.len() as f32)
                .max(params.min_p)
                .min(1.0);
            self.candidates.clear();
            self.candidates
                .extend(numbered(&self.weights).filter(|candidate| candidate.weight >= floor));
            if params.top_p < 1.0 {
                self.candidates.sort_unstable_by(likelier_first);
            }
        }
        let mut before = 0.0;
        let wanted = if params.top_p < 1.0 {
            params.top_p * total
        } else {
            f32::INFINITY
        };
        self.candidates.retain(|candidate| {
            let inside = before < f64::from(wanted);
            before += f64::from(candidate.weight);
            inside && candidate.weight >= params.min_p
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
    const PLAIN: SamplingParams = SamplingParams {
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
                SamplingParams {
                    temperature: 0.5,
                    ..PLAIN
                },
                [1.0, 16.0, 4.0, 9.0],
            ),
            (
                SamplingParams {
                    temperature: 1e-6,
                    ..PLAIN
                },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (
                SamplingParams {
                    top_p: 0.0,
                    ..PLAIN
                },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (
                SamplingParams {
                    top_p: 0.75,
                    ..PLAIN
                },
                [0.0, 4.0, 2.0, 3.0],
            ),
            (SamplingParams { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]),
            (
                SamplingParams {
                    top_k: 3,
                    top_p: 0.75,
                    ..PLAIN
                },
                [0.0, 4.0, 0.0, 3.0],
            ),
            (
                SamplingParams {
                    min_p: 0.4,
                    ..PLAIN
                },
                [0.0, 4.0, 2.0, 3.0],
            ),
        ];
        let mut sampler = Sampler::default();
        let logits = PROBABILITIES.map(f32::ln);
        for (params, odds) in cases {
            let mut shares = [0.0; 4];
            for position in 0..10_000 {
                shares[sampler
                    .sample(
                        Cpu::PORTABLE,
                        &logits,
                        &SampleRequest {
                            params,
                            position,
                            ..SampleRequest::GREEDY
                        },
                    )
                    .unwrap()
                    .id as usize] += 1e-4;
            }
            for (share, odd) in shares.into_iter().zip(odds) {
                let expected = odd / odds.iter().sum::<f32>();
                assert!(
                    (share - expected).abs() <= 0.04 * expected.sqrt(),
                    "{params:?}: {shares:?}"
                );
            }
        }
    }

    #[test]
    fn log_probabilities_ignore_the_settings_and_nan_is_refused() {
        let params = SamplingParams {
            temperature: 0.3,
            logprobs: Some(2),
            ..PLAIN
        };
        let token = Sampler::default()
            .sample(
                Cpu::PORTABLE,
                &PROBABILITIES.map(f32::ln),
                &SampleRequest {
                    params,
                    ..SampleRequest::GREEDY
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
                .sample(Cpu::PORTABLE, &[0.0, f32::NAN], &SampleRequest::GREEDY)
                .is_none()
        );
    }
}
