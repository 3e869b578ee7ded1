//! `cargo bench -p jitllm-cpu [FILTER]`. Throughput is in multiply-adds. `JITLLM_CPU_TIER` picks
//! the kernels.

use std::iter::once;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use jitllm_container::{WeightType, layout};
use jitllm_cpu::Cpu;
use jitllm_cpu::attention::{Attention, LayerCache};
use jitllm_cpu::matmul::{Input, Product};
use jitllm_model::{AttentionSpec, BLOCK_TOKENS, Chunk, Rows};
use jitllm_sys::{host, mapping::Mapping, pool::Pool};

/// Kernels cycle through this much memory, so that they read it as a model does, and not from a
/// cache.
const MEMORY_BYTES: usize = 1 << 30;

fn machine() -> (Cpu, Pool) {
    (Cpu::select().unwrap(), Pool::new(host::threads()).unwrap())
}

fn activations(token: usize, row: &mut [f32]) {
    row.iter_mut()
        .enumerate()
        .for_each(|(i, value)| *value = ((i * 7 + token * 3) % 19) as f32 * 0.1 - 0.9);
}

fn products(criterion: &mut Criterion) {
    let (cpu, mut pool) = machine();
    let rows = 4096;
    let cols = 2048;
    let mut memory = Mapping::anonymous(MEMORY_BYTES).unwrap();
    for ty in WeightType::ALL {
        let mut panels = vec![0; rows / layout::PANEL_ROWS * layout::panel_bytes(ty, cols)];
        layout::pack(
            ty,
            cols,
            &jitllm_container::seeded::random_blocks(ty, rows, cols, 1),
            &mut panels,
        );
        memory
            .chunks_exact_mut(panels.len())
            .for_each(|copy| copy.copy_from_slice(&panels));
        let mut copies = memory.chunks_exact(panels.len()).cycle();
        let mut group = criterion.benchmark_group(format!("multiply/{}/{ty}", cpu.name()));
        for tokens in [1, 3, 8, 256] {
            let mut input = Input::new(tokens, cols);
            let mut out = Rows::new(tokens, rows);
            input.fill((cpu, &mut pool), cols, once(ty), 0..tokens, activations);
            group.throughput(Throughput::Elements((tokens * rows * cols) as u64));
            group.bench_function(format!("{tokens} tokens"), |bencher| {
                bencher.iter(|| {
                    let product = Product {
                        ty,
                        panels: copies.next().unwrap(),
                        offset: 0,
                        tokens: 0..tokens,
                        row: 0,
                        column: 0,
                    };
                    cpu.multiply(&mut pool, &input, &[product], &mut out);
                });
            });
        }
    }
}

fn attention(criterion: &mut Criterion) {
    let (cpu, mut pool) = machine();
    let spec = AttentionSpec::plain(15, 5, 64);
    let layer_bytes = spec.kv_shape().host_bytes();
    let block_bytes = 128 * layer_bytes;
    let mut memory = Mapping::anonymous(MEMORY_BYTES).unwrap();
    memory
        .as_chunks_mut()
        .0
        .fill(half::f16::from_f32(0.1).to_le_bytes());
    let mut group = criterion.benchmark_group(format!("attention/{}", cpu.name()));
    for (position, len) in [(256, 256), (64, 1), (4096, 1)] {
        let tables = [Vec::from_iter(
            0..usize::div_ceil(position + len, BLOCK_TOKENS) as u32,
        )];
        let chunks = [Chunk {
            tile_end: 0,
            position,
            len,
            tables: &tables,
        }];
        let mut queries = Rows::new(len, spec.query_width());
        queries
            .first_mut(len)
            .enumerate()
            .for_each(|(token, row)| activations(token, row));
        let mut attention = Attention::new(cpu, pool.threads());
        let mut offsets = (0..block_bytes).step_by(layer_bytes).cycle();
        group.throughput(Throughput::Elements(
            (len * (position + len / 2) * 2 * spec.query_width()) as u64,
        ));
        group.bench_function(format!("{len} tokens after {position}"), |bencher| {
            bencher.iter(|| {
                let cache = LayerCache {
                    memory: &memory,
                    block_bytes,
                    offset: offsets.next().unwrap(),
                    group: 0,
                };
                attention.run(&mut pool, &chunks, &spec, cache, &queries);
            });
        });
    }
}

fn quantising(criterion: &mut Criterion) {
    let (cpu, mut pool) = machine();
    let tokens = 256;
    let cols = 2048;
    let mut input = Input::new(tokens, cols);
    let mut row = vec![0.0; cols];
    let weights = vec![1.0; cols];
    activations(0, &mut row);
    criterion.bench_function(
        &format!("norm and quantise/{}/{tokens} x {cols}", cpu.name()),
        |bencher| {
            let normalise = |_, out: &mut [f32]| cpu.rms_norm(&row, &weights, 1e-5, out);
            bencher.iter(|| {
                input.fill(
                    (cpu, &mut pool),
                    cols,
                    once(WeightType::Q8_0),
                    0..tokens,
                    normalise,
                )
            });
        },
    );
}

criterion_group!(benches, products, attention, quantising);
criterion_main!(benches);
