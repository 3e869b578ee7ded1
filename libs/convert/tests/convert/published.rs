//! Conversions of weights that are published in a type that is not stored: FP8 and the IQ types.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use jitllm_container::WeightType;
use jitllm_convert::{HubSettings, Progress, Quant, convert, convert_with};
use jitllm_testkit::{MockHub, TinyModel};
use serde_json::{Map, Value, json};

use crate::support::{Scratch, edit_header, patch, shard, small, unpack};

const BLOCK: [usize; 2] = [24, 48];
const DOWN: &str = "model.layers.0.mlp.down_proj.weight";

/// What a conversion has told its caller, in order.
#[derive(Default)]
struct Told(Mutex<Vec<String>>);

impl Progress for Told {
    fn start(&self, what: &str, _: u64) {
        self.0.lock().unwrap().push(what.into());
    }

    fn advance(&self, _: u64) {}

    fn notice(&self, line: &str) {
        self.0.lock().unwrap().push(format!("note: {line}"));
    }
}

fn told(scratch: &Scratch, source: &str, quant: Option<Quant>, hub: &HubSettings) -> Vec<String> {
    let told = Told::default();
    convert_with(source, &scratch.destination(), quant, &told, hub).unwrap();
    told.0.into_inner().unwrap()
}

fn told_locally(scratch: &Scratch, source: &Path, quant: Option<Quant>) -> Vec<String> {
    let told = Told::default();
    convert(
        source.to_str().unwrap(),
        &scratch.destination(),
        quant,
        &told,
    )
    .unwrap();
    told.0.into_inner().unwrap()
}

fn decode(ty: WeightType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
    ty.dequantise(bytes, &mut values);
    values
}

fn change_in_percent(before: &[f32], after: &[f32]) -> f32 {
    assert_eq!(before.len(), after.len());
    let change: f32 = before.iter().zip(after).map(|(a, b)| (a - b).powi(2)).sum();
    100.0 * (change / before.iter().map(|a| a * a).sum::<f32>()).sqrt()
}

/// The change that a notice announces.
fn announced_percent(line: &str) -> f32 {
    line.rsplit(' ')
        .next()
        .unwrap()
        .trim_end_matches('%')
        .parse()
        .unwrap()
}

#[derive(Default)]
struct Safetensors {
    header: Map<String, Value>,
    data: Vec<u8>,
}

impl Safetensors {
    fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let (len, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let mut header: Map<_, _> = serde_json::from_slice(header).unwrap();
        header.remove("__metadata__");
        Self {
            header,
            data: data.into(),
        }
    }

    /// Each tensor's name, shape and bytes.
    fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>, &[u8])> {
        self.header.iter().map(|(name, entry)| {
            let numbers =
                |key| serde_json::from_value::<Vec<usize>>(entry.get(key).unwrap().clone());
            let offsets = numbers("data_offsets").unwrap();
            (
                &**name,
                numbers("shape").unwrap(),
                &self.data[offsets[0]..offsets[1]],
            )
        })
    }

    fn add(&mut self, name: &str, dtype: &str, shape: &[usize], bytes: &[u8]) {
        let offsets = [self.data.len(), self.data.len() + bytes.len()];
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        self.header.insert(name.into(), entry);
        self.data.extend(bytes);
    }

    fn write(&self, path: &Path) {
        let header = serde_json::to_vec(&self.header).unwrap();
        let len = (header.len() as u64).to_le_bytes();
        fs::write(path, [&len[..], &header, &self.data].concat()).unwrap();
    }
}

fn f32_bytes(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

/// Random E4M3 codes between 1 and 16 in size, their scales for each `BLOCK`, and their values.
fn draw_fp8(shape: &[usize], rng: &mut fastrand::Rng) -> (Vec<u8>, Vec<usize>, Vec<f32>, Vec<f32>) {
    let (stack, &[rows, cols]) = shape.split_last_chunk().unwrap();
    let down = rows.div_ceil(BLOCK[0]);
    let across = cols.div_ceil(BLOCK[1]);
    let scale_shape = [stack, &[down, across]].concat();
    let scales: Vec<_> = (0..scale_shape.iter().product())
        .map(|_: usize| 0.01 + rng.f32() / 50.0)
        .collect();
    let (codes, values) = (0..shape.iter().product())
        .map(|index: usize| {
            let block_row = index / (rows * cols) * down + index / cols % rows / BLOCK[0];
            let scale = scales[block_row * across + index % cols / BLOCK[1]];
            let sign = rng.u8(..2);
            let power = rng.u8(..4);
            let eighths = rng.u8(..8);
            let size = f32::from((8 + eighths) << power) / 8.0;
            let value = size * scale * (1.0 - 2.0 * f32::from(sign));
            (sign << 7 | (7 + power) << 3 | eighths, value)
        })
        .unzip();
    (codes, scale_shape, scales, values)
}

/// A checkpoint whose layers' matrices are FP8, and one with the same values as F32.
fn fp8_and_floats(scratch: &Scratch, model: &TinyModel) -> [PathBuf; 2] {
    let folders = ["fp8", "floats"].map(|name| scratch.path(name));
    folders
        .iter()
        .for_each(|folder| model.write_checkpoint(folder));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut fp8 = Safetensors::default();
    let mut floats = Safetensors::default();
    for (name, shape, bytes) in Safetensors::read(&folders[0].join("model.safetensors")).tensors() {
        if name.contains("_proj") || name.contains("_linear") {
            let (codes, scale_shape, scales, values) = draw_fp8(&shape, &mut rng);
            fp8.add(name, "F8_E4M3", &shape, &codes);
            fp8.add(
                &format!("{name}_scale_inv"),
                "F32",
                &scale_shape,
                &f32_bytes(&scales),
            );
            fp8.add(
                &name.replace(".weight", ".activation_scale"),
                "F32",
                &[],
                &[0; 4],
            );
            floats.add(name, "F32", &shape, &f32_bytes(&values));
        } else {
            fp8.add(name, "F32", &shape, bytes);
            floats.add(name, "F32", &shape, bytes);
        }
    }
    fp8.write(&folders[0].join("model.safetensors"));
    floats.write(&folders[1].join("model.safetensors"));
    quantised_with(
        &folders[0],
        json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}),
    );
    folders
}

fn quantised_with(folder: &Path, settings: Value) {
    patch(
        &folder.join("config.json"),
        json!({"quantization_config": settings}),
    );
}

fn compressed_tensors(weights: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
}

#[test]
fn an_fp8_checkpoint_converts_as_its_values_do() {
    let mixture = TinyModel {
        experts: Some((3, 2)),
        ffn_width: 96,
        ..small()
    };
    for model in [
        TinyModel {
            ffn_width: 160,
            ..small()
        },
        mixture,
    ] {
        let scratch = Scratch::new();
        let [fp8, floats] = fp8_and_floats(&scratch, &model);
        for quant in [Quant::F16, Quant::Q8_0, Quant::Q4_K] {
            let [found, expected] = [&fp8, &floats].map(|folder| {
                scratch.try_convert(folder, Some(quant)).unwrap();
                unpack(&scratch.output())
            });
            assert!(found == expected, "{quant}");
        }
    }
}

#[test]
fn fp8_becomes_q8_0_where_that_fits_and_says_so_first() {
    let scratch = Scratch::new();
    let [fp8, floats] = fp8_and_floats(&scratch, &small());
    assert_eq!(
        told_locally(&scratch, &floats, Some(Quant::Q8_0)),
        ["converting"]
    );
    let exact = unpack(&scratch.convert(&floats));
    let lines = told_locally(&scratch, &fp8, None);
    assert_eq!(
        lines,
        [
            "note: fp8 weights become f16: they go from 21.50 KiB to 43.00 KiB, and their values change by about 0.02%",
            "note: fp8 weights become q8_0: they go from 67.00 KiB to 71.19 KiB, and their values change by about 0.5%",
            "note: all weights together go from 345.75 KiB to about 371.44 KiB",
            "converting",
        ]
    );
    let stored = unpack(&scratch.output());
    assert_eq!(stored["token_embd.weight"], exact["token_embd.weight"]);
    for (name, ty, line) in [
        ("blk.1.ffn_down.weight", WeightType::F16, &lines[0]),
        ("blk.1.ffn_up.weight", WeightType::Q8_0, &lines[1]),
    ] {
        assert_eq!(stored[name].0, ty);
        let change = change_in_percent(
            &decode(WeightType::F32, &exact[name].1),
            &decode(ty, &stored[name].1),
        );
        assert!(
            (0.7..1.3).contains(&(change / announced_percent(line))),
            "{ty}: {change}"
        );
    }
}

#[test]
fn scales_may_be_in_another_shard_and_have_the_names_of_compressed_tensors() {
    let scratch = Scratch::new();
    let [fp8, _] = fp8_and_floats(&scratch, &small());
    let expected = scratch.convert(&fp8).digest();
    let whole = fp8.join("model.safetensors");
    let mut weight_map = Map::new();
    for (file, has_scales) in [("weights.safetensors", false), ("scales.safetensors", true)] {
        edit_header(&whole, &fp8.join(file), |header| {
            *header = std::mem::take(header)
                .into_iter()
                .filter(|(name, _)| name.contains("_scale") == has_scales)
                .map(|(name, entry)| {
                    (
                        name.replace("_inv", "").replace("activation", "input"),
                        entry,
                    )
                })
                .collect();
            weight_map.extend(header.keys().map(|name| (name.clone(), file.into())));
        });
    }
    fs::remove_file(whole).unwrap();
    patch(
        &fp8.join("model.safetensors.index.json"),
        json!({"weight_map": weight_map}),
    );
    let weights =
        json!({"type": "float", "num_bits": 8, "block_structure": BLOCK, "group_size": null});
    quantised_with(&fp8, compressed_tensors(weights));
    assert_eq!(scratch.convert(&fp8).digest(), expected);
}

#[test]
fn other_methods_are_refused_by_name() {
    let scratch = Scratch::new();
    let [fp8, _] = fp8_and_floats(&scratch, &small());
    for (settings, cause) in [
        (json!({"quant_method": "gptq"}), r#"the method "gptq""#),
        (json!({"load_in_4bit": true}), "no quant_method"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (
            json!({"quant_method": "fp8", "weight_block_size": [0, 1]}),
            "block size of 0",
        ),
        (json!({"quant_method": "fp8"}), "does not fit weights"),
        (
            compressed_tensors(json!({"type": "int", "num_bits": 8})),
            r#"8-bit "int" weights"#,
        ),
        (
            compressed_tensors(json!({"type": "float", "num_bits": 4})),
            r#"4-bit "float" weights"#,
        ),
        (
            compressed_tensors(json!({"type": "float", "num_bits": 8, "symmetric": false})),
            "zero points",
        ),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}),
            "transform_config",
        ),
        (
            json!({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}),
            "sparse-bitmask",
        ),
    ] {
        quantised_with(&fp8, settings);
        scratch.assert_refused(&fp8, cause);
    }
}

#[test]
fn fp8_weights_that_do_not_match_their_scales_are_refused() {
    let scratch = Scratch::new();
    let scales = format!("{DOWN}_scale_inv");
    for (name, key, value, cause) in [
        (&*scales, "shape", json!([4, 3]), "does not fit weights"),
        (&*scales, "shape", json!([1]), "does not match its shape"),
        (&*scales, "dtype", json!("I32"), "I32"),
        (DOWN, "shape", json!([u64::MAX, 2]), "impossible shape"),
        (DOWN, "shape", json!(vec![1; 9]), "9 dimensions"),
        (DOWN, "shape", json!("wide"), "is not understood"),
        (DOWN, "dtype", json!("F8_E5M2"), "F8_E5M2"),
    ] {
        let [fp8, _] = fp8_and_floats(&scratch, &small());
        let weights = fp8.join("model.safetensors");
        edit_header(&weights, &weights, |header| header[name][key] = value);
        scratch.assert_refused(&fp8, cause);
    }
}

#[test]
fn mxfp4_codes_and_scales_convert_as_their_gguf_does() {
    let scratch = Scratch::new();
    let floats = TinyModel {
        experts: Some((3, 2)),
        ffn_width: 96,
        ..small()
    };
    let gguf = TinyModel {
        weights: WeightType::MXFP4,
        ..floats.clone()
    }
    .gguf();
    let folder = scratch.checkpoint(&floats);
    let path = folder.join("model.safetensors");
    let mut file = Safetensors::read(&path);
    let source = gguf
        .tensors
        .iter()
        .find(|tensor| tensor.name == "blk.1.ffn_down_exps.weight");
    let blocks = source.unwrap().bytes.chunks(17);
    let exponents: Vec<_> = blocks.clone().map(|block| block[0]).collect();
    let neighbours = |block: &[u8]| -> [u8; 16] {
        let code = |index: usize| block[1 + index % 16] >> (index / 16 * 4) & 15;
        std::array::from_fn(|index| code(2 * index) | code(2 * index + 1) << 4)
    };
    let codes: Vec<_> = blocks.flat_map(neighbours).collect();
    let name = "model.layers.1.mlp.experts.down_proj";
    file.header
        .remove("model.layers.1.block_sparse_moe.output_linear.weight")
        .unwrap();
    file.add(&format!("{name}_blocks"), "U8", &[3, 64, 3, 16], &codes);
    quantised_with(&folder, json!({"quant_method": "mxfp4"}));
    file.write(&path);
    scratch.assert_refused(&folder, "has no tensor of scales");
    file.add(&format!("{name}_scales"), "U8", &[3, 3, 64], &exponents);
    file.write(&path);
    scratch.assert_refused(&folder, "does not fit weights");
    file.add(&format!("{name}_scales"), "U8", &[3, 64, 3], &exponents);
    file.write(&path);

    assert_eq!(told_locally(&scratch, &folder, None), ["converting"]);
    let found = unpack(&scratch.output());
    let expected = unpack(&scratch.convert(&scratch.gguf(&gguf)));
    for name in (0..3).map(|expert| format!("blk.1.ffn_down.{expert}.weight")) {
        assert!(found[&name].0 == WeightType::MXFP4 && found[&name] == expected[&name]);
    }

    scratch.try_convert(&folder, Some(Quant::Q8_0)).unwrap();
    let mixed = unpack(&scratch.output());
    assert!(mixed["blk.1.ffn_down.2.weight"] == expected["blk.1.ffn_down.2.weight"]);
    assert_eq!(mixed["blk.1.attn_q.weight"].0, WeightType::Q8_0);
}

/// Each type's name, its number in GGUF, the bytes of its block, and the type that it becomes.
const IQ_TYPES: [(&str, u8, usize, WeightType); 7] = [
    ("iq1_s", 19, 50, WeightType::Q2_K),
    ("iq1_m", 29, 56, WeightType::Q4_K),
    ("iq2_xxs", 16, 66, WeightType::Q4_K),
    ("iq2_xs", 17, 74, WeightType::Q4_K),
    ("iq2_s", 22, 82, WeightType::Q4_K),
    ("iq3_xxs", 18, 98, WeightType::Q4_K),
    ("iq3_s", 21, 110, WeightType::Q4_K),
];

/// Writes a GGUF whose embedding repeats `blocks`, which are of the type with this number.
fn write_iq_gguf(path: &Path, number: u8, blocks: &[u8]) {
    let model = TinyModel {
        layers: 1,
        width: 256,
        ffn_width: 1024,
        ..small()
    };
    let mut gguf = model.gguf();
    let embedding = &mut gguf.tensors[0];
    embedding.bytes = blocks.repeat(512 / 8);
    let name = embedding.name.clone();
    let mut bytes = gguf.to_bytes();
    let name_at = bytes
        .windows(name.len())
        .position(|bytes| bytes == name.as_bytes());
    // The count of dimensions and two sizes come between the name and the type.
    bytes[name_at.unwrap() + name.len() + 20] = number;
    fs::write(path, bytes).unwrap();
}

/// The eight blocks that ggml quantised, and the values that the `gguf` package gives them.
fn recorded_iq(name: &str, block_bytes: usize) -> (Vec<u8>, Vec<f32>) {
    let bytes = fs::read(format!(
        "{}/tests/recorded/{name}.bin",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap();
    let (blocks, values) = bytes.split_at(12 * block_bytes);
    (
        blocks[4 * block_bytes..].into(),
        decode(WeightType::F32, values).split_off(4 * 256),
    )
}

#[test]
fn iq_weights_change_by_as_much_as_is_announced() {
    let scratch = Scratch::new();
    let path = scratch.path("iq.gguf");
    for (name, number, block_bytes, stored) in IQ_TYPES {
        let (blocks, values) = recorded_iq(name, block_bytes);
        write_iq_gguf(&path, number, &blocks);
        let lines = told_locally(&scratch, &path, None);
        let [before, after] = [block_bytes, stored.block_bytes()].map(|bytes| bytes / 2);
        let start = format!(
            "note: {name} weights become {stored}: they go from {before}.00 KiB to {after}.00 KiB"
        );
        assert!(
            lines[0].starts_with(&start) && lines[2] == "converting",
            "{lines:?}"
        );

        let (ty, bytes) = &unpack(&scratch.output())["token_embd.weight"];
        assert_eq!(*ty, stored);
        let change = change_in_percent(&values.repeat(512 / 8), &decode(stored, bytes));

        assert!(
            (0.9..1.15).contains(&(change / announced_percent(&lines[0]))),
            "{name}: {change}"
        );

        let refusal = scratch
            .try_convert(&path, Some(Quant::Q8_0))
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(&format!("already {name}")), "{refusal}");
    }
}

#[test]
fn an_iq_block_whose_scale_is_not_finite_is_refused() {
    let scratch = Scratch::new();
    let path = scratch.path("iq.gguf");
    for (_, number, block_bytes, _) in IQ_TYPES {
        write_iq_gguf(&path, number, &vec![0xff; 8 * block_bytes]);
        scratch.assert_refused(&path, "impossible scale");
    }
}

#[test]
fn a_download_gives_its_notices_once_and_before_it_fetches_the_weights() {
    let scratch = Scratch::new();
    // Each file is larger than the part that is fetched for its header.
    let [fp8, _] = fp8_and_floats(
        &scratch,
        &TinyModel {
            width: 256,
            ffn_width: 2048,
            ..small()
        },
    );
    shard(&fp8);
    write_iq_gguf(&fp8.join("iq.gguf"), 21, &recorded_iq("iq3_s", 110).0);
    let hub = MockHub::serve("acme/tiny", &fp8);
    let settings = HubSettings::new(hub.endpoint());
    for (source, local, last_file, quant) in [
        ("acme/tiny", fp8.clone(), "second.safetensors", None),
        (
            "acme/tiny",
            fp8.clone(),
            "second.safetensors",
            Some(Quant::Q8_0),
        ),
        ("acme/tiny/iq.gguf", fp8.join("iq.gguf"), "iq.gguf", None),
    ] {
        let expected = told_locally(&scratch, &local, quant);
        let weights = unpack(&scratch.output());
        let lines = told(&scratch, source, quant, &settings);
        let is_notice = |line: &&String| line.starts_with("note: ");
        assert!(
            lines.iter().filter(is_notice).eq(&expected[..2]),
            "{lines:?}"
        );
        let rest = lines
            .iter()
            .rposition(|line| *line == format!("downloading {last_file}"));
        assert_eq!(
            lines[rest.unwrap()..].iter().find(is_notice),
            None,
            "{lines:?}"
        );
        assert!(unpack(&scratch.output()) == weights);
    }
}

#[test]
fn a_shard_may_list_200_000_tensors() {
    let scratch = Scratch::new();
    let [fp8, _] = fp8_and_floats(&scratch, &small());
    let expected = scratch.convert(&fp8).digest();
    let path = fp8.join("model.safetensors");
    let mut file = Safetensors::read(&path);
    for expert in 0..200_000 {
        file.add(
            &format!("model.layers.0.mlp.experts.{expert}.input_scale"),
            "F32",
            &[],
            &[0; 4],
        );
    }
    file.write(&fp8.join("only.safetensors"));
    fs::remove_file(path).unwrap();
    let weight_map: Map<_, _> = file
        .header
        .keys()
        .map(|name| (name.clone(), "only.safetensors".into()))
        .collect();
    patch(
        &fp8.join("model.safetensors.index.json"),
        json!({"weight_map": weight_map}),
    );
    assert_eq!(scratch.convert(&fp8).digest(), expected);
}

#[test]
fn a_shard_that_lists_over_a_million_tensors_is_refused() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    let header = format!("{{{}\"cls.b\":0}}", "\"cls.a\":0,".repeat(1_000_000));
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    fs::write(folder.join("model.safetensors"), bytes).unwrap();
    scratch.assert_refused(
        &folder,
        "more than 1000000 tensors; save the checkpoint in more shards",
    );
}
