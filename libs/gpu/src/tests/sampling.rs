//! The sampling kernel against distributions that are found by sorting.

use jitllm_model::ops::LogitScaling;
use jitllm_model::{
    FORBIDDEN_LOGIT, LANES, LogitEdit, LogitsProcessor, Output, SampleRequest, SamplingParams,
};
use jitllm_planner::gpu::{LOGIT_ROWS, RESULT_BYTES};

use super::*;
use crate::buffers::Buffers;
use crate::check::seeded::sizes_for;
use crate::head::bind_sample;
use crate::loader::Loader;
use crate::recorder::Recorder;
use crate::requests::{decode_result, write_requests};

/// It has more vectors than the kernel has threads, so not all fit in a shortlist.
const VOCABULARY: usize = 2031;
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

fn with_sampler(variants: Variants, test: impl Fn(&dyn Fn(&[f32], &[Draw]) -> Vec<Output>)) {
    let spec = ModelSpec {
        vocab_size: VOCABULARY,
        ..spec(32, 32, [1, 1, 8])
    };
    let weights = Weights::new(&spec, &[WeightType::F32]);
    let program = &weights.program;
    let vocab_size = program.vocab_size;
    let mut device = open(variants);
    device.features.most_threads = 256;
    let buffers = Buffers::new(&device, &sizes_for(program, LOGIT_ROWS)).unwrap();
    let loader = Loader::new(&device, &buffers, program, &weights);
    let kernel = bind_sample(
        &loader,
        LogitScaling {
            scale: LOGIT_SCALE,
            cap: None,
        },
    )
    .unwrap();
    let sample = |row: &[f32], draws: &[Draw]| -> Vec<Output> {
        let mut words = Vec::new();
        let requests = draws.iter().map(|(request, uniform)| (request, *uniform));
        let room = buffers.get("requests").size() as usize / 4;
        assert_eq!(
            write_requests(requests, vocab_size, room, &mut words),
            draws.len()
        );
        let write = |name, bytes: &[u8]| device.write(buffers.get(name), 0, bytes).unwrap();
        write("requests", bytemuck::cast_slice(&words));
        write("logits", bytemuck::cast_slice(&row.repeat(LOGIT_ROWS)));
        let mut recorder = Recorder::default();
        recorder.run("", &kernel, &[0, 0], [draws.len(), 1]);
        recorder.submit(&device).unwrap();
        let floats = draws.len() * RESULT_BYTES / 4;
        let results = device.download(buffers.get("results"), floats).unwrap();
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
        let batches = draws.chunks(LOGIT_ROWS);
        batches.flat_map(|draws| sample(&row, draws)).collect()
    });
}

fn token(output: &Output) -> &jitllm_model::SampledToken {
    let Output::Token(token) = output else {
        panic!("{output:?} is no token")
    };
    token
}

/// Evenly spaced draws give each token its share to within one.
fn assert_shares(counts: &[f64], chances: &[f64], params: SamplingParams) {
    let draws: f64 = counts.iter().sum();
    for (id, (count, chance)) in counts.iter().zip(chances).enumerate() {
        let room = if *chance == 0.0 { 0.0 } else { 1.6 };
        assert!(
            (count - chance * draws).abs() <= room,
            "{params:?}: {id} came {count} times, at {chance}"
        );
    }
}

#[test]
fn each_setting_gives_its_distribution() {
    const DRAWS: usize = 512;
    let logits: Vec<_> = random(VOCABULARY, 1)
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
            top_p: 0.95,
            temperature: 9.0,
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
    for variants in &VARIANTS[..2] {
        with_sampler(*variants, |sample| {
            for params in cases {
                let draws: Vec<_> = (0..DRAWS)
                    .map(|index| draw(params, (index as f64 + 0.5) / DRAWS as f64))
                    .collect();
                let mut counts = vec![0.0; logits.len()];
                let drawn = sample(&logits, &draws);
                let ids: Vec<_> = drawn
                    .iter()
                    .map(|output| token(output).id as usize)
                    .collect();
                ids.iter().for_each(|id| counts[*id] += 1.0);
                // They are lined up as on the CPU, but for logits too close for a key to part.
                assert!(match params.top_k > 0 || params.top_p < 1.0 {
                    true => ids.is_sorted_by(|a, b| logits[*a] + 1e-5 >= logits[*b]),
                    false => ids.is_sorted(),
                });
                assert_shares(&counts, &chances(&logits, params), params);
            }
        });
    }
}

#[test]
fn log_probabilities_ignore_the_settings_and_nan_is_refused() {
    let mut logits = random(VOCABULARY, 2);
    for (id, logit) in [(VOCABULARY - 1, 5.0), (700, 4.0), (3, 4.0), (4, 3.0)] {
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
    for variants in &VARIANTS[..2] {
        with_sampler(*variants, |sample| {
            let outputs = sample(&logits, &[greedy, hot, given]);
            assert_eq!([token(&outputs[0]).id, token(&outputs[2]).id], [2030, 77]);
            for token in outputs.iter().map(token) {
                let ids: Vec<_> = token.alternatives.iter().map(|each| each.id).collect();
                assert_eq!(ids, [2030, 3, 700, 4]);
                assert!(is_right(token.id, token.logprob));
                assert!(
                    token
                        .alternatives
                        .iter()
                        .all(|each| is_right(each.id, each.logprob))
                );
            }
            for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let logits = [&logits[..2030], &[broken]].concat();
                assert_eq!(sample(&logits, &[greedy]), [Output::NotFinite]);
            }
        });
    }
}

/// Some edits, and perhaps a mask.
struct Processor(&'static [(u32, f32, f32)], Option<&'static [u32]>);

impl LogitsProcessor for Processor {
    fn edits(&self, _: usize, each: &mut dyn FnMut(LogitEdit)) {
        for &(id, repetition, shift) in self.0 {
            each(LogitEdit {
                id,
                repetition,
                shift,
            });
        }
    }

    fn allowed(&self, _: usize) -> Option<&[u32]> {
        self.1
    }
}

#[test]
fn edits_and_masks_decide_the_token_and_leave_its_log_probability_alone() {
    const DRAWS: usize = 256;
    const EDITS: &[(u32, f32, f32)] = &[
        (0, 1.0, FORBIDDEN_LOGIT),
        (1, 2.0, 0.0),
        (2, 2.0, 7.0),
        (3, 1.0, 3.5),
        (40, 1.0, 4.0),
        (5000, 1.0, 99.0),
    ];
    static PROCESSORS: [Processor; 3] = [
        Processor(EDITS, None),
        Processor(EDITS, Some(&[0xf0f7, 1 << 8])),
        Processor(&[], Some(&[0, 0xff00])),
    ];
    static NOTHING_ALLOWED: Processor = Processor(EDITS, Some(&[1]));
    let mut logits = random(VOCABULARY, 3);
    logits[..3].copy_from_slice(&[9.0, 8.0, -1.5]);
    let own = chances(&logits, PLAIN);
    let params = SamplingParams {
        top_k: 6,
        logprobs: Some(1),
        ..PLAIN
    };
    let processed = |processor: &'static Processor, uniform| {
        let mut draw = draw(params, uniform);
        draw.0.processor = Some(processor);
        draw
    };
    with_sampler(VARIANTS[1], |sample| {
        for processor in &PROCESSORS {
            let evenly = |index| processed(processor, (index as f64 + 0.5) / DRAWS as f64);
            let mut counts = vec![0.0; logits.len()];
            for output in sample(&logits, &Vec::from_iter((0..DRAWS).map(evenly))) {
                let token = token(&output);
                counts[token.id as usize] += 1.0;
                assert!((f64::from(token.logprob) - own[token.id as usize].ln()).abs() < 1e-4);
                assert_eq!(token.alternatives[0].id, 0);
            }
            let mut edited = logits.clone();
            processor.apply(0, &mut edited);
            assert_shares(&counts, &chances(&edited, params), params);
        }
        let refused = sample(&logits, &[processed(&NOTHING_ALLOWED, 0.5)]);
        assert_eq!(refused, [Output::NotFinite]);
    });
}
