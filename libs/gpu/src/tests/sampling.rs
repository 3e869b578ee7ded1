use super::*;
use crate::block::Loader;
use crate::plan::RESULT_BYTES;
use crate::recorder::Recorder;
use crate::scratch::{LOGIT_ROWS, Scratch, Sizes, panels};
use crate::{Capacity, Pick, Picked};

/// Each token's chance, by sorting.
fn chances(logits: &[f32], pick: Pick) -> Vec<f64> {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    order.truncate(if pick.top_k > 0 {
        pick.top_k as usize
    } else {
        usize::MAX
    });
    let weight = |id: usize| f64::from((logits[id] - logits[order[0]]) / pick.temperature).exp();
    let mut left = f64::from(pick.top_p) * order.iter().map(|id| weight(*id)).sum::<f64>();
    let mut chances = vec![0.0; logits.len()];
    for &id in &order {
        chances[id] = if left > 0.0 && weight(id) >= pick.min_p.into() {
            weight(id)
        } else {
            0.0
        };
        left -= weight(id);
    }
    let total: f64 = chances.iter().sum();
    chances.into_iter().map(|chance| chance / total).collect()
}

fn with_sampler(features: Features, test: impl Fn(&dyn Fn(&[f32], &[Pick]) -> Vec<Picked>)) {
    let spec = spec(32, 32, [1, 1, 8]);
    let device = open(features);
    let scratch = Scratch::new(
        &device,
        &Sizes::of(
            &spec,
            Capacity {
                tokens: LOGIT_ROWS,
                context: 1,
            },
        ),
    )
    .unwrap();
    let kernel = Loader {
        device: &device,
        scratch: &scratch,
        spec: &spec,
    }
    .sample()
    .unwrap();
    test(&|logits, picks| {
        // The padding is larger than any logit.
        let mut row: Vec<_> = logits
            .iter()
            .map(|logit| logit / spec.scales.logits)
            .collect();
        row.resize(panels(spec.vocab_size), 99.0);
        device
            .write(
                scratch.get("logits"),
                0,
                bytemuck::cast_slice(&row.repeat(LOGIT_ROWS)),
            )
            .unwrap();
        let sample = |picks: &[Pick]| {
            let words: Vec<_> = picks.iter().flat_map(|pick| pick.words(&spec)).collect();
            let mut encoder: _ = device.encoder();
            device
                .write(scratch.get("plan"), 0, bytemuck::cast_slice(&words))
                .unwrap();
            Recorder::new(&mut encoder, None).run("", &kernel, &[0, 0], [picks.len(), 1]);
            device.submit(encoder, &[]).unwrap();
            let results = download(&device, scratch.get("results"));
            let results = bytemuck::cast_slice(&results).chunks(RESULT_BYTES);
            picks
                .iter()
                .zip(results)
                .map(|(pick, result)| pick.read(&spec, result))
                .collect::<Vec<_>>()
        };
        picks.chunks(LOGIT_ROWS).flat_map(sample).collect()
    });
}

#[test]
fn each_setting_gives_its_distribution() {
    const DRAWS: usize = 512;
    let logits: Vec<_> = random(1031, 1)
        .into_iter()
        .map(|value| value.powi(9) / 40.0)
        .collect();
    let plain = Pick {
        temperature: 1.0,
        ..Pick::GREEDY
    };
    let cases = [
        plain,
        Pick {
            temperature: 0.3,
            ..plain
        },
        Pick { top_k: 5, ..plain },
        Pick {
            top_k: 5000,
            top_p: 0.6,
            ..plain
        },
        Pick {
            top_k: 12,
            top_p: 0.7,
            temperature: 3.0,
            ..plain
        },
        Pick {
            top_p: 1e-9,
            ..plain
        },
        Pick {
            min_p: 0.5,
            ..plain
        },
    ];
    for features in &FEATURES[..2] {
        with_sampler(*features, |sample| {
            for pick in cases {
                // Evenly spaced draws give each token its share to within one.
                let picks: Vec<_> = (0..DRAWS)
                    .map(|draw| Pick {
                        uniform: (draw as f32 + 0.5) / DRAWS as f32,
                        ..pick
                    })
                    .collect();
                let mut counts = vec![0.0; logits.len()];
                sample(&logits, &picks)
                    .iter()
                    .for_each(|picked| counts[picked[0].0 as usize] += 1.0);
                for (id, (count, chance)) in
                    counts.into_iter().zip(chances(&logits, pick)).enumerate()
                {
                    let room = if chance == 0.0 { 0.0 } else { 1.6 };
                    assert!(
                        (count - chance * DRAWS as f64).abs() <= room,
                        "{pick:?}: {id} came {count} times, at {chance}"
                    );
                }
            }
        });
    }
}

#[test]
fn log_probabilities_ignore_the_settings_and_nan_is_refused() {
    let mut logits = random(1031, 2);
    logits[1030] = 5.0;
    logits[700] = 4.0;
    logits[3] = 4.0;
    logits[4] = 3.0;
    let all = chances(
        &logits,
        Pick {
            temperature: 1.0,
            ..Pick::GREEDY
        },
    );
    for features in &FEATURES[..2] {
        with_sampler(*features, |sample| {
            let pick = Pick {
                alternatives: Some(4),
                ..Pick::GREEDY
            };
            let picked = sample(
                &logits,
                &[
                    pick,
                    Pick {
                        temperature: 9.0,
                        uniform: 0.5,
                        ..pick
                    },
                    Pick {
                        given: Some(77),
                        ..pick
                    },
                ],
            );
            assert_eq!([picked[0][0].0, picked[2][0].0], [1030, 77]);
            for picked in picked {
                assert_eq!(
                    picked[1..].iter().map(|(id, _)| *id).collect::<Vec<_>>(),
                    [1030, 3, 700, 4]
                );
                assert!(picked.iter().all(|(id, logprob)| {
                    (f64::from(*logprob) - all[*id as usize].ln()).abs() < 1e-4
                }));
            }
            for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert!(sample(&[&logits[..1030], &[broken]].concat(), &[pick])[0].is_empty());
            }
        });
    }
}
