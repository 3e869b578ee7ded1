use jitllm_container::names::{OUTPUT, OUTPUT_NORM};

use super::*;
use crate::Capacity;
use crate::block::{Loader, Pass, Pending};
use crate::plan::Plan;
use crate::product::{Product, WIDTHS, Wiring, Work, is_packed};
use crate::recorder::Recorder;
use crate::scratch::{Scratch, Sizes, panels, stream_width};

fn check(ty: WeightType) {
    // More runs than a workgroup has threads for, an odd count of them, and a last panel that is not full.
    let cols = if ty.is_quantised() {
        (1100 / ty.block_len()) | 1
    } else {
        1061
    } * ty.block_len();
    let spec = ModelSpec {
        vocab_size: 147,
        layers: 0,
        ..spec(cols, 160, [1, 1, 8])
    };
    let weights = Weights::new(&spec, &[ty]);
    let tokens = 67;
    let stride = panels(spec.vocab_size);
    let x: Vec<_> = (0..tokens)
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
        let scratch =
            Scratch::new(&device, &Sizes::of(&spec, Capacity { tokens, context: 1 })).unwrap();
        let wiring = Wiring {
            out: "wide",
            stride,
            routed: None,
        };
        let product = Product::load(
            (&device, &scratch),
            &weights,
            "",
            &[vec![weights.tensor(OUTPUT)]],
            wiring,
        )
        .unwrap();
        assert_eq!(product.buffers().count(), 2, "the matrix is split");
        let loader = Loader {
            device: &device,
            scratch: &scratch,
            spec: &spec,
        };
        let norm = loader.norm(&weights, OUTPUT_NORM, product.types()).unwrap();
        for (token, x) in x.iter().enumerate() {
            device
                .write(
                    scratch.get("x"),
                    4 * token * stream_width(&spec),
                    bytemuck::cast_slice(x),
                )
                .unwrap();
        }
        for (kernel, rows) in [2, 7, 13, tokens].into_iter().enumerate() {
            let mut encoder = device.encoder();
            let plan = Plan::default();
            encoder.clear_buffer(scratch.get("wide"), 0, None);
            let mut pass = Pass {
                recorder: Recorder::new(&mut encoder, None),
                spec: &spec,
                plan: &plan,
                forced: None,
            };
            norm.record(&mut pass, Pending::Nothing, 0, rows);
            product.record(&mut pass.recorder, Work::new(rows, 1, Some(kernel)));
            drop(pass);
            device.submit(encoder, &[]).unwrap();

            let found = download(&device, scratch.get("wide"));
            let in_f16 = features.f16 && WIDTHS[kernel] > 8;
            let tolerance = if is_packed(&device, ty) {
                0.04
            } else if in_f16 {
                0.006
            } else {
                1e-4
            };
            for (token, expected) in expected[..rows].iter().enumerate() {
                let error = error(&found[token * stride..], expected);
                assert!(
                    error < tolerance,
                    "{ty} {features:?}, {} wide, token {token}: {error}",
                    WIDTHS[kernel]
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
    WeightType::ALL
        .into_iter()
        .filter(|ty| !ty.is_quantised())
        .for_each(check);
}

#[test]
fn quantised_products_match() {
    WeightType::ALL
        .into_iter()
        .filter(|ty| ty.is_quantised())
        .for_each(check);
}
