//! Attention of each shape and mask, whole and split into spans.

use jitllm_model::Mask;

use super::*;
use crate::check::attention::AttentionCase;

fn check(variants: Variants, tolerance: f32) {
    for (shape, mask) in [
        ([6, 2, 10], Mask::Causal),
        ([2, 2, 64], Mask::Window(37)),
        ([18, 1, 40], Mask::Bidirectional),
        ([2, 1, 200], Mask::Causal),
    ] {
        let case = AttentionCase::new(shape, mask);
        let mut device = open(variants);
        for workgroups in [1, 256] {
            device.filling_workgroups = workgroups;
            let error = case.error(&device).unwrap();
            assert!(
                error < tolerance,
                "{shape:?} {mask:?} in {workgroups}: {error}"
            );
        }
    }
}

#[test]
fn attention_matches() {
    check(Variants::PLAIN, 1e-4);
}

#[test]
fn attention_with_cooperative_matrices_matches() {
    if on_new_driver(&[8]) {
        check(COOP, 0.02);
    }
}
