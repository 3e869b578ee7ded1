//! The matrix products of every weight type, in each of their kernels.

use jitllm_container::layout::panel_bytes;

use super::*;
use crate::check::products::{ProductCase, runs_of};

fn check(ty: WeightType, all_variants: &[Variants]) {
    // More runs than a workgroup has threads for, an odd count of them, and a last panel that is
    // not full.
    let cols = if ty.is_quantised() {
        (1100 / ty.block_len()) | 1
    } else {
        1061
    } * ty.block_len();
    let case = ProductCase::new(ty, 75, cols);
    for kind in [KernelKind::Matvec, KernelKind::Matmul] {
        let mut tried = Vec::new();
        for variants in all_variants {
            let variant = variants.for_weights(kind, ty);
            let build = (
                variant,
                (kind == KernelKind::Matvec).then_some(variants.0[0]),
            );
            if tried.contains(&build) {
                continue;
            }
            tried.push(build);
            let mut device = open(*variants);
            device.adapter.binding_bytes = 7 * panel_bytes(ty, cols) as u64;
            let (width, ..) = runs_of(kind)[0];
            let product = case.load(&device, &[width], 1).unwrap().product;
            assert_eq!(product.weights().count(), 2, "the matrix is split");
            let tolerance = match variant {
                Int8 => 0.04,
                F16 | Coop => 0.006,
                Plain | Subgroups => 1e-4,
            };
            let error = case.error(&device, runs_of(kind)).unwrap();
            assert!(error < tolerance, "{ty} {kind:?} {variants:?}: {error}");
        }
    }
}

#[test]
fn float_products_match() {
    for ty in WeightType::ALL.into_iter().filter(|ty| !ty.is_quantised()) {
        check(ty, &VARIANTS);
    }
}

#[test]
fn quantised_products_match() {
    for ty in WeightType::ALL.into_iter().filter(|ty| ty.is_quantised()) {
        check(ty, &VARIANTS);
    }
}

#[test]
fn products_with_cooperative_matrices_match() {
    if on_new_driver(&[8]) {
        for ty in WeightType::ALL {
            check(ty, &[COOP]);
        }
    }
}
