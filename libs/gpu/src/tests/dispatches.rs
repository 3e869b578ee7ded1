//! What an 8B model's products ask of a large GPU. Nothing here runs them.

use jitllm_model::Op;
use jitllm_planner::gpu::FILLING_WORKGROUPS;

use super::*;
use crate::buffers::Buffers;
use crate::check::seeded::sizes_for;
use crate::loader::Loader;
use crate::product::Product;
use crate::recorder::Recorder;
use crate::work::Tiling;

fn check(variants: Variants) {
    // The values have another type than the queries and keys, as in a Q4_K_M file.
    let types = [WeightType::Q4_K, WeightType::Q4_K, WeightType::Q6_K];
    let weights = Weights::new(&llama(4096, 14336, [32, 8, 128]), &types);
    let program = &weights.program;
    let mut device = open(variants);
    device.filling_workgroups = FILLING_WORKGROUPS;
    let buffers = Buffers::new(&device, &sizes_for(program, 512)).unwrap();
    let loader = Loader::new(&device, &buffers, program, &weights);
    let load = |op: &Op| match op {
        Op::Project(projection) => Some(Product::load(&loader, projection).unwrap()),
        _ => None,
    };
    let products: Vec<_> = program.ops().filter_map(load).collect();
    assert_eq!(products[0].weights().count(), 2);
    for rows in 1..=512 {
        let mut recorder = Recorder::default();
        for product in products.iter().cycle().take(32 * products.len()) {
            product.record(&mut recorder, Tiling::of(&device).work(rows, 1));
        }
        for dispatch in recorder.dispatches.iter().filter(|one| one.flop > 0) {
            let workgroups: usize = dispatch.workgroups.iter().product();
            assert!(
                workgroups >= 128,
                "{workgroups} in {} of {rows} rows",
                dispatch.label
            );
        }
        let submissions = recorder.submissions();
        for dispatches in &submissions {
            let flop: usize = dispatches.iter().map(|one| one.flop).sum();
            assert!(dispatches.len() <= 150 && flop <= 200_000_000_000);
        }
        let submitted: usize = submissions.iter().map(|one| one.len()).sum();
        assert_eq!(submitted, recorder.dispatches.len());
    }
}

#[test]
fn products_fill_the_device_in_bounded_submissions_at_every_row_count() {
    check(if on_new_driver(&[8]) {
        COOP
    } else {
        VARIANTS[2]
    });
}
