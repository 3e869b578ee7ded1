use jitllm_container::Experts;
use jitllm_container::names::*;
use jitllm_cpu::attention::{Attention, Chunk, KvShape, PAGE_TOKENS};
use jitllm_cpu::{Cpu, Rows};
use jitllm_sys::pool::Pool;

use super::*;
use crate::{Capacity, Counts, Footprint, Pick, Stage, Step};

const CAPACITY: Capacity = Capacity {
    tokens: 150,
    context: 4096,
};
const PAGES: usize = 16;

/// The first block, from the CPU's kernels and exact products.
struct Reference<'a> {
    spec: &'a ModelSpec,
    weights: &'a Weights,
    shape: KvShape,
    cache: Vec<u8>,
}

impl Reference<'_> {
    fn run(&mut self, chunks: &[Chunk], rope: &Rows, x: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let Self {
            spec,
            weights,
            shape,
            ..
        } = &*self;
        let cpu = Cpu::PORTABLE;
        let name = |part| in_layer(0, part);
        let spec = *spec;
        let weights = *weights;
        let shape = *shape;
        let width = spec.heads * spec.head_size;
        let places = chunks.iter().flat_map(|chunk| {
            (chunk.position..chunk.position + chunk.len).map(|at| (chunk.pages, at))
        });
        let mut queries = Rows::new(x.len(), width);
        for (token, (pages, position)) in places.enumerate() {
            let input = weights.norm(&name(ATTN_NORM), &x[token]);
            let [mut q, mut k, v] =
                [ATTN_Q, ATTN_K, ATTN_V].map(|part| weights.times(&name(part), &input));
            let (cos, sin) = rope.row(token)[..2 * spec.rope.dims].split_at(spec.rope.dims);
            for heads in [&mut q, &mut k] {
                cpu.rotate(
                    heads,
                    spec.head_size,
                    cos,
                    sin,
                    spec.rope.pairing == RopePairing::Adjacent,
                );
            }
            queries.row_mut(token)[..width].copy_from_slice(&q);
            let page =
                &mut self.cache[pages[position / PAGE_TOKENS] as usize * shape.page_bytes()..];
            cpu.store_kv(shape, page, position % PAGE_TOKENS, &k, &v);
        }
        let mut attention = Attention::new(cpu, shape, spec.heads, spec.scales.attention, 1);
        attention.plan(chunks);
        attention.run(
            &mut Pool::new(1).unwrap(),
            chunks,
            &self.cache,
            (0, None),
            &queries,
        );
        let finish = |(token, x): (usize, &Vec<f32>)| {
            let mut x = x.clone();
            let mut heads = vec![0.0; width];
            attention.read(token, &mut heads);
            cpu.add_scaled(
                &mut x,
                &weights.times(&name(ATTN_OUTPUT), &heads),
                spec.scales.residual,
            );
            self.feed_forward(&mut x);
            x
        };
        x.iter().enumerate().map(finish).collect()
    }

    fn feed_forward(&self, x: &mut [f32]) {
        let Self { spec, weights, .. } = self;
        let cpu = Cpu::PORTABLE;
        let input = weights.norm(&in_layer(0, FFN_NORM), x);
        let mut add = |name: &dyn Fn(&str) -> String, share: f32| {
            let mut hidden = vec![0.0; spec.ffn_width];
            cpu.activate(
                Default::default(),
                &weights.times(&name(FFN_GATE), &input),
                Some(&weights.times(&name(FFN_UP), &input)),
                &mut hidden,
            );
            cpu.add_scaled(
                x,
                &weights.times(&name(FFN_DOWN), &hidden),
                share * spec.scales.residual,
            );
        };
        let Some(experts) = spec.experts else {
            return add(&|part| in_layer(0, part), 1.0);
        };
        let mut scores: Vec<_> = weights
            .times(&in_layer(0, FFN_ROUTER), &input)
            .into_iter()
            .map(f32::exp)
            .enumerate()
            .collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let total: f32 = scores[..experts.used].iter().map(|(_, score)| score).sum();
        scores[..experts.used]
            .iter()
            .for_each(|(expert, score)| add(&|part| in_expert(0, *expert, part), score / total));
    }
}

fn rope_table(spec: &ModelSpec, tokens: usize) -> Rows {
    let dims = spec.rope.dims;
    let mut table = Rows::new(tokens, 2 * spec.rope.dims);
    for (token, row) in table.first_mut(tokens).enumerate() {
        for (pair, angle) in random(dims / 2, token as u64).into_iter().enumerate() {
            let [a, b] = if spec.rope.pairing == RopePairing::Adjacent {
                [2 * pair, 2 * pair + 1]
            } else {
                [pair, pair + dims / 2]
            };
            row[a] = angle.cos();
            row[b] = angle.cos();
            row[dims + a] = -angle.sin();
            row[dims + b] = angle.sin();
        }
    }
    table
}

fn check(
    spec: &ModelSpec,
    types: &[WeightType],
    features: Features,
    binding_bytes: u64,
    tolerance: f32,
) {
    let weights = Weights::new(spec, types);
    let mut device = open(features);
    device.adapter.binding_bytes = binding_bytes;
    let mut stage = Stage::on(device, spec, CAPACITY).unwrap();
    stage
        .load(&weights, 0..1)
        .and_then(|()| stage.grow_pool(PAGES - 4))
        .unwrap();
    let shape = KvShape {
        layers: 1,
        kv_heads: spec.kv_heads,
        head_size: spec.head_size,
    };
    // NaN everywhere, so that reading a slot too many shows.
    let mut reference = Reference {
        spec,
        weights: &weights,
        shape,
        cache: vec![0xff; PAGES * shape.page_bytes()],
    };
    (0..PAGES as u32 - 4).for_each(|page| {
        stage
            .write_page(page, &reference.cache[..shape.page_bytes()])
            .unwrap()
    });

    let long = [11, 3, 9, 0, 5, 7, 1, 8, 2, 10];
    let short = [6, 4];
    let twin = [6, 15];
    let chunk = |pages, position, len| Chunk {
        position,
        len,
        pages,
    };
    let steps: [&[Chunk]; 6] = [
        &[chunk(&long[..], 0, 149), chunk(&short, 0, 1)],
        &[chunk(&short, 1, 35), chunk(&long, 149, 106)],
        &[chunk(&long, 255, 6)],
        &[
            chunk(&long, 261, 1),
            chunk(&short, 36, 1),
            chunk(&twin, 34, 1),
        ],
        &[chunk(&long, 262, 1)],
        &[chunk(&long, 263, 13)],
    ];
    for (number, chunks) in steps.into_iter().enumerate() {
        let range = |page: usize| page * shape.page_bytes()..(page + 1) * shape.page_bytes();
        if number == 3 {
            // A page that is copied, one that goes through the host, and a pool that has grown.
            stage.grow_pool(PAGES).unwrap();
            stage.copy_page(4, 15);
            reference.cache.copy_within(range(4), range(15).start);
            let mut page = vec![0; shape.page_bytes()];
            stage
                .read_page(3, &mut page)
                .and_then(|()| stage.write_page(9, &reference.cache[range(9)]))
                .unwrap();
            reference.cache[range(3)].copy_from_slice(&page);
        }
        let tokens = chunks.iter().map(|chunk| chunk.len).sum();
        let x: Vec<_> = (0..tokens)
            .map(|token| random(spec.width, (1000 * number + token) as u64))
            .collect();
        let mut stream = Rows::new(tokens, spec.width);
        let rope = rope_table(spec, tokens);
        stream
            .first_mut(tokens)
            .zip(&x)
            .for_each(|(row, x)| row[..x.len()].copy_from_slice(x));
        stage
            .run(
                &Step {
                    chunks,
                    rope: &rope,
                    outputs: &[],
                    picks: &[],
                },
                &mut stream,
                &mut Rows::new(0, 0),
            )
            .unwrap();
        for (token, expected) in reference.run(chunks, &rope, &x).iter().enumerate() {
            let error = error(stream.row(token), expected);
            assert!(
                error < tolerance,
                "{features:?}, step {number}, token {token}: {error}"
            );
        }
    }
}

#[test]
fn blocks_match_at_awkward_sizes() {
    let mut partly = spec(70, 172, [6, 2, 10]);
    partly.rope.dims = 6;
    partly.rope.pairing = RopePairing::Halves;
    check(
        &partly,
        &[WeightType::F32, WeightType::BF16],
        FEATURES[0],
        1 << 20,
        2e-3,
    );
    check(
        &spec(33, 17, [18, 1, 72]),
        &[WeightType::F16],
        FEATURES[1],
        1 << 20,
        1e-2,
    );
    check(
        &spec(96, 64, [2, 2, 272]),
        &[WeightType::Q8_0, WeightType::F32],
        FEATURES[2],
        1 << 20,
        0.1,
    );
}

#[test]
fn experts_are_routed_as_on_the_cpu() {
    let with_experts = |spec, count, used| ModelSpec {
        experts: Some(Experts { count, used }),
        ..spec
    };
    // The limits cut within an expert, and between groups of them. Routers are exact, so that no rank can flip.
    check(
        &with_experts(spec(40, 50, [2, 1, 8]), 5, 2),
        &[WeightType::F32, WeightType::BF16],
        FEATURES[0],
        6000,
        2e-3,
    );
    check(
        &with_experts(spec(33, 20, [2, 1, 8]), 70, 3),
        &[WeightType::F32],
        FEATURES[1],
        200_000,
        2e-3,
    );
    check(
        &with_experts(spec(64, 96, [2, 1, 16]), 3, 3),
        &[WeightType::Q4_0],
        FEATURES[3],
        1 << 20,
        0.1,
    );
}

#[test]
fn a_warm_step_allocates_nothing_and_submits_and_reads_once() {
    let spec = ModelSpec {
        experts: Some(Experts { count: 4, used: 2 }),
        ..spec(40, 50, [2, 1, 8])
    };
    let weights = Weights::new(&spec, &[WeightType::F32]);
    let mut stage = Stage::on(open(FEATURES[1]), &spec, CAPACITY).unwrap();
    stage
        .load(&weights, 0..2)
        .and_then(|()| stage.grow_pool(PAGES))
        .and_then(|()| stage.warm_up())
        .unwrap();

    let bytes = |wanted: &dyn Fn(&Tensor) -> bool| {
        weights
            .tensors
            .values()
            .map(|(tensor, _)| tensor)
            .filter(|t| wanted(t))
            .map(|t| t.bytes().next_multiple_of(128))
            .sum()
    };
    let blocks = [0, 1].map(|layer| bytes(&|tensor| tensor.plan.group.layer() == Some(layer)));
    let head = bytes(&|tensor| tensor.plan.name.starts_with("output"));
    let foreseen = Footprint::with_weights(&spec, CAPACITY, blocks.into(), head).bytes(0..2, PAGES);
    assert!(
        (foreseen * 98 / 100..=foreseen).contains(&stage.allocated_bytes()),
        "{foreseen}"
    );

    for tokens in [1, 3, 8, 20, 150, 1] {
        let before = stage.counts();
        let outputs = (0..tokens).collect::<Vec<_>>();
        let chunks = [Chunk {
            position: 0,
            len: tokens,
            pages: &[4, 3, 2, 1, 0],
        }];
        let picks = vec![Pick::GREEDY; tokens];
        stage.copy_page(0, 9);
        let step = Step {
            chunks: &chunks,
            rope: &rope_table(&spec, tokens),
            outputs: &outputs,
            picks: &picks,
        };
        assert!(
            stage
                .run(&step, &mut Rows::new(tokens, 40), &mut Rows::new(0, 0))
                .unwrap()
                .iter()
                .all(|picked| picked.len() == 1)
        );
        let Counts {
            submissions,
            read_backs,
            read_back_bytes,
            allocations,
        } = stage.counts();
        assert_eq!(
            [
                submissions - before.submissions,
                read_backs - before.read_backs,
                allocations - before.allocations
            ],
            [1, 1, 0]
        );
        assert!(read_back_bytes - before.read_back_bytes <= 200 * tokens as u64);
    }
}
