//! Every tier against plain f64 arithmetic, and bit for bit against the portable tier.

use std::iter::once;

use half::f16;
use jitllm_container::seeded::random_blocks;
use jitllm_container::{WeightType, layout};
use jitllm_cpu::Cpu;
use jitllm_cpu::attention::{Attention, LayerCache};
use jitllm_cpu::matmul::{Input, Product};
use jitllm_model::{
    Activation, AttentionSpec, BLOCK_TOKENS, Chunk, KvType, Latent, Mask, NO_BLOCK, Rows,
};
use jitllm_sys::pool::Pool;

fn random_rows(rows: usize, cols: usize, seed: u64) -> Vec<Vec<f32>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..rows)
        .map(|_| (0..cols).map(|_| rng.f32() * 4.0 - 2.0).collect())
        .collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(a, b)| f64::from(*a) * f64::from(*b))
        .sum()
}

fn bits(rows: &[Vec<f32>]) -> Vec<u32> {
    rows.iter().flatten().map(|value| value.to_bits()).collect()
}

fn multiply(
    cpu: Cpu,
    threads: usize,
    ty: WeightType,
    weights: &[u8],
    x: &[Vec<f32>],
) -> Vec<Vec<f32>> {
    let cols = x[0].len();
    let rows = weights.len() / ty.row_bytes(cols);
    let mut panels = vec![0; rows.div_ceil(16) * layout::panel_bytes(ty, cols)];
    layout::pack(ty, cols, weights, &mut panels);
    let mut pool = Pool::new(threads).unwrap();
    let mut input = Input::new(x.len(), cols);
    let mut out = Rows::new(x.len(), rows);
    input.fill((cpu, &mut pool), cols, once(ty), x.iter(), |x, row| {
        row.copy_from_slice(x)
    });
    cpu.multiply(
        &mut pool,
        &input,
        &[Product {
            ty,
            panels: &panels,
            offset: 0,
            tokens: 0..x.len(),
            row: 0,
            column: 0,
        }],
        &mut out,
    );
    (0..x.len())
        .map(|token| out.row(token)[..rows].to_vec())
        .collect()
}

fn check_products(
    ty: WeightType,
    weights: &[u8],
    x: &[Vec<f32>],
    results: &[Vec<f32>],
    tolerance: f64,
) {
    let mut row = vec![0.0; x[0].len()];
    for (index, blocks) in weights.chunks(ty.row_bytes(row.len())).enumerate() {
        ty.dequantise(blocks, &mut row);
        for (x, results) in x.iter().zip(results) {
            let spread = (dot(&row, &row) * dot(x, x) / row.len() as f64).sqrt();
            let error = (f64::from(results[index]) - dot(&row, x)).abs();
            assert!(
                error <= tolerance * spread,
                "{ty} row {index}: off by {error} of {spread}"
            );
        }
    }
}

#[test]
fn products_are_right_and_have_the_same_bits_for_every_tier_tile_and_thread_count() {
    for ty in WeightType::ALL {
        let widths = if ty.is_quantised() {
            [1, 3, 19].map(|blocks| blocks * ty.block_len())
        } else {
            [1, 33, 172]
        };
        for (rows, cols) in [1, 83, 40].into_iter().zip(widths) {
            let weights = random_blocks(ty, rows, cols, 1);
            let x = random_rows(130, cols, 2);
            let expected = multiply(Cpu::PORTABLE, 1, ty, &weights, &x);
            check_products(
                ty,
                &weights,
                &x,
                &expected,
                if ty.is_quantised() { 0.04 } else { 1e-5 },
            );
            for cpu in Cpu::available() {
                for tokens in (1..=18).chain([31, 32, 33, 130]) {
                    let results = multiply(cpu, 1 + tokens % 3, ty, &weights, &x[130 - tokens..]);
                    let what = format!("{} {ty}, {rows} x {cols}, {tokens} tokens", cpu.name());
                    assert!(bits(&results) == bits(&expected[130 - tokens..]), "{what}");
                }
            }
        }
    }
}

#[test]
fn the_largest_codes_and_activations_do_not_saturate() {
    for ty in WeightType::ALL.into_iter().filter(|ty| ty.is_quantised()) {
        let mut block = vec![if ty == WeightType::Q8_0 { 0x7f } else { 0xff }; ty.block_bytes()];
        let scales = match ty {
            WeightType::Q2_K => 80..84,
            WeightType::Q3_K => 108..110,
            WeightType::Q6_K => 208..210,
            _ if ty.has_minimum() => 0..4,
            _ => 0..2,
        };
        block[scales].as_chunks_mut().0.fill(f16::ONE.to_le_bytes());
        if ty == WeightType::MXFP4 {
            // Its largest level has the code 7.
            block.fill(0x77);
        }
        let patterns = [
            [1.0, 1.0],
            [-1.0, -1.0],
            [1.0, 0.0],
            [0.0, -1.0],
            [1.0, -1.0],
            [0.0, 0.0],
        ];
        let x: Vec<_> = patterns
            .iter()
            .cycle()
            .take(18)
            .map(|pair| pair.repeat(ty.block_len() / 2))
            .collect();
        for cpu in Cpu::available() {
            check_products(ty, &block, &x, &multiply(cpu, 1, ty, &block, &x), 0.15);
            check_products(ty, &block, &x, &multiply(cpu, 1, ty, &block, &x[..2]), 0.15);
        }
    }
}

#[test]
fn mxfp4_is_right_at_the_width_of_gpt_oss_for_exponents_far_apart() {
    let ty = WeightType::MXFP4;
    let cols = 2880;
    let mut weights = random_blocks(ty, 50, cols, 3);
    for (index, row) in weights.chunks_mut(ty.row_bytes(cols)).enumerate() {
        for (place, block) in row.chunks_mut(ty.block_bytes()).enumerate() {
            block[0] = (20 + 4 * index + place % 3) as u8;
            // This is how a quantiser writes a block of zeros.
            if (index + place) % 7 == 0 {
                block.fill(0);
            }
        }
    }
    let x = random_rows(33, cols, 4);
    let expected = multiply(Cpu::PORTABLE, 1, ty, &weights, &x);
    check_products(ty, &weights, &x, &expected, 0.04);
    for cpu in Cpu::available() {
        for tokens in [1, 2, 3, 7, 8, 9, 16, 33] {
            let results = multiply(cpu, 2, ty, &weights, &x[..tokens]);
            assert!(
                bits(&results) == bits(&expected[..tokens]),
                "{}, {tokens} tokens",
                cpu.name()
            );
        }
    }
}

/// Each row of `tokens` is queries, keys and values. Feeds them `step` at a time.
fn attend(
    cpu: Cpu,
    threads: usize,
    spec: &AttentionSpec,
    tokens: &[Vec<f32>],
    step: usize,
) -> Vec<Vec<f32>> {
    let shape = spec.kv_shape();
    let queries = spec.query_width();
    let keys = spec.key_width();
    let blocks = tokens.len().div_ceil(BLOCK_TOKENS);
    let mut tables = [Vec::from_iter((0..blocks as u32).rev())];
    // The layer is the second of two. NaN is everywhere, so that reading a position too many shows.
    let layer_bytes = shape.host_bytes();
    let mut memory = vec![0xff; blocks * 2 * layer_bytes];
    let mut pool = Pool::new(threads).unwrap();
    let mut rows = Rows::new(step, queries);
    let mut attention = Attention::new(cpu, threads);
    let mut results = Vec::new();
    for tokens in tokens.chunks(step) {
        // Blocks that the window has left must not be touched.
        let first_seen = (results.len() + 1).saturating_sub(spec.window().unwrap_or(usize::MAX));
        tables[0][..first_seen / BLOCK_TOKENS].fill(NO_BLOCK);
        let chunks = [Chunk {
            tile_end: 0,
            position: results.len(),
            len: tokens.len(),
            tables: &tables,
        }];
        for (index, token) in tokens.iter().enumerate() {
            let position = results.len() + index;
            let block = tables[0][position / BLOCK_TOKENS] as usize;
            let layer = &mut memory[(2 * block + 1) * layer_bytes..][..layer_bytes];
            cpu.store_kv(
                shape,
                layer,
                position % BLOCK_TOKENS,
                &token[queries..][..keys],
                &token[queries + keys..],
            );
            rows.row_mut(index)[..queries].copy_from_slice(&token[..queries]);
        }
        let cache = LayerCache {
            memory: &memory,
            block_bytes: 2 * layer_bytes,
            offset: layer_bytes,
            group: 0,
        };
        attention.begin_step();
        attention.run(&mut pool, &chunks, spec, cache, &rows);
        for index in 0..tokens.len() {
            attention.read(
                index,
                None,
                results.push_mut(vec![0.0; spec.result_width()]),
            );
        }
    }
    results
}

fn round_as_cached(kv_type: KvType, head: &mut [f32]) {
    for slab in head.chunks_mut(32) {
        let reach = slab.iter().fold(0.0, |top, value| value.abs().max(top));
        let scale = f16::from_f32(reach / 127.0).to_f32();
        for value in slab {
            *value = match kv_type {
                KvType::F16 => f16::from_f32(*value).to_f32(),
                KvType::Q8_0 => (*value * (1.0 / scale)).round_ties_even() * scale,
            };
        }
    }
}

#[test]
fn cached_values_saturate_and_a_nan_reaches_only_later_tokens() {
    for kv_type in [KvType::F16, KvType::Q8_0] {
        let spec = AttentionSpec {
            kv_type,
            ..AttentionSpec::plain(1, 1, 2)
        };
        let first = |cpu, values: [f32; 2]| {
            let tokens = [values, [f32::NAN, 1.0]].map(|values| [&[0.0; 4], &values[..]].concat());
            let results = attend(cpu, 1, &spec, &tokens, 2);
            assert!(results[1][0].is_nan());
            results[0].clone()
        };
        for cpu in Cpu::available() {
            let largest = kv_type.largest();
            assert_eq!(first(cpu, [f32::INFINITY, -1e9]), [largest, -largest]);
            assert_eq!(first(cpu, [0.0, 1e-20]), [0.0; 2]);
            let small = first(cpu, [1e-5, -1e-5]);
            assert!(small[0] > 7e-6 && small[1] == -small[0], "{small:?}");
        }
    }
}

#[test]
fn attention_is_right_and_has_the_same_bits_for_every_tier_chunking_and_thread_count() {
    for (heads, kv_heads, head_size, window, kv_type) in [
        (3, 1, 64, None, KvType::F16),
        (4, 2, 8, None, KvType::F16),
        (2, 2, 40, None, KvType::F16),
        (3, 1, 8, Some(37), KvType::F16),
        (1, 1, 8, Some(260), KvType::F16),
        (2, 1, 8, Some(1), KvType::F16),
        (3, 1, 64, None, KvType::Q8_0),
        (2, 2, 41, None, KvType::Q8_0),
        (3, 1, 8, Some(37), KvType::Q8_0),
    ] {
        let spec = AttentionSpec {
            kv_type,
            scale: 0.3,
            mask: window.map_or(Mask::Causal, Mask::Window),
            ..AttentionSpec::plain(heads, kv_heads, head_size)
        };
        let mut tokens = random_rows(530, (heads + 2 * kv_heads) * head_size, 3);
        let expected = attend(Cpu::PORTABLE, 1, &spec, &tokens, 530);
        let given = tokens.clone();
        for token in &mut tokens {
            let cached = token[spec.query_width()..].chunks_mut(head_size);
            cached.for_each(|head| round_as_cached(kv_type, head));
        }
        for (position, head) in [0, 1, 31, 32, 255, 256, 529]
            .into_iter()
            .zip((0..heads).cycle())
        {
            let part =
                |token: usize, index: usize| &tokens[token][index * head_size..][..head_size];
            let key = heads + head / (heads / kv_heads);
            let weights: Vec<_> = (0..=position)
                .map(|t| {
                    f64::from(window.is_none_or(|window| position - t < window))
                        * (0.3 * dot(part(position, head), part(t, key))).exp()
                })
                .collect();
            for d in 0..head_size {
                let sum: f64 = weights
                    .iter()
                    .enumerate()
                    .map(|(t, w)| w * f64::from(part(t, key + kv_heads)[d]))
                    .sum();
                let error = sum / weights.iter().sum::<f64>()
                    - f64::from(expected[position][head * head_size + d]);
                assert!(
                    error.abs() < 2e-5,
                    "position {position}, head {head}: off by {error}"
                );
            }
        }
        for cpu in Cpu::available() {
            for (threads, step) in [(1, 1), (2, 1), (2, 3), (3, 7), (2, 100)] {
                let results = attend(cpu, threads, &spec, &given, step);
                assert!(
                    bits(&results) == bits(&expected),
                    "{}, {threads} threads, {step} at a time",
                    cpu.name()
                );
            }
        }
    }
}

#[test]
fn latent_attention_is_plain_attention_whose_values_are_its_keys() {
    for (heads, kv_rank, rope_size, kv_type) in [
        (5, 512, 64, KvType::F16),
        (3, 21, 6, KvType::F16),
        (13, 40, 18, KvType::F16),
        (2, 512, 64, KvType::Q8_0),
        (13, 40, 18, KvType::Q8_0),
    ] {
        let latent = Latent {
            query_rank: None,
            kv_rank,
            rope_size,
            value_size: 8,
        };
        let spec = AttentionSpec {
            latent: Some(latent),
            kv_type,
            ..AttentionSpec::plain(heads, 1, 100)
        };
        let size = spec.kv_shape().head_size;
        let plain = AttentionSpec {
            scale: spec.scale,
            kv_type,
            ..AttentionSpec::plain(heads, 1, size)
        };
        assert!(spec.kv_shape().host_bytes() <= BLOCK_TOKENS * 2 * size.next_multiple_of(32));
        let mut tokens = random_rows(270, (heads + 1) * size, 3);
        for token in &mut tokens {
            token.extend_from_within(heads * size..);
        }
        let found = attend(Cpu::PORTABLE, 1, &spec, &tokens, 270);
        for (found, expected) in found
            .iter()
            .zip(attend(Cpu::PORTABLE, 1, &plain, &tokens, 270))
        {
            let expected = expected.chunks(size).flat_map(|head| &head[..kv_rank]);
            assert!(
                found
                    .iter()
                    .zip(expected)
                    .all(|(a, b)| (a - b).abs() < 1e-4)
            );
        }
        for cpu in Cpu::available() {
            for (threads, step) in [(2, 1), (3, 7)] {
                let results = attend(cpu, threads, &spec, &tokens, step);
                assert!(
                    bits(&results) == bits(&found),
                    "{}, {step} at a time",
                    cpu.name()
                );
            }
        }
    }
}

/// With two threads and 90 query rows, a wave has 17 spans.
#[test]
fn a_context_of_several_waves_has_the_bits_of_one() {
    let cpu = Cpu::select().unwrap();
    for mask in [Mask::Causal, Mask::Window(4500)] {
        let spec = AttentionSpec {
            mask,
            ..AttentionSpec::plain(3, 1, 4)
        };
        let tokens = random_rows(9000, 5 * 4, 3);
        let in_waves = attend(cpu, 2, &spec, &tokens, 30);
        assert!(bits(&in_waves) == bits(&attend(cpu, 1, &spec, &tokens, 500)));
    }
}

#[test]
fn row_kernels_are_right_and_have_the_same_bits_on_every_tier() {
    for len in [2, 16, 38, 172] {
        let [a, b] = &random_rows(2, len, 4)[..] else {
            unreachable!()
        };
        let compute = |cpu: Cpu| {
            let mut out = vec![a.clone(); 4];
            cpu.rms_norm(a, b, 1e-5, &mut out[0]);
            cpu.activate(Activation::Silu, a, Some(b), &mut out[1]);
            cpu.add_scaled(&mut out[2], b, 0.5);
            let top = cpu.max_finite(a);
            let total = cpu.exp_sum(a, top, 5.0, &mut out[3]);
            out.push(vec![top, total]);
            out
        };
        let out = compute(Cpu::PORTABLE);
        let rms = (dot(a, a) as f32 / len as f32 + 1e-5).sqrt();
        let top = a.iter().copied().fold(f32::MIN, f32::max);
        for i in 0..len {
            let expected = [
                a[i] / rms * b[i],
                a[i] / (1.0 + (-a[i]).exp()) * b[i],
                a[i] + 0.5 * b[i],
                ((a[i] - top) * 5.0).exp(),
            ];
            for (kernel, expected) in expected.into_iter().enumerate() {
                assert!(
                    (out[kernel][i] - expected).abs() <= 2e-6 * expected.abs(),
                    "kernel {kernel}, value {i} of {len}"
                );
            }
        }
        assert!((out[4][1] / out[3].iter().sum::<f32>() - 1.0).abs() < 1e-5);
        for cpu in Cpu::available() {
            assert!(bits(&compute(cpu)) == bits(&out), "{}", cpu.name());
            assert!(
                cpu.max_finite(&[a.clone(), vec![f32::NAN, 0.0]].concat())
                    .is_nan()
            );
        }
    }
}

#[test]
fn both_gelus_give_their_known_values_on_every_tier() {
    let x = [-100.0, -3.0, -1.0, 0.0, 0.5, 2.0, 100.0];
    let known = [
        (
            Activation::Gelu,
            [
                0.0,
                -0.004_049_7,
                -0.158_655_3,
                0.0,
                0.345_731_2,
                1.954_499_7,
                100.0,
            ],
        ),
        (
            Activation::GeluTanh,
            [
                0.0,
                -0.003_637_4,
                -0.158_808,
                0.0,
                0.345_714,
                1.954_597_7,
                100.0,
            ],
        ),
    ];
    for (activation, expected) in known {
        for cpu in Cpu::available() {
            let mut out = [0.0; 7];
            cpu.activate(activation, &x, None, &mut out);
            assert!(
                out.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6),
                "{activation:?}: {out:?}"
            );
        }
    }
}
