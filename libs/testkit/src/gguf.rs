//! Writes GGUF version 3.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use jitllm_container::{TokenKind, WeightType};

use crate::tiny_model::*;
use crate::vocabulary::{self, BOS, CHAT_TEMPLATE, END_OF_TURN, EOS};
use GgufValue::{F32, I32, List, Text, U32};

#[derive(Clone)]
pub enum GgufValue {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    List(Vec<GgufValue>),
}

#[derive(Clone)]
pub struct Gguf {
    pub keys: BTreeMap<String, GgufValue>,
    pub tensors: Vec<Tensor>,
}

impl Gguf {
    /// Like old exports, it leaves out the keys that have defaults.
    pub(crate) fn of(model: &TinyModel) -> Self {
        let mut gguf = Self {
            keys: BTreeMap::new(),
            tensors: model.tensors(),
        };
        gguf.set("general.architecture", Text(model.architecture().into()));
        gguf.set("general.name", Text("tiny".into()));
        gguf.add_shape(model);
        gguf.add_vocabulary(model.chat);
        gguf
    }

    pub fn set(&mut self, key: &str, value: GgufValue) {
        self.keys.insert(key.into(), value);
    }

    /// Gives a token another text.
    pub fn replace_token(&mut self, id: usize, text: &str, kind: TokenKind) {
        for (key, value) in [
            ("tokenizer.ggml.tokens", Text(text.into())),
            ("tokenizer.ggml.token_type", I32(kind as i32)),
        ] {
            if let Some(List(all)) = self.keys.get_mut(key) {
                all[id] = value;
            }
        }
    }

    fn add_shape(&mut self, model: &TinyModel) {
        let mut set =
            |key: &str, value| self.set(&format!("{}.{key}", model.architecture()), value);
        let size = |size: usize| U32(size as u32);
        set("block_count", size(model.layers));
        set("context_length", size(model.context));
        set("embedding_length", size(model.width));
        set("feed_forward_length", size(model.ffn_width));
        set("attention.head_count", size(model.heads));
        set("attention.head_count_kv", size(model.kv_heads));
        set("attention.layer_norm_rms_epsilon", F32(NORM_EPSILON));
        if model.heads * model.head_size != model.width {
            set("attention.key_length", size(model.head_size));
            set("attention.value_length", size(model.head_size));
        }
        if let Some((count, used)) = model.experts {
            set("rope.freq_base", F32(1e4));
            set("expert_count", size(count));
            set("expert_used_count", size(used));
            set("embedding_scale", F32(EMBEDDING_MULTIPLIER));
            set("attention.scale", F32(ATTENTION_MULTIPLIER));
            set("residual_scale", F32(RESIDUAL_MULTIPLIER));
            set("logit_scale", F32(LOGITS_SCALING));
        }
    }

    fn add_vocabulary(&mut self, chat: bool) {
        let tokens = vocabulary::tokens(chat);
        let list =
            |field: fn(&vocabulary::Token) -> GgufValue| List(tokens.iter().map(field).collect());
        self.set("tokenizer.ggml.model", Text("llama".into()));
        self.set(
            "tokenizer.ggml.tokens",
            list(|token| Text(token.text.clone())),
        );
        self.set("tokenizer.ggml.scores", list(|token| F32(token.score)));
        self.set(
            "tokenizer.ggml.token_type",
            list(|token| I32(token.kind as i32)),
        );
        self.set("tokenizer.ggml.bos_token_id", U32(BOS));
        self.set("tokenizer.ggml.eos_token_id", U32(EOS));
        if chat {
            self.set("tokenizer.ggml.eot_token_id", U32(END_OF_TURN));
            self.set("tokenizer.chat_template", Text(CHAT_TEMPLATE.into()));
        }
    }

    pub fn write(&self, path: &Path) {
        fs::write(path, self.to_bytes()).expect("writing a GGUF");
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let alignment = if let Some(U32(bytes)) = self.keys.get("general.alignment") {
            *bytes as usize
        } else {
            32
        };
        let pad =
            |bytes: &mut Vec<u8>| bytes.resize(bytes.len().next_multiple_of(alignment.max(1)), 0);
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        let mut data = Vec::new();
        put_size(&mut header, self.tensors.len());
        put_size(&mut header, self.keys.len());
        for (key, value) in &self.keys {
            put_text(&mut header, key);
            header.extend(value.type_number().to_le_bytes());
            value.put(&mut header);
        }
        for tensor in &self.tensors {
            put_text(&mut header, &tensor.name);
            header.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor
                .shape
                .iter()
                .rev()
                .for_each(|size| put_size(&mut header, *size));
            header.extend(ggml_type(tensor.ty).to_le_bytes());
            put_size(&mut header, data.len());
            data.extend(&tensor.bytes);
            pad(&mut data);
        }
        pad(&mut header);
        [header, data].concat()
    }
}

impl GgufValue {
    fn type_number(&self) -> u32 {
        match self {
            U32(_) => 4,
            I32(_) => 5,
            F32(_) => 6,
            Self::Bool(_) => 7,
            Text(_) => 8,
            List(_) => 9,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            U32(number) => out.extend(number.to_le_bytes()),
            I32(number) => out.extend(number.to_le_bytes()),
            F32(number) => out.extend(number.to_le_bytes()),
            Self::Bool(flag) => out.push((*flag).into()),
            Text(text) => put_text(out, text),
            List(items) => {
                out.extend(items.first().map_or(0, Self::type_number).to_le_bytes());
                put_size(out, items.len());
                items.iter().for_each(|item| item.put(out));
            }
        }
    }
}

fn put_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_size(out, text.len());
    out.extend(text.as_bytes());
}

fn ggml_type(ty: WeightType) -> u32 {
    match ty {
        WeightType::F32 => 0,
        WeightType::F16 => 1,
        WeightType::Q4_0 => 2,
        WeightType::Q5_0 => 6,
        WeightType::Q8_0 => 8,
        WeightType::Q4_K => 12,
        WeightType::Q6_K => 14,
        WeightType::Q4_1 => 3,
        WeightType::Q5_1 => 7,
        WeightType::Q2_K => 10,
        WeightType::Q3_K => 11,
        WeightType::Q5_K => 13,
        WeightType::IQ4_NL => 20,
        WeightType::IQ4_XS => 23,
        WeightType::BF16 => 30,
        WeightType::MXFP4 => 39,
    }
}
