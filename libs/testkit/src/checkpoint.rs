//! Writes a model as a transformers folder.

use std::fs;
use std::path::Path;

use jitllm_container::TokenKind;
use serde_json::{Map, Value, json};

use crate::tiny_model::*;
use crate::vocabulary::{self, BOS, CHAT_TEMPLATE, END_OF_TURN, EOS};

pub(crate) fn write(model: &TinyModel, folder: &Path) {
    assert!(
        !model.weights.is_quantised(),
        "a checkpoint holds only floats"
    );
    fs::create_dir_all(folder).expect("creating a checkpoint's folder");
    let save = |name: &str, bytes: &[u8]| {
        fs::write(folder.join(name), bytes).expect("writing a checkpoint")
    };
    let save_json = |name: &str, value: Value| save(name, value.to_string().as_bytes());
    let ends: &[u32] = if model.chat {
        &[EOS, END_OF_TURN]
    } else {
        &[EOS]
    };
    save_json("config.json", config(model));
    save_json(
        "generation_config.json",
        json!({"bos_token_id": BOS, "eos_token_id": ends}),
    );
    save_json("tokenizer.json", tokenizer(model.chat));
    save_json(
        "tokenizer_config.json",
        json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "chat_template": model.chat.then_some(CHAT_TEMPLATE),
        }),
    );
    save("model.safetensors", &safetensors(&tensors(model)));
}

fn config(model: &TinyModel) -> Value {
    let mut config = json!({
        "architectures": [if model.experts.is_some() { "GraniteMoeForCausalLM" } else { "LlamaForCausalLM" }],
        "model_type": model.architecture(),
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "intermediate_size": model.ffn_width,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.context,
        "vocab_size": vocabulary::SIZE,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": 10_000.0,
        "rope_scaling": null,
        "tie_word_embeddings": model.tied,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    });
    if let Some((count, used)) = model.experts {
        config["num_local_experts"] = count.into();
        config["num_experts_per_tok"] = used.into();
        config["embedding_multiplier"] = EMBEDDING_MULTIPLIER.into();
        config["attention_multiplier"] = ATTENTION_MULTIPLIER.into();
        config["residual_multiplier"] = RESIDUAL_MULTIPLIER.into();
        config["logits_scaling"] = LOGITS_SCALING.into();
    }
    config
}

fn tokenizer(chat: bool) -> Value {
    let tokens = vocabulary::tokens(chat);
    let vocab: Map<_, _> = tokens
        .iter()
        .zip(0..)
        .map(|(token, id)| (token.text.clone(), json!(id)))
        .collect();
    let specials = tokens
        .iter()
        .zip(0..)
        .filter(|(token, _)| matches!(token.kind, TokenKind::Unknown | TokenKind::Control));
    let added = specials.map(|(token, id)| {
        json!({
            "id": id, "content": token.text, "special": true,
            "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let bos = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let sequence = |id| json!({"Sequence": {"id": id, "type_id": 0}});
    json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, sequence("A")],
            "pair": [bos, sequence("A"), bos, sequence("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {
            "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
            "vocab": vocab, "merges": vocabulary::merges(&tokens),
        },
    })
}

fn tensors(model: &TinyModel) -> Vec<Tensor> {
    let mut tensors: Vec<Tensor> = Vec::new();
    for mut tensor in model.tensors() {
        if tensor.name.contains("attn_q") || tensor.name.contains("attn_k") {
            tensor.bytes = pairs_to_halves(&tensor, model.head_size);
        }
        match tensors.last_mut() {
            Some(gate) if tensor.name.contains("ffn_up_exps") => fuse(gate, &tensor),
            _ => tensors.push(Tensor {
                name: transformers_name(&tensor.name),
                ..tensor
            }),
        }
    }
    tensors
}

/// GGUF rotates a head's neighbouring rows together, and transformers its two halves.
fn pairs_to_halves(tensor: &Tensor, head_size: usize) -> Vec<u8> {
    let rows: Vec<_> = tensor
        .bytes
        .chunks(tensor.bytes.len() / tensor.shape[0])
        .collect();
    let reordered = rows
        .chunks(head_size)
        .flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
    reordered.copied().collect::<Vec<_>>().concat()
}

/// Puts each expert's up rows after its gate rows.
fn fuse(gate: &mut Tensor, up: &Tensor) {
    let expert_bytes = up.bytes.len() / up.shape[0];
    let experts = gate
        .bytes
        .chunks(expert_bytes)
        .zip(up.bytes.chunks(expert_bytes));
    gate.bytes = experts.flat_map(|(gate, up)| [gate, up].concat()).collect();
    gate.shape[1] *= 2;
}

fn transformers_name(gguf_name: &str) -> String {
    let (layer, part) = match gguf_name.split('.').collect::<Vec<_>>()[..] {
        ["token_embd", _] => return "model.embed_tokens.weight".into(),
        ["output_norm", _] => return "model.norm.weight".into(),
        ["output", _] => return "lm_head.weight".into(),
        ["blk", layer, part, _] => (layer, part),
        _ => unreachable!("{gguf_name}"),
    };
    let module = match part {
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_output" => "self_attn.o_proj",
        "ffn_norm" => "post_attention_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "ffn_gate_inp" => "block_sparse_moe.router.layer",
        "ffn_gate_exps" => "block_sparse_moe.input_linear",
        "ffn_down_exps" => "block_sparse_moe.output_linear",
        _ => unreachable!("{gguf_name}"),
    };
    format!("model.layers.{layer}.{module}.weight")
}

fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut data = Vec::new();
    for Tensor {
        name,
        ty,
        shape,
        bytes,
    } in tensors
    {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": ty.to_string().to_uppercase(), "shape": shape, "data_offsets": offsets});
        data.extend_from_slice(bytes);
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}
