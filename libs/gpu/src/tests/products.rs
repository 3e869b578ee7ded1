//! The matrix products of every weight type, in each of their kernels.

use jitllm_model::Op;
use jitllm_model::names::{OUTPUT, OUTPUT_NORM};
use jitllm_model::ops::{Projection, ProjectionKind, weights_of};
use jitllm_planner::gpu::stream_width;

use super::*;
use crate::loader::is_packed;
use crate::norm::NormKernel;
use crate::pass::Pass;
use crate::plan::Plan;
use crate::product::{Product, WIDTHS, Work};
use crate::recorder::Recorder;

const TOKENS: usize = 67;

fn check(ty: WeightType) {
    // More runs than a workgroup has threads for, an odd count of them, and a last panel that is
    // not full.
    let cols = if ty.is_quantised() {
        (1100 / ty.block_len()) | 1
    } else {
        1061
    } * ty.block_len();
    let mut spec = spec(cols, 96, [1, 1, 8]);
    spec.vocab_size = 147;
    spec.layers.truncate(1);
    let weights = Weights::new(&spec, &[ty]);
    let program = &weights.program;
    let [Op::Sample { norm, logits, .. }] = &program.segments[program.head()].ops[..] else {
        unreachable!()
    };
    // The buffer of logits has fewer rows than are tried here.
    let projection = Projection {
        kind: ProjectionKind::GateUp,
        ..logits.clone()
    };
    let stride = projection.stride;
    let x: Vec<_> = (0..TOKENS)
        .map(|token| random(cols, 100 + token as u64))
        .collect();
    let expected: Vec<_> = x
        .iter()
        .map(|x| weights.times(OUTPUT, &weights.norm(OUTPUT_NORM, x)))
        .collect();
    for features in FEATURES
        .into_iter()
        .filter(|features| ty.is_quantised() || !features.int8)
    {
        let mut device = open(features);
        device.adapter.binding_bytes = 7 * layout::panel_bytes(ty, cols) as u64;
        let buffers = buffers_for(&device, program, TOKENS);
        let loader = Loader {
            device: &device,
            buffers: &buffers,
            program,
            weights: &weights,
            inputs_width: 0,
        };
        let product = Product::load(&loader, &projection).unwrap();
        assert_eq!(product.weights().count(), 2, "the matrix is split");
        let readers = weights_of(std::slice::from_ref(&projection));
        let norm = NormKernel::load(&loader, norm.as_ref(), readers).unwrap();
        for (token, x) in x.iter().enumerate() {
            let offset = 4 * token * stream_width(program);
            device
                .write(buffers.get("stream"), offset, bytemuck::cast_slice(x))
                .unwrap();
        }
        for (kernel, rows) in [2, 7, 13, TOKENS].into_iter().enumerate() {
            let mut encoder = device.encoder();
            let plan = Plan::default();
            encoder.clear_buffer(buffers.get("hidden"), 0, None);
            let mut pass = Pass {
                recorder: Recorder::new(&mut encoder, None),
                plan: &plan,
                pending: None,
                forced_kernel: None,
            };
            norm.record(&mut pass, 0, rows);
            product.record(&mut pass.recorder, Work::new(rows, 1, Some(kernel)));
            drop(pass);
            device.submit(encoder, &[]).unwrap();

            let found = download(&device, buffers.get("hidden"));
            let width = WIDTHS[kernel];
            let tolerance = if is_packed(&device, ty) {
                0.04
            } else if features.f16 && width > 8 {
                0.006
            } else {
                1e-4
            };
            for (token, expected) in expected[..rows].iter().enumerate() {
                let error = error(&found[token * stride..], expected);
                assert!(
                    error < tolerance,
                    "{ty} {features:?}, {width} wide, token {token}: {error}"
                );
            }
            assert!(
                found[rows * stride..].iter().all(|value| *value == 0.0),
                "{ty} wrote too many rows"
            );
        }
    }
}

#[test]
fn float_products_match() {
    for ty in WeightType::ALL.into_iter().filter(|ty| !ty.is_quantised()) {
        check(ty);
    }
}

#[test]
fn quantised_products_match() {
    for ty in WeightType::ALL.into_iter().filter(|ty| ty.is_quantised()) {
        check(ty);
    }
}
