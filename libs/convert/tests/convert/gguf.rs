//! Conversions from GGUF files.

use std::fs;

use jitllm_container::WeightType;
use jitllm_convert::{Quant, read_gguf_text};
use jitllm_model::RopePairing;
use jitllm_testkit::GgufValue::{F32, Text, U32};
use jitllm_testkit::{Gguf, GgufValue, Tensor, TinyModel};

use crate::support::{Scratch, small, unpack};

fn assert_round_trip(gguf: &Gguf) {
    let scratch = Scratch::new();
    let stored = unpack(&scratch.convert(&scratch.gguf(gguf)));
    assert_eq!(stored.len(), gguf.tensors.len());
    for Tensor {
        name, ty, bytes, ..
    } in &gguf.tensors
    {
        assert!(
            stored[name].0 == *ty && stored[name].1 == *bytes,
            "{name} as {ty}"
        );
    }
}

#[test]
fn every_type_is_stored_without_loss() {
    for weights in WeightType::ALL {
        assert_round_trip(
            &TinyModel {
                weights,
                layers: 1,
                width: 256,
                ffn_width: 256,
                head_size: 32,
                ..small()
            }
            .gguf(),
        );
    }
}

#[test]
fn a_tensor_larger_than_a_page_is_stored_without_loss() {
    assert_round_trip(
        &TinyModel {
            layers: 1,
            width: 4128,
            ffn_width: 8,
            tied: true,
            ..small()
        }
        .gguf(),
    );
}

#[test]
fn any_alignment_works() {
    for alignment in [1, 24, 4096] {
        let mut gguf = small().gguf();
        gguf.set("general.alignment", U32(alignment));
        assert_round_trip(&gguf);
    }
}

#[test]
fn an_old_export_takes_the_defaults() {
    let scratch = Scratch::new();
    let mut gguf = TinyModel::stories260k().gguf();
    gguf.set("tokenizer.ggml.bos_token_id", U32(u32::MAX));
    let file = scratch.convert(&scratch.gguf(&gguf));
    let spec = file.spec();
    let text = file.read_text().unwrap();
    assert_eq!(
        (
            spec.attentions().next().unwrap().head_size,
            spec.layers[0].ffn.mlp().width,
            spec.vocab_size,
            spec.has_tied_output()
        ),
        (8, 172, 512, false)
    );
    assert_eq!(
        (
            spec.ropes[0].theta,
            spec.ropes[0].dims,
            spec.ropes[0].pairing
        ),
        (10_000.0, 8, RopePairing::Adjacent)
    );
    assert_eq!(
        (text.bos, text.add_bos, text.end_tokens, text.chat_template),
        (Some(1), true, vec![2], None)
    );
}

#[test]
fn q8_0_leaves_odd_widths_and_routers_as_floats() {
    let scratch = Scratch::new();
    let gguf = TinyModel {
        experts: Some((4, 2)),
        ..small()
    }
    .gguf();
    let report = scratch
        .try_convert(&scratch.gguf(&gguf), Some(Quant::Q8_0))
        .unwrap();
    assert_eq!(
        report.bytes,
        fs::metadata(scratch.destination()).unwrap().len()
    );
    assert!(matches!(&report.warnings[..], [warning] if warning.contains("172 wide")));
    let stored = unpack(&scratch.output());
    let types = ["ffn_up.3", "ffn_down.3", "ffn_gate_inp"]
        .map(|part| stored[&format!("blk.1.{part}.weight")].0);
    assert_eq!(types, [WeightType::Q8_0, WeightType::F32, WeightType::F32]);
}

#[test]
fn converted_weights_stay_close_to_their_source() {
    let scratch = Scratch::new();
    let gguf = TinyModel {
        width: 160,
        weights: WeightType::BF16,
        ..small()
    }
    .gguf();
    let decode = |ty: WeightType, bytes: &[u8]| {
        let mut values = vec![0.0; 512 * 160];
        ty.dequantise(bytes, &mut values);
        values
    };
    let source = decode(WeightType::BF16, &gguf.tensors[0].bytes);
    for (quant, wanted, tolerance) in [
        (Quant::F16, WeightType::F16, 1e-6),
        (Quant::Q8_0, WeightType::Q8_0, 0.008),
        (Quant::Q4_0, WeightType::Q4_0, 0.25),
        (Quant::Q4_K, WeightType::Q5_0, 0.13),
    ] {
        scratch
            .try_convert(&scratch.gguf(&gguf), Some(quant))
            .unwrap();
        let stored = decode(wanted, &unpack(&scratch.output())["token_embd.weight"].1);
        assert!(
            source
                .iter()
                .zip(stored)
                .all(|(a, b)| (a - b).abs() < tolerance),
            "{quant}"
        );
    }
}

#[test]
fn quantised_weights_are_never_requantised() {
    let scratch = Scratch::new();
    let convert = |weights| {
        scratch.try_convert(
            &scratch.gguf(&TinyModel { weights, ..small() }.gguf()),
            Some(Quant::Q8_0),
        )
    };
    assert!(
        convert(WeightType::Q4_0)
            .unwrap_err()
            .to_string()
            .contains("already q4_0")
    );
    assert!(convert(WeightType::Q8_0).is_ok());
}

#[test]
fn rope_frequencies_and_linear_scaling_combine() {
    let scratch = Scratch::new();
    let mut gguf = small().gguf();
    gguf.tensors
        .push(Tensor::vector("rope_freqs.weight", &[1.0, 1.0, 3.0, 8.0]));
    gguf.set("llama.rope.scaling.factor", F32(2.0));
    assert_eq!(
        scratch.convert(&scratch.gguf(&gguf)).spec().ropes[0].divisors,
        [2.0, 2.0, 6.0, 16.0]
    );
}

#[test]
fn a_split_file_converts_from_any_shard_and_names_a_missing_one() {
    let scratch = Scratch::new();
    let whole = small().gguf();
    let paths = [1, 2].map(|number| scratch.path(&format!("m-0000{number}-of-00002.gguf")));
    let mut shards = [
        whole.clone(),
        Gguf {
            keys: Default::default(),
            tensors: Vec::new(),
        },
    ];
    shards[1].tensors = shards[0].tensors.split_off(7);
    for (number, (shard, path)) in shards.iter_mut().zip(&paths).enumerate() {
        shard.set("split.no", U32(number as u32));
        shard.set("split.count", U32(2));
        shard.write(path);
    }
    let expected = scratch.convert(&scratch.gguf(&whole)).digest();
    assert_eq!(
        paths.each_ref().map(|path| scratch.convert(path).digest()),
        [expected; 2]
    );
    fs::remove_file(&paths[1]).unwrap();
    scratch.assert_refused(
        &paths[0],
        "m-00002-of-00002.gguf: this part of a split GGUF is missing",
    );
}

#[test]
fn text_is_read_from_a_file_of_any_architecture_without_weights() {
    let scratch = Scratch::new();
    let mut gguf = TinyModel {
        chat: true,
        ..small()
    }
    .gguf();
    gguf.tensors.clear();
    gguf.keys.remove("tokenizer.ggml.eot_token_id");
    gguf.set("general.architecture", Text("mamba".into()));
    gguf.set("tokenizer.chat_template.tool_use", Text("a\r\nb".into()));
    gguf.set("general.sampling.temp", F32(0.6));
    let text = read_gguf_text(&scratch.gguf(&gguf)).unwrap();
    assert_eq!(text.end_tokens, [2, 511]);
    assert_eq!(
        (
            &*text.named_templates["tool_use"],
            text.sampling_defaults["temperature"]
        ),
        ("a\nb", 0.6)
    );
}

#[test]
fn what_would_not_be_honoured_is_refused_by_name() {
    let scratch = Scratch::new();
    for (key, value, cause) in [
        (
            "general.architecture",
            Text("mamba".into()),
            r#"architecture not supported: "mamba""#,
        ),
        ("llama.expert_count", U32(8), "expert_used_count"),
        ("llama.rope.scaling.type", Text("spiral".into()), "spiral"),
        ("llama.final_logit_softcapping", U32(30), "softcapping"),
        ("llama.pooling_type", U32(4), "pooling_type 4"),
        ("llama.attention.head_count", U32(0), "heads is 0"),
        (
            "llama.block_count",
            U32(3),
            "blk.2.attn_norm.weight is missing",
        ),
        (
            "llama.feed_forward_length",
            U32(64),
            "has the shape [172, 64]",
        ),
        ("general.alignment", U32(0), "alignment"),
        ("tokenizer.ggml.model", Text("rwkv".into()), "rwkv"),
    ] {
        let mut gguf = small().gguf();
        gguf.set(key, value);
        scratch.assert_refused(&scratch.gguf(&gguf), cause);
    }
    for name in ["blk.0.attn_norm.bias", "blk.0.attn_q_norm.weight"] {
        let mut gguf = small().gguf();
        gguf.tensors.push(Tensor::vector(name, &[0.0; 64]));
        scratch.assert_refused(&scratch.gguf(&gguf), name);
    }
}

#[test]
fn an_unknown_pre_tokenizer_is_refused() {
    let scratch = Scratch::new();
    let mut gguf = small().gguf();
    gguf.set("tokenizer.ggml.model", Text("gpt2".into()));
    gguf.set("tokenizer.ggml.merges", GgufValue::List(Vec::new()));
    gguf.set("tokenizer.ggml.pre", Text("novel".into()));
    gguf.set("llama.rope.freq_base", F32(1e4));
    scratch.assert_refused(&scratch.gguf(&gguf), r#"pre-tokenizer "novel""#);
}

#[test]
fn markers_that_are_typed_as_plain_tokens_still_end_a_turn() {
    let scratch = Scratch::new();
    let mut gguf = TinyModel {
        chat: true,
        ..small()
    }
    .gguf();
    gguf.keys.remove("tokenizer.ggml.eot_token_id");
    let expected = read_gguf_text(&scratch.gguf(&gguf)).unwrap();
    let Some(GgufValue::List(kinds)) = gguf.keys.get_mut("tokenizer.ggml.token_type") else {
        unreachable!()
    };
    kinds[510..].fill(GgufValue::I32(1));
    assert_eq!(read_gguf_text(&scratch.gguf(&gguf)).unwrap(), expected);
}
