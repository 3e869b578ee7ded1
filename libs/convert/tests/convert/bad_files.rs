//! Files that are damaged or of the wrong kind are refused by their cause.

use std::fs;

use jitllm_convert::{Error, HubSettings, convert_with};
use serde_json::json;

use crate::support::{Scratch, edit_header, small};

#[test]
fn failed_downloads_are_recognised() {
    let scratch = Scratch::new();
    let gguf = scratch.gguf(&small().gguf());
    let folder = scratch.checkpoint(&small());
    for (source, file) in [(&gguf, &gguf), (&folder, &folder.join("model.safetensors"))] {
        let whole = fs::read(file).unwrap();
        for (bytes, cause) in [
            (&b""[..], "is empty"),
            (b"\n<!DOCTYPE html><html>", "HTML page"),
            (
                b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
                "Git LFS pointer",
            ),
            (&whole[..6], "truncated"),
            (&whole[..500], "truncated"),
            (&whole[..whole.len() - 1], "truncated"),
        ] {
            fs::write(file, bytes).unwrap();
            scratch.assert_refused(source, cause);
        }
    }
}

#[test]
fn impossible_numbers_in_a_gguf_are_refused() {
    let scratch = Scratch::new();
    let whole = small().gguf().to_bytes();
    let name = b"token_embd.weight";
    let shape = whole
        .windows(name.len())
        .position(|bytes| bytes == name)
        .unwrap()
        + name.len()
        + 4;
    for (at, bytes, cause) in [
        (0, &b"lmgg"[..], "not a GGUF"),
        (4, &[1], "version 1"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, &[255; 8], "impossible count"),
        (24, &[255; 8], "overflows"),
        (shape, &[255; 8], "impossible shape"),
        (shape + 16, &[16], "impossible shape"),
        (shape + 16, &[34], "weight type tq1_0"),
        (shape + 20, &[255; 8], "overflows"),
    ] {
        let mut damaged = whole.clone();
        damaged[at..][..bytes.len()].copy_from_slice(bytes);
        fs::write(scratch.path("bad.gguf"), damaged).unwrap();
        scratch.assert_refused(&scratch.path("bad.gguf"), cause);
    }
}

#[test]
fn impossible_entries_in_safetensors_are_refused() {
    let scratch = Scratch::new();
    for (key, value, cause) in [
        ("shape", json!([u64::MAX, 2]), "impossible shape"),
        ("data_offsets", json!([8, 0]), "does not match its shape"),
        ("dtype", json!("F8_E4M3"), "F8_E4M3"),
    ] {
        let folder = scratch.checkpoint(&small());
        let weights = folder.join("model.safetensors");
        edit_header(&weights, &weights, |header| {
            header["lm_head.weight"][key] = value
        });
        scratch.assert_refused(&folder, cause);
    }
}

#[test]
fn the_source_is_never_overwritten() {
    let scratch = Scratch::new();
    let source = scratch.gguf(&small().gguf());
    for alias in [scratch.destination(), scratch.path("out/model.jlm.part")] {
        fs::hard_link(&source, &alias).unwrap();
        scratch.assert_refused(&source, "would overwrite the source");
        fs::remove_file(alias).unwrap();
    }
}

#[test]
fn a_missing_path_is_not_looked_for_on_the_hub() {
    let scratch = Scratch::new();
    // Tests run in the crate's folder, where `src` exists.
    for source in [
        "models/x.gguf",
        "./x",
        "../x/y.gguf",
        "/no/such.gguf",
        "~/x",
        "x",
        "",
        "src/llama",
        "src/a/b.gguf",
    ] {
        let result = convert_with(
            source,
            &scratch.destination(),
            None,
            &(),
            &HubSettings::new("no hub"),
        );
        assert!(
            matches!(result, Err(Error::NoSuchFile { .. })),
            "{source}: {result:?}"
        );
    }
}
