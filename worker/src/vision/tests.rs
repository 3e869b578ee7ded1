//! A tower with every feature, which no family has, in pieces of any size and on both backends.

use std::sync::Arc;
use std::time::Duration;

use jitllm_container::{ModelFile, WeightType, seeded};
use jitllm_model::*;
use jitllm_planner::TowerPlan;

use super::*;
use crate::runner::tensors_of;
use crate::runner::tests::{mixed_model, runner};

fn tower(has_limits: bool) -> TowerSpec {
    let mut layer = mixed_model().layers[0];
    layer.norms.placement = NormPlacement::InputAndOutput;
    layer.mixer = Mixer::Attention(AttentionSpec {
        mask: Mask::Bidirectional,
        qk_norm: Some(QkNorm::PerHead),
        normalises_values: true,
        ..AttentionSpec::plain(3, 3, 12)
    });
    let within = |most: f32| MatrixLimits {
        input: [-most, most],
        output: [f32::MIN, 0.5 * most],
    };
    let limits = LayerLimits {
        query: within(1.0),
        key: within(1.1),
        value: within(0.9),
        output: within(0.2),
        gate: within(1.0),
        up: within(1.0),
        down: within(0.1),
    };
    let merger = Merger {
        patch_norm: Some(NormKind::Layer),
        joining: Joining::Concatenated,
        is_standardised: false,
        norm: None,
        epsilon: 1e-6,
        activation: Some(Activation::Gelu),
        has_biases: true,
    };
    TowerSpec {
        width: 36,
        patch_size: 2,
        mean: [0.5; 3],
        deviation: [0.25; 3],
        has_patch_bias: true,
        positions: PatchPositions::Grid { side: 5 },
        rope_theta: Some(100.0),
        layers: vec![layer; 2],
        limits: vec![limits; 2 * usize::from(has_limits)],
        merge_size: 3,
        merger,
        taps: vec![Tap {
            after_layer: 0,
            merger: Merger {
                joining: Joining::Averaged { factor: 6.0 },
                is_standardised: true,
                norm: Some(NormKind::Rms),
                ..merger
            },
        }],
    }
}

/// With no `time`, every piece is as small as can be.
fn encode(spec: &TowerSpec, time: Duration, adapter: Option<usize>) -> Vec<f32> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sees.jlm");
    let vision = VisionSpec {
        processor: Processor::Gemma4 { most_tokens: 100 },
        filter: Filter::Bicubic,
        tower: spec.clone(),
    };
    let model = ModelSpec {
        vision: Some(vision),
        ..mixed_model()
    };
    seeded::write(&path, &model, WeightType::F32, |_, _| {}).unwrap();
    let file = ModelFile::open(&path).unwrap();
    let mut runner = runner(&file);

    let plan = TowerPlan::new(&model, 512, 2, 1 << 30, adapter.is_some()).unwrap();
    let tensors = tensors_of(&plan.program, file.tensors());
    let mut tower = Tower::open(&runner, plan, &tensors, adapter).unwrap();
    let pixels = (0..3 * 42 * 30u32).map(|i| (i * i % 251) as u8).collect();
    let tile = Arc::new(Tile {
        width: 42,
        height: 30,
        pixels,
    });
    let key = TileKey {
        owner: 0,
        digest: [0; 32],
    };
    let mut encoding = Encoding::new(key, tile, spec, &tower, 35 * 2 * model.width);
    let mut costs = PieceCosts::default();
    while !encoding.is_done() {
        encoding
            .advance(&mut runner, (spec, &mut tower, &mut costs), time, false)
            .unwrap();
    }
    encoding.embeddings
}

fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    let differences = a.iter().zip(b).map(|(a, b)| (a - b).abs());
    differences.max_by(f32::total_cmp).unwrap()
}

#[test]
fn a_tile_has_one_result_in_any_pieces_and_wherever_it_runs() {
    let results = [false, true].map(|has_limits| {
        let spec = tower(has_limits);
        let expected = encode(&spec, Duration::MAX, None);
        assert!(expected.iter().all(|value| *value != 0.0));
        assert_eq!(encode(&spec, Duration::ZERO, None), expected);
        for time in [Duration::MAX, Duration::ZERO] {
            let error = largest_difference(&encode(&spec, time, Some(0)), &expected);
            assert!(error > 0.0 && error < 0.01, "off by {error}");
        }
        expected
    });
    assert!(largest_difference(&results[0], &results[1]) > 0.05);
}
