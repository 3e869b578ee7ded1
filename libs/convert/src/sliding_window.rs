//! A sliding window as a source states it: one size, and the layers that have it.

use jitllm_model::{Mask, ModelSpec, Rope};

pub(crate) struct SlidingWindow {
    pub size: usize,
    /// For each layer.
    pub slides: Vec<bool>,
}

impl SlidingWindow {
    /// Sets the mask of every layer. An encoder's window has half of its size on either side.
    pub fn apply(&self, spec: &mut ModelSpec) {
        for (attention, slides) in spec.attentions_mut().zip(&self.slides) {
            attention.mask = match (attention.mask.is_causal(), slides) {
                (true, true) => Mask::Window(self.size),
                (true, false) => Mask::Causal,
                (false, true) => Mask::Around(self.size / 2),
                (false, false) => Mask::Bidirectional,
            };
        }
    }

    /// Gives the sliding layers a RoPE of their own, which is not scaled for long contexts.
    pub fn use_own_rope(&self, spec: &mut ModelSpec, theta: f32) {
        let index = spec.ropes.len();
        spec.ropes.push(Rope::plain(
            theta,
            spec.ropes[0].dims,
            spec.ropes[0].pairing,
        ));
        for (attention, slides) in spec.attentions_mut().zip(&self.slides) {
            if *slides {
                attention.rope = Some(index);
            }
        }
    }
}
