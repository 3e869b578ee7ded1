//! A model whose reply is known, for APIs in which nothing can be forced.

use jitllm_container::{TokenKind, WeightType};
use jitllm_model::names::{ATTN_OUTPUT, EMBEDDING, FFN_DOWN, OUTPUT, OUTPUT_NORM};

use crate::vocabulary::{EOS, SIZE};
use crate::{Gguf, Tensor, TinyModel};

const FIRST_PIECE: usize = 490;

impl TinyModel {
    /// It answers every prompt with `pieces`, each of which is one token. Its layers add nothing,
    /// so each token follows from the one before.
    pub fn reciting(&self, pieces: &[&str]) -> Gguf {
        assert!(self.weights == WeightType::F32 && !self.tied);
        let mut gguf = self.gguf();
        // Token `FIRST_PIECE + i` lies along axis `i + 1`, and every other one along axis 0.
        let mut embedding = vec![0.0; SIZE * self.width];
        let mut output = embedding.clone();
        for id in 0..SIZE {
            let piece = id.checked_sub(FIRST_PIECE).filter(|i| *i < pieces.len());
            embedding[id * self.width + piece.map_or(0, |i| i + 1)] = 1.0;
        }
        for (index, piece) in pieces.iter().enumerate() {
            gguf.replace_token(FIRST_PIECE + index, piece, TokenKind::Normal);
            output[(FIRST_PIECE + index) * self.width + index] = 9.0;
        }
        output[EOS as usize * self.width + pieces.len()] = 9.0;
        for tensor in &mut gguf.tensors {
            let bytes = |values: &[f32]| Tensor::vector("", values).bytes;
            match tensor.name.as_str() {
                EMBEDDING => tensor.bytes = bytes(&embedding),
                OUTPUT => tensor.bytes = bytes(&output),
                OUTPUT_NORM => tensor.bytes = bytes(&vec![1.0; self.width]),
                name if name.contains(ATTN_OUTPUT) || name.contains(FFN_DOWN) => {
                    tensor.bytes.fill(0)
                }
                _ => {}
            }
        }
        gguf
    }
}
