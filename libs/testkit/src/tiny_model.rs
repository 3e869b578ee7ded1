//! The description of a tiny model, and its seeded weights.

use std::path::Path;

use fastrand::Rng;
use jitllm_container::{TokenKind, WeightType, seeded};
use jitllm_model::names::{self, *};

use crate::{Gguf, checkpoint, vocabulary};

pub(crate) const NORM_EPSILON: f32 = 1e-5;
/// Granite's factors. All differ from llama's and from each other, so that a mix-up shows.
pub(crate) const EMBEDDING_MULTIPLIER: f32 = 1.5;
pub(crate) const ATTENTION_MULTIPLIER: f32 = 0.1875;
pub(crate) const RESIDUAL_MULTIPLIER: f32 = 0.75;
pub(crate) const LOGITS_SCALING: f32 = 2.0;

/// Greedy decoding keeps to word pieces, so it gives valid text and runs until its limit.
#[derive(Clone, Debug)]
pub struct TinyModel {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub context: usize,
    /// Its blocks must divide `width`. Any other matrix that they do not divide is F16.
    pub weights: WeightType,
    pub tied: bool,
    /// Adds `<|im_start|>` (510), the end token `<|im_end|>` (511) and a ChatML template.
    pub chat: bool,
    /// How many experts there are, and how many a token uses. This makes it a `granitemoe`.
    pub experts: Option<(usize, usize)>,
    pub seed: u64,
}

/// A tensor with GGUF's name and bytes.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub ty: WeightType,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn vector(name: &str, values: &[f32]) -> Self {
        let bytes = values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect();
        Self {
            name: name.into(),
            ty: WeightType::F32,
            shape: vec![values.len()],
            bytes,
        }
    }
}

impl TinyModel {
    /// The shape of llama2.c's smallest model.
    pub fn stories260k() -> Self {
        Self {
            layers: 5,
            width: 64,
            ffn_width: 172,
            heads: 8,
            kv_heads: 4,
            head_size: 8,
            context: 2048,
            weights: WeightType::F32,
            tied: false,
            chat: false,
            experts: None,
            seed: 260,
        }
    }

    pub fn write_gguf(&self, path: &Path) {
        self.gguf().write(path);
    }

    /// The GGUF, for a test to alter before writing it.
    pub fn gguf(&self) -> Gguf {
        Gguf::of(self)
    }

    /// Writes the same model as transformers would. The weights must be floats.
    pub fn write_checkpoint(&self, folder: &Path) {
        checkpoint::write(self, folder);
    }

    pub(crate) fn architecture(&self) -> &'static str {
        if self.experts.is_some() {
            "granitemoe"
        } else {
            "llama"
        }
    }

    pub(crate) fn tensors(&self) -> Vec<Tensor> {
        assert!(
            self.width.is_multiple_of(self.weights.block_len()),
            "{} blocks do not divide the width",
            self.weights
        );
        let rng = &mut Rng::with_seed(self.seed);
        let mut tensors = vec![self.token_table(EMBEDDING, self.tied, rng)];
        for layer in 0..self.layers {
            tensors.extend(self.layer(layer, rng));
        }
        // Random signs stop a tied head from favouring the token that it has just read.
        let size = 3.0 / (self.width as f32).sqrt();
        let norm: Vec<f32> = (0..self.width)
            .map(|_| if rng.bool() { size } else { -size })
            .collect();
        tensors.push(Tensor::vector(OUTPUT_NORM, &norm));
        tensors.extend((!self.tied).then(|| self.token_table(OUTPUT, true, rng)));
        tensors
    }

    fn token_table(&self, name: &str, is_head: bool, rng: &mut Rng) -> Tensor {
        let row = |token: vocabulary::Token| {
            let deviation = if is_head && token.kind != TokenKind::Normal {
                0.25
            } else {
                1.0
            };
            seeded::draw(self.weights, 1, self.width, deviation, rng)
        };
        let bytes = vocabulary::tokens(self.chat)
            .into_iter()
            .flat_map(row)
            .collect();
        Tensor {
            name: name.into(),
            ty: self.weights,
            shape: vec![vocabulary::SIZE, self.width],
            bytes,
        }
    }

    fn layer(&self, layer: usize, rng: &mut Rng) -> Vec<Tensor> {
        let Self {
            width,
            ffn_width,
            weights,
            ..
        } = *self;
        let queries = self.heads * self.head_size;
        let keys = self.kv_heads * self.head_size;
        let mut norm = |part| {
            let values: Vec<f32> = (0..width).map(|_| 0.75 + 0.5 * rng.f32()).collect();
            Tensor::vector(&names::in_layer(layer, part), &values)
        };
        let mut tensors = vec![norm(ATTN_NORM), norm(FFN_NORM)];
        let mut matrix = |part: &str, ty: WeightType, shape: &[usize], gain: f32| {
            let (cols, outer) = shape.split_last().expect("a matrix has dimensions");
            let ty = if cols.is_multiple_of(ty.block_len()) {
                ty
            } else {
                WeightType::F16
            };
            let bytes = seeded::draw(
                ty,
                outer.iter().product(),
                *cols,
                gain / (*cols as f32).sqrt(),
                rng,
            );
            tensors.push(Tensor {
                name: names::in_layer(layer, part),
                ty,
                shape: shape.to_vec(),
                bytes,
            });
        };
        // Flat attention averages the context away, and loud attention traps greedy text in a loop.
        matrix(ATTN_Q, weights, &[queries, width], 1.5);
        matrix(ATTN_K, weights, &[keys, width], 1.0);
        matrix(ATTN_V, weights, &[keys, width], 1.0);
        matrix(ATTN_OUTPUT, weights, &[width, queries], 0.6);
        let feed_forward = [
            (FFN_GATE, ffn_width, width),
            (FFN_UP, ffn_width, width),
            (FFN_DOWN, width, ffn_width),
        ];
        for (part, rows, cols) in feed_forward {
            match self.experts {
                Some((count, _)) => {
                    matrix(&format!("{part}_exps"), weights, &[count, rows, cols], 1.0)
                }
                None => matrix(part, weights, &[rows, cols], 1.0),
            }
        }
        if let Some((count, _)) = self.experts {
            matrix(FFN_ROUTER, WeightType::F32, &[count, width], 1.0);
        }
        tensors
    }
}
