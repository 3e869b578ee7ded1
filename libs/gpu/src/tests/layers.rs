//! Whole layers against the reference, and what a step costs.

use jitllm_container::TensorPlan;
use jitllm_model::{
    Activations, Backend, Batch, BatchLimits, Chunk, Experts, GroupBlock, KvType, LogitEdit,
    LogitsProcessor, Output, Program, Rope, RopePairing, RopeTables, Routing, SampleRequest,
};
use jitllm_planner::gpu::GpuFootprint;

use super::reference::Reference;
use super::*;
use crate::GpuBackend;

const LIMITS: BatchLimits = BatchLimits {
    tokens: 150,
    chunk_tokens: 150,
};
const BLOCKS: usize = 16;

fn batch_of<'a>(chunks: &[Chunk<'a>]) -> Batch<'a> {
    let mut batch = Batch::default();
    for chunk in chunks {
        batch.push(&vec![0; chunk.len], chunk.position, chunk.tables);
    }
    batch
}

/// With the RoPE tables of the batch.
fn activations_for(spec: &ModelSpec, batch: &Batch) -> Activations {
    let tables = RopeTables::new(&spec.ropes, spec.context);
    let mut activations = Activations::new(&Program::new(spec, spec.context), batch.tokens.len());
    for (row, position) in batch.positions().enumerate() {
        tables.fill([position; 3], activations.token_inputs.row_mut(row));
    }
    activations.begin(batch);
    activations
}

fn write_block(gpu: &mut GpuBackend, block: u32, contents: &[u8]) {
    gpu.write_blocks(&[GroupBlock { group: 0, block }], contents)
        .unwrap();
}

fn read_block(gpu: &mut GpuBackend, block: u32, contents: &mut [u8]) {
    gpu.read_blocks(&[GroupBlock { group: 0, block }], contents)
        .unwrap();
}

fn check(
    spec: &ModelSpec,
    types: &[WeightType],
    variants: Variants,
    binding_bytes: u64,
    tolerance: f32,
) {
    let weights = Weights::new(spec, types);
    let mut device = open(variants);
    device.adapter.binding_bytes = binding_bytes;
    let mut gpu = GpuBackend::on(device, weights.program.clone(), LIMITS).unwrap();
    gpu.load(&weights, stage(1)).unwrap();
    gpu.grow_pool(BLOCKS - 4).unwrap();
    let mut reference = Reference::new(spec, &weights, BLOCKS);
    for block in 0..BLOCKS as u32 - 4 {
        write_block(&mut gpu, block, &reference.blocks[0]);
    }

    let long = &[vec![11, 3, 9, 0, 5, 7, 1, 8, 2, 10]][..];
    let short = &[vec![6, 4]][..];
    let twin = &[vec![6, 15]][..];
    let chunk = |tables, position, len| Chunk {
        tile_end: 0,
        position,
        len,
        tables,
    };
    let steps: [&[Chunk]; 6] = [
        &[chunk(long, 0, 149), chunk(short, 0, 1)],
        &[chunk(short, 1, 35), chunk(long, 149, 106)],
        &[chunk(long, 255, 6)],
        &[chunk(long, 261, 1), chunk(short, 36, 1), chunk(twin, 34, 1)],
        &[chunk(long, 262, 1)],
        &[chunk(long, 263, 13)],
    ];
    for (number, chunks) in steps.into_iter().enumerate() {
        if number == 3 {
            // A pool that has grown, a block that is copied, and two that go through the host.
            gpu.grow_pool(BLOCKS).unwrap();
            gpu.copy_block(4, 15);
            reference.blocks[15] = reference.blocks[4].clone();
            read_block(&mut gpu, 3, &mut reference.blocks[3]);
            write_block(&mut gpu, 9, &reference.blocks[9]);
        }
        let batch = batch_of(chunks);
        let mut activations = activations_for(spec, &batch);
        let mut expected = Vec::new();
        for row in 0..batch.tokens.len() {
            let x = expected.push_mut(random(spec.width, (1000 * number + row) as u64));
            activations.stream.row_mut(row)[..spec.width].copy_from_slice(x);
        }
        gpu.run(gpu.segments(), &batch, &mut activations).unwrap();
        reference.run(chunks, &mut expected);
        for (row, expected) in expected.iter().enumerate() {
            let error = error(activations.stream.row(row), expected);
            assert!(
                error < tolerance,
                "{variants:?}, step {number}, token {row}: {error}"
            );
        }
    }
}

fn with_experts(mut spec: ModelSpec, count: usize, used: usize) -> ModelSpec {
    spec.use_experts(Experts { count, used }, Routing::SoftmaxOverUsed);
    spec
}

#[test]
fn layers_match_with_quantised_keys_and_values() {
    for shape in [[6, 2, 10], [2, 1, 64], [2, 2, 100]] {
        let spec = spec(64, 64, shape).with_kv_type(KvType::Q8_0);
        // A value near a tie may round the other way, which moves it by 1% of its slab's largest.
        check(&spec, &[WeightType::F32], VARIANTS[0], 1 << 20, 0.01);
    }
}

#[test]
fn layers_match_with_quantised_keys_and_values_and_cooperative_matrices() {
    if on_new_driver(&[8]) {
        for shape in [[6, 2, 40], [2, 1, 200]] {
            let spec = spec(64, 64, shape).with_kv_type(KvType::Q8_0);
            check(&spec, &[WeightType::F32], COOP, 1 << 20, 0.02);
        }
    }
}

#[test]
fn layers_match_at_awkward_sizes() {
    let mut partly = spec(70, 172, [6, 2, 10]);
    partly.ropes[0] = Rope::plain(1e4, 6, RopePairing::Halves);
    check(
        &partly,
        &[WeightType::F32, WeightType::BF16],
        VARIANTS[0],
        1 << 20,
        2e-3,
    );
    check(
        &spec(33, 17, [18, 1, 72]),
        &[WeightType::F16],
        VARIANTS[1],
        1 << 20,
        1e-2,
    );
    check(
        &spec(96, 64, [2, 2, 272]),
        &[WeightType::Q8_0, WeightType::F32],
        VARIANTS[2],
        1 << 20,
        0.1,
    );
}

#[test]
fn experts_are_routed_as_in_the_reference() {
    // The limits cut within an expert, and between groups of them. Routers are exact, so that no
    // rank can flip.
    let few = with_experts(spec(40, 50, [2, 1, 8]), 5, 2);
    check(
        &few,
        &[WeightType::F32, WeightType::BF16],
        VARIANTS[0],
        6000,
        2e-3,
    );
    let many = with_experts(spec(33, 20, [2, 1, 8]), 70, 3);
    check(&many, &[WeightType::F32], VARIANTS[1], 200_000, 2e-3);
    let all_used = with_experts(spec(64, 96, [2, 1, 16]), 3, 3);
    check(&all_used, &[WeightType::Q4_0], VARIANTS[3], 1 << 20, 0.1);
    check(&all_used, &[WeightType::MXFP4], VARIANTS[3], 1 << 20, 0.1);
}

#[test]
fn layers_match_at_each_subgroup_size() {
    // The driver has no more than 16 lanes, so the last is a size that it only claims.
    if on_new_driver(&[4, 8, 16, 64]) {
        let all_used = with_experts(spec(64, 96, [4, 2, 16]), 3, 3);
        check(&all_used, &[WeightType::Q4_0], VARIANTS[2], 1 << 20, 0.1);
        check(&all_used, &[WeightType::F32], VARIANTS[1], 1 << 20, 2e-3);
    }
}

#[test]
fn layers_match_with_cooperative_matrices() {
    if on_new_driver(&[8]) {
        let types = [WeightType::Q8_0, WeightType::BF16];
        check(&spec(96, 172, [6, 2, 10]), &types, COOP, 1 << 20, 1e-2);
        let all_used = with_experts(spec(64, 96, [2, 1, 16]), 3, 3);
        check(&all_used, &types, COOP, 1 << 20, 1e-2);
    }
}

fn planned_bytes(weights: &Weights) -> u64 {
    let bytes = |is_wanted: &dyn Fn(&TensorPlan) -> bool| {
        let wanted = weights
            .tensors
            .iter()
            .filter(|tensor| is_wanted(&tensor.plan));
        wanted
            .map(|tensor| tensor.bytes().next_multiple_of(128))
            .sum()
    };
    let layers = [0, 1].map(|layer| bytes(&|plan| plan.group.layer() == Some(layer)));
    let head = bytes(&|plan| plan.name.starts_with("output"));
    GpuFootprint::with_weights(&weights.program, LIMITS, [layers.into(), vec![0; 2]], head)
        .bytes(&stage(2), BLOCKS)
}

#[test]
fn a_warm_step_allocates_nothing_and_submits_and_reads_once() {
    let dense = spec(40, 50, [2, 1, 8]);
    // A layer's dispatches for one token, and for more.
    let routed = with_experts(dense.clone(), 4, 2);
    for (spec, layer_dispatches) in [(routed, [12, 13]), (dense, [10, 10])] {
        let weights = Weights::new(&spec, &[WeightType::F32]);
        let mut gpu = GpuBackend::on(open(VARIANTS[1]), weights.program.clone(), LIMITS).unwrap();
        gpu.load(&weights, stage(2)).unwrap();
        gpu.grow_pool(BLOCKS).unwrap();
        gpu.warm_up().unwrap();
        let planned = planned_bytes(&weights);
        assert!(
            (planned * 98 / 100..=planned).contains(&gpu.allocated_bytes()),
            "{planned}"
        );

        let tables = [vec![4, 3, 2, 1, 0]];
        for tokens in [1, 3, 8, 20, 150, 1] {
            let mut batch = batch_of(&[Chunk {
                tile_end: 0,
                position: 0,
                len: tokens,
                tables: &tables,
            }]);
            for row in 0..tokens {
                batch.request(row, SampleRequest::GREEDY);
            }
            let mut activations = activations_for(&spec, &batch);
            let before = gpu.counts();
            gpu.copy_block(0, 9);
            gpu.run(gpu.segments(), &batch, &mut activations).unwrap();
            let after = gpu.counts();
            assert!(
                activations
                    .outputs
                    .iter()
                    .all(|output| matches!(output, Output::Token(_)))
            );
            assert_eq!(after.submissions - before.submissions, 1);
            assert_eq!(after.read_backs - before.read_backs, 1);
            assert_eq!(after.allocations, before.allocations);
            assert!(after.read_back_bytes - before.read_back_bytes <= 200 * tokens as u64);
            // Each layer also copies the block, and the head takes three for each 64 rows.
            assert_eq!(
                gpu.dispatches,
                2 * (layer_dispatches[usize::from(tokens > 1)] + 1) + 3 * tokens.div_ceil(64)
            );
        }
    }
}

/// It has an edit for every token, which makes the one at the position's number the best.
struct Favourite;

impl LogitsProcessor for Favourite {
    fn edits(&self, position: usize, each: &mut dyn FnMut(LogitEdit)) {
        for id in 0..1031 {
            each(LogitEdit {
                id,
                repetition: 1.5,
                shift: if id as usize == position { 99.0 } else { 0.0 },
            });
        }
    }

    fn allowed(&self, _: usize) -> Option<&[u32]> {
        None
    }
}

#[test]
fn requests_with_more_edits_than_their_buffer_holds_are_all_answered() {
    let spec = spec(40, 50, [2, 1, 8]);
    let weights = Weights::new(&spec, &[WeightType::F32]);
    let mut gpu = GpuBackend::on(open(VARIANTS[1]), weights.program.clone(), LIMITS).unwrap();
    gpu.load(&weights, stage(2)).unwrap();
    gpu.grow_pool(BLOCKS).unwrap();
    let tables = [vec![0]];
    let mut batch = Batch::default();
    for row in batch.push(&[0; 20], 0, &tables) {
        let request = SampleRequest {
            position: 50 * row,
            processor: Some(&Favourite),
            ..SampleRequest::GREEDY
        };
        batch.request(row, request);
    }
    let mut activations = activations_for(&spec, &batch);
    gpu.run(gpu.segments(), &batch, &mut activations).unwrap();
    assert!(gpu.counts().read_backs > 1);
    for (row, output) in activations.outputs.iter().enumerate() {
        assert!(matches!(output, Output::Token(token) if token.id as usize == 50 * row));
    }
}
