//! The sampling kernel against distributions that are found by sorting.

use jitllm_model::{LANES, Output, SampleRequest, SamplingParams};
use jitllm_planner::gpu::{LOGIT_ROWS, RESULT_BYTES};

use super::*;
use crate::head::{bind_sample, decode_result, encode_request};
use crate::recorder::Recorder;
use jitllm_model::ops::LogitScaling;

const LOGIT_SCALE: f32 = 2.0;
const PLAIN: SamplingParams = SamplingParams {
    temperature: 1.0,
    ..SamplingParams::GREEDY
};

/// A request and its random number.
type Draw = (SampleRequest<'static>, f64);

fn draw(params: SamplingParams, uniform: f64) -> Draw {
    (
        SampleRequest {
            params,
            ..SampleRequest::GREEDY
        },
        uniform,
    )
}

/// Each token's chance.
fn chances(logits: &[f32], params: SamplingParams) -> Vec<f64> {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    order.truncate(if params.top_k > 0 {
        params.top_k as usize
    } else {
        usize::MAX
    });
    let weight = |id: usize| f64::from((logits[id] - logits[order[0]]) / params.temperature).exp();
    let mut left = f64::from(params.top_p) * order.iter().map(|id| weight(*id)).sum::<f64>();
    let mut chances = vec![0.0; logits.len()];
    for &id in &order {
        chances[id] = if left > 0.0 && weight(id) >= params.min_p.into() {
            weight(id)
        } else {
            0.0
        };
        left -= weight(id);
    }
    let total: f64 = chances.iter().sum();
    chances.into_iter().map(|chance| chance / total).collect()
}

fn with_sampler(features: Features, test: impl Fn(&dyn Fn(&[f32], &[Draw]) -> Vec<Output>)) {
    let weights = Weights::new(&spec(32, 32, [1, 1, 8]), &[WeightType::F32]);
    let program = &weights.program;
    let vocab_size = program.vocab_size;
    let device = open(features);
    let buffers = buffers_for(&device, program, LOGIT_ROWS);
    let loader = Loader {
        device: &device,
        buffers: &buffers,
        program,
        weights: &weights,
        inputs_width: 0,
    };
    let kernel = bind_sample(
        &loader,
        LogitScaling {
            scale: LOGIT_SCALE,
            cap: None,
        },
    )
    .unwrap();
    let sample = |draws: &[Draw]| -> Vec<Output> {
        let words = draws
            .iter()
            .flat_map(|(request, uniform)| encode_request(request, *uniform, vocab_size));
        device
            .write(
                buffers.get("plan"),
                0,
                bytemuck::cast_slice(&Vec::from_iter(words)),
            )
            .unwrap();
        let mut encoder = device.encoder();
        Recorder::new(&mut encoder, None).run("", &kernel, &[0, 0], [draws.len(), 1]);
        device.submit(encoder, &[]).unwrap();
        let results = download(&device, buffers.get("results"));
        let results = draws
            .iter()
            .zip(bytemuck::cast_slice(&results).chunks(RESULT_BYTES));
        results
            .map(|((request, _), result)| decode_result(request, vocab_size, result))
            .collect()
    };
    test(&|logits, draws| {
        // The padding is larger than any logit.
        let mut row: Vec<_> = logits.iter().map(|logit| logit / LOGIT_SCALE).collect();
        row.resize(vocab_size.next_multiple_of(LANES), 99.0);
        device
            .write(
                buffers.get("logits"),
                0,
                bytemuck::cast_slice(&row.repeat(LOGIT_ROWS)),
            )
            .unwrap();
        draws.chunks(LOGIT_ROWS).flat_map(sample).collect()
    });
}

fn token(output: &Output) -> &jitllm_model::SampledToken {
    let Output::Token(token) = output else {
        panic!("{output:?} is no token")
    };
    token
}

#[test]
fn each_setting_gives_its_distribution() {
    const DRAWS: usize = 512;
    let logits: Vec<_> = random(1031, 1)
        .into_iter()
        .map(|value| value.powi(9) / 40.0)
        .collect();
    let cases = [
        PLAIN,
        SamplingParams {
            temperature: 0.3,
            ..PLAIN
        },
        SamplingParams { top_k: 5, ..PLAIN },
        SamplingParams {
            top_k: 5000,
            top_p: 0.6,
            ..PLAIN
        },
        SamplingParams {
            top_k: 12,
            top_p: 0.7,
            temperature: 3.0,
            ..PLAIN
        },
        SamplingParams {
            top_p: 1e-9,
            ..PLAIN
        },
        SamplingParams {
            min_p: 0.5,
            ..PLAIN
        },
    ];
    for features in &FEATURES[..2] {
        with_sampler(*features, |sample| {
            for params in cases {
                // Evenly spaced draws give each token its share to within one.
                let draws: Vec<_> = (0..DRAWS)
                    .map(|index| draw(params, (index as f64 + 0.5) / DRAWS as f64))
                    .collect();
                let mut counts = vec![0.0; logits.len()];
                for output in sample(&logits, &draws) {
                    counts[token(&output).id as usize] += 1.0;
                }
                for (id, (count, chance)) in
                    counts.into_iter().zip(chances(&logits, params)).enumerate()
                {
                    let room = if chance == 0.0 { 0.0 } else { 1.6 };
                    assert!(
                        (count - chance * DRAWS as f64).abs() <= room,
                        "{params:?}: {id} came {count} times, at {chance}"
                    );
                }
            }
        });
    }
}

#[test]
fn log_probabilities_ignore_the_settings_and_nan_is_refused() {
    let mut logits = random(1031, 2);
    for (id, logit) in [(1030, 5.0), (700, 4.0), (3, 4.0), (4, 3.0)] {
        logits[id] = logit;
    }
    let all = chances(&logits, PLAIN);
    let is_right =
        |id: u32, logprob: f32| (f64::from(logprob) - all[id as usize].ln()).abs() < 1e-4;
    let params = SamplingParams {
        logprobs: Some(4),
        ..SamplingParams::GREEDY
    };
    let greedy = draw(params, 0.0);
    let hot = draw(
        SamplingParams {
            temperature: 9.0,
            ..params
        },
        0.5,
    );
    let given = (
        SampleRequest {
            given: Some(77),
            ..greedy.0
        },
        0.0,
    );
    for features in &FEATURES[..2] {
        with_sampler(*features, |sample| {
            let outputs = sample(&logits, &[greedy, hot, given]);
            assert_eq!([token(&outputs[0]).id, token(&outputs[2]).id], [1030, 77]);
            for token in outputs.iter().map(token) {
                let ids: Vec<_> = token.alternatives.iter().map(|each| each.id).collect();
                assert_eq!(ids, [1030, 3, 700, 4]);
                assert!(is_right(token.id, token.logprob));
                assert!(
                    token
                        .alternatives
                        .iter()
                        .all(|each| is_right(each.id, each.logprob))
                );
            }
            for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let logits = [&logits[..1030], &[broken]].concat();
                assert_eq!(sample(&logits, &[greedy]), [Output::NotFinite]);
            }
        });
    }
}
