//! Conversions from transformers' checkpoints.

use std::fs;

use jitllm_container::{TokenKind, Vocabulary, WeightType};
use jitllm_model::{HeadOutput, ModelSpec, RopePairing};
use jitllm_testkit::TinyModel;
use jitllm_text::{EncodeOptions, Tokenizer};
use serde_json::json;

use crate::support::{Scratch, edit_header, patch, shard, small, unpack};

#[test]
fn a_checkpoint_and_its_gguf_agree() {
    let tied = TinyModel {
        weights: WeightType::BF16,
        tied: true,
        chat: true,
        head_size: 16,
        ..small()
    };
    let mixture = TinyModel {
        weights: WeightType::F16,
        experts: Some((4, 2)),
        ..small()
    };
    for model in [small(), tied, mixture] {
        let scratch = Scratch::new();
        let gguf = scratch.convert(&scratch.gguf(&model.gguf()));
        let folder = scratch.convert(&scratch.checkpoint(&model));
        let mut spec: ModelSpec = gguf.spec().clone();
        spec.ropes[0].pairing = RopePairing::Halves;
        assert_eq!((folder.spec(), spec.has_tied_output()), (&spec, model.tied));

        let halves = unpack(&folder);
        for (name, (ty, bytes)) in unpack(&gguf) {
            let rotated = name.contains("attn_q") || name.contains("attn_k");
            let size = model.head_size;
            let row_bytes = ty.row_bytes(model.width);
            for (row, expected) in bytes.chunks(row_bytes).enumerate() {
                let moved = if rotated {
                    row / size * size + row % 2 * size / 2 + row % size / 2
                } else {
                    row
                };
                assert!(
                    halves[&name].1[moved * row_bytes..].starts_with(expected),
                    "{name}, row {row}"
                );
            }
        }

        let [a, b] = [gguf, folder].map(|file| file.read_text().unwrap());
        let prompt = "Once upon a time, the little dog was happy ☃";
        let ids = [&a, &b].map(|text| {
            Tokenizer::new(text)
                .unwrap()
                .encode(
                    prompt,
                    EncodeOptions {
                        add_bos: true,
                        parse_control: true,
                    },
                )
                .unwrap()
        });
        assert!(
            ids[0] == ids[1] && ids[0].len() < prompt.len() / 2,
            "{ids:?}"
        );
        assert_eq!(
            (a.bos, a.eos, a.end_tokens, a.add_bos, a.chat_template),
            (b.bos, b.eos, b.end_tokens, b.add_bos, b.chat_template)
        );
    }
}

#[test]
fn granite_divides_its_logits() {
    let scratch = Scratch::new();
    let file = scratch.convert(&scratch.checkpoint(&TinyModel {
        experts: Some((4, 2)),
        ..small()
    }));
    let spec = file.spec();
    assert_eq!([spec.embedding.scale, spec.residual_scale], [1.5, 0.75]);
    assert!(spec.attentions().all(|attention| attention.scale == 0.1875));
    assert!(matches!(
        spec.head.output,
        HeadOutput::Logits { scale: 0.5, .. }
    ));
}

#[test]
fn shards_give_the_same_model_and_a_missing_one_is_named() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    let whole = scratch.convert(&folder).digest();
    shard(&folder);
    assert_eq!(scratch.convert(&folder).digest(), whole);
    fs::remove_file(folder.join("second.safetensors")).unwrap();
    scratch.assert_refused(
        &folder,
        "second.safetensors: this part of the checkpoint is missing",
    );
    patch(
        &folder.join("model.safetensors.index.json"),
        json!({"weight_map": {"a": "../a.safetensors"}}),
    );
    scratch.assert_refused(&folder, "in the same folder");
}

#[test]
fn a_tied_head_that_was_saved_twice_is_stored_once() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    patch(
        &folder.join("config.json"),
        json!({"tie_word_embeddings": true}),
    );
    let differing = scratch.try_convert(&folder, None).unwrap();
    assert!(!differing.spec.has_tied_output() && differing.warnings.len() == 1);
    let weights = folder.join("model.safetensors");
    edit_header(&weights, &weights, |header| {
        header["lm_head.weight"] = header["model.embed_tokens.weight"].clone()
    });
    assert!(scratch.convert(&folder).spec().has_tied_output());
}

#[test]
fn rope_scaling_is_read_under_every_spelling() {
    let scratch = Scratch::new();
    let rope = |changes| {
        let folder = scratch.checkpoint(&small());
        patch(&folder.join("config.json"), changes);
        scratch.convert(&folder).spec().ropes[0].clone()
    };
    assert_eq!(
        rope(json!({"rope_scaling": {"type": "linear", "factor": 4}})).divisors,
        [4.0; 4]
    );
    let plain = rope(json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}));
    assert_eq!((plain.theta, plain.divisors.len()), (5e5, 0));

    // Wavelengths are 2 pi times 1, 10, 100 and 1000, so the third turns 1.63 times in 1024
    // positions.
    let llama3 = rope(json!({"rope_scaling": {
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 1024,
    }}));
    assert_eq!(
        llama3
            .divisors
            .iter()
            .map(|d| format!("{d:.3}"))
            .collect::<Vec<_>>(),
        ["1.000", "1.000", "3.240", "8.000"]
    );
}

#[test]
fn old_and_new_spellings_give_one_model() {
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 64});
    let long =
        json!({"type": "su", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.2, 3.0, 7.0]});
    let gemma = json!({"rope_theta": 1e5, "rope_local_base_freq": 500, "rope_scaling": {"rope_type": "linear", "factor": 4}, "layer_types": null});
    for (family, old) in [
        ("qwen2", json!({"rope_scaling": yarn})),
        (
            "phi3",
            json!({"rope_scaling": long, "partial_rotary_factor": 0.5}),
        ),
        ("gemma3", gemma),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.family(family);
        let new = scratch.convert(&folder).digest();
        let config = folder.join("config.json");
        patch(&config, old);
        patch(&config, json!({"rope_parameters": null}));
        assert_eq!(scratch.convert(&folder).digest(), new, "{family}");
    }
}

#[test]
fn gemma_gives_up_its_text_model_when_it_also_takes_images() {
    let scratch = Scratch::new();
    let folder = scratch.family("gemma3");
    let plain = scratch.convert(&folder).digest();
    let config = folder.join("config.json");
    let weights = folder.join("model.safetensors");
    let inner: serde_json::Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    fs::write(
        &config,
        json!({"model_type": "gemma3", "text_config": inner}).to_string(),
    )
    .unwrap();
    edit_header(&weights, &weights, |header| {
        let seeing = (
            "vision_tower.head.weight".to_owned(),
            header["model.norm.weight"].clone(),
        );
        header.remove("__metadata__");
        *header = header
            .iter()
            .map(|(name, entry)| (format!("language_model.{name}"), entry.clone()))
            .chain([seeing])
            .collect();
    });
    assert_eq!(scratch.convert(&folder).digest(), plain);
}

#[test]
fn what_would_not_be_honoured_is_refused_by_name() {
    let scratch = Scratch::new();
    for (changes, cause) in [
        (json!({"model_type": "gpt2"}), "architecture not supported"),
        (json!({"hidden_act": "relu"}), "relu"),
        (json!({"final_logit_softcapping": 30}), "softcapping"),
        (json!({"num_local_experts": 8}), "llama with experts"),
        (
            json!({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}),
            "dynamic",
        ),
        (
            json!({"quantization_config": {"quant_method": "awq"}}),
            "quantization_config",
        ),
        (
            json!({"num_hidden_layers": 1}),
            "unexpected tensor \"model.layers.1.",
        ),
        (json!({"vocab_size": 300}), "embeds only 300"),
        (json!({"hidden_size": u64::MAX}), "width"),
    ] {
        let folder = scratch.checkpoint(&small());
        patch(&folder.join("config.json"), changes);
        scratch.assert_refused(&folder, cause);
    }
}

#[test]
fn special_tokens_and_templates_are_gathered_from_every_file() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&TinyModel {
        chat: true,
        ..small()
    });
    let templates =
        json!([{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]);
    patch(
        &folder.join("tokenizer_config.json"),
        json!({"chat_template": templates}),
    );
    patch(
        &folder.join("special_tokens_map.json"),
        json!({"eos_token": {"content": "<|im_start|>"}}),
    );
    patch(
        &folder.join("config.json"),
        json!({"eos_token_id": [7, -1]}),
    );
    fs::write(
        folder.join("generation_config.json"),
        "\u{feff}{\r\n\"eos_token_id\": 511, \"top_p\": 0.9}",
    )
    .unwrap();
    fs::write(folder.join("chat_template.jinja"), "\u{feff}a\r\nb").unwrap();
    let text = scratch.convert(&folder).read_text().unwrap();
    assert_eq!(
        (text.eos, text.end_tokens),
        (Some(510), vec![2, 7, 510, 511])
    );
    assert_eq!(
        (
            text.chat_template.as_deref(),
            &*text.named_templates["tool_use"]
        ),
        (Some("a\nb"), "tools")
    );
    assert_eq!(text.sampling_defaults["top_p"], 0.9);
}

#[test]
fn the_post_processor_decides_bos_unless_llamas_class_rebuilds_it() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    let adds_bos = |file, changes| {
        patch(&folder.join(file), changes);
        scratch.convert(&folder).read_text().unwrap().add_bos
    };
    assert!(adds_bos(
        "tokenizer_config.json",
        json!({"add_bos_token": false})
    ));
    assert!(!adds_bos("tokenizer.json", json!({"post_processor": null})));
    assert!(!adds_bos(
        "tokenizer_config.json",
        json!({"add_bos_token": true})
    ));
    assert!(adds_bos(
        "tokenizer_config.json",
        json!({"tokenizer_class": "LlamaTokenizer"})
    ));
}

#[test]
fn a_sentencepiece_model_stands_in_for_tokenizer_json() {
    let message = |number: u8, body: &[u8]| [&[number << 3 | 2, body.len() as u8], body].concat();
    let piece = |text: &str, kind: u8| {
        message(
            1,
            &[
                &message(1, text.as_bytes())[..],
                &[0x15],
                &(-1.5f32).to_le_bytes(),
                &[0x18, kind],
            ]
            .concat(),
        )
    };
    let model = |kind| {
        [
            piece("<unk>", 2),
            piece("<s>", 3),
            piece("</s>", 3),
            piece("▁", 1),
            message(2, &[0x18, kind]),
            message(3, &[0x20, 0]),
        ]
        .concat()
    };
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    patch(
        &folder.join("tokenizer_config.json"),
        json!({"added_tokens_decoder": {"4": {"content": "<x>", "special": true}}}),
    );

    fs::write(folder.join("tokenizer.model"), model(1)).unwrap();
    scratch.assert_refused(&folder, "other than BPE");
    fs::write(folder.join("tokenizer.model"), &model(2)[..20]).unwrap();
    scratch.assert_refused(&folder, "not a whole SentencePiece model");
    fs::write(folder.join("tokenizer.model"), model(2)).unwrap();
    let text = scratch.convert(&folder).read_text().unwrap();
    let Vocabulary::SentencePiece {
        tokens,
        kinds,
        scores,
        add_space_prefix,
    } = text.vocabulary
    else {
        panic!("not SentencePiece")
    };
    assert_eq!(tokens, ["<unk>", "<s>", "</s>", "▁", "<x>"]);
    assert_eq!(
        (&kinds[3..], scores[3]),
        (&[TokenKind::Normal, TokenKind::Control][..], -1.5)
    );
    assert!(add_space_prefix && text.add_bos);
}

#[test]
fn an_unused_tensor_may_have_any_type_and_a_shorter_limit_is_a_warning() {
    let scratch = Scratch::new();
    let folder = scratch.family("bert");
    let positions = json!({"dtype": "I64", "shape": [1], "data_offsets": [0, 8]});
    let weights = folder.join("model.safetensors");
    edit_header(&weights, &weights, |header| {
        _ = header.insert("embeddings.position_ids".into(), positions)
    });
    fs::write(
        folder.join("sentence_bert_config.json"),
        r#"{"max_seq_length": 128}"#,
    )
    .unwrap();
    assert!(
        scratch
            .try_convert(&folder, None)
            .unwrap()
            .warnings
            .concat()
            .contains("-max-seq 128")
    );
}

#[test]
fn yarn_extends_a_stated_context_that_is_near_the_original_one() {
    let scratch = Scratch::new();
    let folder = scratch.family("qwen3");
    patch(
        &folder.join("config.json"),
        json!({"max_position_embeddings": 80}),
    );
    assert_eq!(scratch.convert(&folder).spec().context, 8 * 64);
}
