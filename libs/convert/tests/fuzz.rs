//! Damages GGUF files, checkpoints and `.jlm` files at random. `FUZZ_CASES` sets how many cases
//! each file gets.
//!
//! It is a program of its own with one test, because it watches all allocations.

use std::fs;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use fastrand::Rng;
use jitllm_container::{ModelFile, page_checksum};
use jitllm_convert::Report;
use jitllm_testkit::{GgufValue, TinyModel, copy_family};
use serde_json::{Value, json};

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

const NUMBERS: [u64; 14] = [
    0,
    1,
    2,
    3,
    31,
    255,
    1023,
    1024,
    65535,
    1 << 22,
    1 << 31,
    (1 << 32) - 1,
    1 << 62,
    u64::MAX,
];

fn damage_bytes(bytes: &mut Vec<u8>, within: usize, rng: &mut Rng) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..within.min(bytes.len()).max(1));
        let number = NUMBERS[rng.usize(..NUMBERS.len())].to_le_bytes();
        match rng.u8(..10) {
            0 => bytes.truncate(at),
            1 => _ = bytes.splice(at..at, number).count(),
            2..6 => bytes
                .iter_mut()
                .skip(at)
                .zip(&number[..4 << rng.u8(..2)])
                .for_each(|(byte, new)| *byte = *new),
            _ => bytes
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }
}

fn damage_value(value: &mut Value, rng: &mut Rng) {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(child) = rng.choice(children).filter(|_| rng.u8(..16) > 0) {
        return damage_value(child, rng);
    }
    *value = match rng.u8(..12) {
        0 => Value::Null,
        1 => json!(-1),
        2 => json!(1e300),
        3 => json!(0.37),
        4 => json!("yarn"),
        5 => json!([]),
        6 => json!(rng.bool()),
        _ => json!(NUMBERS[rng.usize(..NUMBERS.len())]),
    };
}

fn damage_json(text: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut value = serde_json::from_slice(text).unwrap();
    (0..rng.usize(1..3)).for_each(|_| damage_value(&mut value, rng));
    serde_json::to_vec(&value).unwrap()
}

fn field(bytes: &[u8], at: usize) -> usize {
    u64::from_le_bytes(bytes[at..][..8].try_into().unwrap()) as usize
}

/// Gives a `.jlm` another index or text, with checksums that hold.
fn reseal(file: &[u8], mut change: impl FnMut(usize, &[u8]) -> Vec<u8>) -> Vec<u8> {
    let index_at = 48 + 8 * (field(file, 8) >> 32);
    let (index, rest) = file[index_at..].split_at(field(file, 16));
    let tables = [&file[48..index_at], &change(0, index)].concat();
    let text = change(1, &rest[..field(file, 24)]);
    let fields = [
        (tables.len() + 48 - index_at) as u64,
        text.len() as u64,
        page_checksum(&tables),
        page_checksum(&text),
    ];
    let mut head = [
        &file[..16],
        fields.map(u64::to_le_bytes).as_flattened(),
        &tables,
        &text,
    ]
    .concat();
    head.resize(head.len().next_multiple_of(4096), 0);
    [
        &head,
        &file[(index_at + field(file, 16) + field(file, 24)).next_multiple_of(4096)..],
    ]
    .concat()
}

fn damaged(name: &str, whole: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    let is_raw = rng.u8(..4) == 0;
    let part = usize::from(rng.u8(..4) == 0);
    match name.rsplit('.').next() {
        Some("json") if !is_raw => bytes = damage_json(whole, rng),
        Some("jlm") if !is_raw => {
            bytes = reseal(whole, |index, json| {
                if index == part {
                    damage_json(json, rng)
                } else {
                    json.to_vec()
                }
            })
        }
        Some("safetensors") if !is_raw => {
            let (header, data) = whole[8..].split_at(field(whole, 0));
            let header = damage_json(header, rng);
            bytes = [&(header.len() as u64).to_le_bytes()[..], &header, data].concat();
        }
        // A GGUF's settings come first, and its table of tensors after the vocabulary.
        _ => damage_bytes(&mut bytes, [64, 1200, 12_000][rng.usize(..3)], rng),
    }
    bytes
}

fn open_all(path: &Path) -> Option<()> {
    let file = ModelFile::open(path).ok()?;
    (0..file.pages().len()).for_each(|page| _ = file.read_page(page));
    jitllm_text::Tokenizer::new(&file.read_text().ok()?)
        .ok()
        .map(drop)
}

/// Takes along the projector beside a GGUF, if there is one.
fn convert(source: &Path, out: &Path) -> Option<Report> {
    let projector = source.with_file_name("mmproj.gguf");
    let source = source.to_str().unwrap();
    match projector.exists() {
        true => jitllm_convert::convert_with_projector(source, &projector, out, None, &()).ok(),
        false => jitllm_convert::convert(source, out, None, &()).ok(),
    }
}

/// Whether the file is still accepted.
fn check(folder: &Path, name: &str, bytes: &[u8], case: &str) -> bool {
    let path = folder.join(name);
    let out = folder.join("out.jlm");
    let (done, ended) = mpsc::channel();
    fs::write(&path, bytes).unwrap();
    let is_jlm = name.ends_with(".jlm");
    let source = if name.ends_with(".gguf") {
        folder.join("model.gguf")
    } else {
        folder.to_owned()
    };
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    std::thread::spawn(move || {
        let convert =
            || convert(&source, &out).map(|_| open_all(&out).expect("what was written opens"));
        done.send(if is_jlm { open_all(&path) } else { convert() }.is_some())
    });
    let is_accepted = ended
        .recv_timeout(Duration::from_secs(60))
        .unwrap_or_else(|why| panic!("{case} panicked or hung: {why}"));
    let used = HEAP.peak_usage().saturating_sub(before);
    assert!(
        used <= (64 << 20) + 16 * bytes.len(),
        "{case} took {used} bytes"
    );
    is_accepted
}

#[test]
fn no_damage_makes_a_reader_panic_hang_or_take_much_memory() {
    let cases = std::env::var("FUZZ_CASES").map_or(60, |count| count.parse().unwrap());
    let scratch = tempfile::tempdir().unwrap();
    let mut accepted = [0, 0];
    for family in [
        "gemma3",
        "phi3",
        "qwen3-moe",
        "qwen2",
        "granite-moe",
        "bert",
        "gemma4-edge-vision",
        "qwen3-vl",
        "modernbert-reranker",
    ] {
        let folder = scratch.path().join(family);
        copy_family(family, &folder);
        convert(&folder.join("model.gguf"), &folder.join("model.jlm")).unwrap();
        for name in [
            "model.gguf",
            "mmproj.gguf",
            "preprocessor_config.json",
            "config.json",
            "model.safetensors",
            "model.jlm",
        ] {
            let Ok(whole) = fs::read(folder.join(name)) else {
                continue;
            };
            for seed in 0..cases {
                let bytes = damaged(
                    name,
                    &whole,
                    &mut Rng::with_seed(seed ^ page_checksum(&whole)),
                );
                accepted[usize::from(check(
                    &folder,
                    name,
                    &bytes,
                    &format!("{family}/{name}, seed {seed}"),
                ))] += 1;
            }
            assert!(check(&folder, name, &whole, name));
        }
    }
    assert!(
        accepted[0] > accepted[1] / 2 && accepted[1] > 0,
        "{accepted:?}"
    );

    // Small values, each of which would take many times its size.
    let folder = scratch.path().join("qwen2");
    let zeros = format!("{{\"a\": [{}0]}}", "0,".repeat(6 << 20));
    let mut gguf = TinyModel::stories260k().gguf();
    gguf.set(
        "a",
        GgufValue::List((0..6 << 20).map(|_| GgufValue::Bool(false)).collect()),
    );
    let jlm = reseal(&fs::read(folder.join("model.jlm")).unwrap(), |_, _| {
        format!("{{\"tensors\": [{zeros}]}}").into()
    });
    for (name, bytes) in [
        ("model.gguf", gguf.to_bytes()),
        ("config.json", zeros.clone().into()),
        ("model.jlm", jlm),
    ] {
        assert!(!check(&folder, name, &bytes, name));
    }
}
