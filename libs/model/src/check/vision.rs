//! Refuses a vision tower that backends could not run.

use super::{Checked, check_rope, positive, refuse_if, size};
use crate::layer::*;
use crate::lower::MAX_PATCHES;
use crate::spec::ModelSpec;
use crate::vision::*;

const MAX_SIDE: usize = 1 << 14;
/// A step must hold a tile whose tokens all see each other.
const MAX_WHOLE_TILE_TOKENS: usize = 1 << 12;

impl ModelSpec {
    pub(super) fn check_vision(&self) -> Checked {
        let Some(vision) = &self.vision else {
            return Ok(());
        };
        let tower = &vision.tower;
        check_tower(tower)?;
        check_processor(vision)?;
        refuse_if(
            self.pooling().is_some() || tower.taps.len() >= self.layers.len(),
            "a vision tower needs a model that makes text, with more layers than it has taps",
        )?;
        refuse_if(
            self.whole_tile_tokens() > 0
                && (self.attentions().count() < self.layers.len() || !tower.taps.is_empty()),
            "a tile's tokens see each other in a model with recurrent layers or taps",
        )?;
        refuse_if(
            self.whole_tile_tokens() > MAX_WHOLE_TILE_TOKENS,
            "a tile that must fit in one step has more than 4096 tokens",
        )
    }
}

fn check_processor(vision: &VisionSpec) -> Checked {
    let tower = &vision.tower;
    let patches = vision
        .most_tile_tokens()
        .saturating_mul(tower.patches_per_token());
    size("the number of patches in a tile", patches, MAX_PATCHES)?;
    let fits = match vision.processor {
        Processor::SmolVlm {
            longest_edge, tile, ..
        } => {
            size("the longest edge of an image", longest_edge, MAX_SIDE)?;
            tile.is_multiple_of(tower.token_side())
        }
        Processor::Gemma3 { side } => side.is_multiple_of(tower.token_side()),
        Processor::Gemma4 { .. } => true,
        Processor::Qwen {
            least_pixels,
            most_pixels,
        } => least_pixels <= most_pixels,
    };
    refuse_if(!fits, "the sizes of its images do not fit its vision tower")
}

fn check_tower(tower: &TowerSpec) -> Checked {
    size("the vision tower's width", tower.width, 1 << 13)?;
    size("the size of a patch", tower.patch_size, 64)?;
    size("the patches on a token's side", tower.merge_size, 8)?;
    let (PatchPositions::Grid { side: len } | PatchPositions::Axes { len }) = tower.positions;
    let most = if matches!(tower.positions, PatchPositions::Grid { .. }) {
        1 << 10
    } else {
        1 << 16
    };
    size("the number of a patch's positions", len, most)?;
    positive(tower.deviation)?;
    ModelSpec::check_layer_count(tower.layers.len())?;
    let encoder = tower.as_encoder();
    encoder.ropes.iter().try_for_each(check_rope)?;
    let first = tower.layers[0].attention();
    for (index, layer) in tower.layers.iter().enumerate() {
        encoder.check_layer(index, layer)?;
        let is_plain = layer.attention().is_some_and(|own| {
            let has_extras = own.is_gated || own.has_sinks || own.latent.is_some();
            own.mask == Mask::Bidirectional
                && !has_extras
                && own.kv_from.is_none()
                && (own.rope.is_none() || own.head_size.is_multiple_of(4))
        });
        refuse_if(
            !is_plain
                || layer.attention() != first
                || layer.ffn.experts().is_some()
                || layer.norms.placement == NormPlacement::Stream,
            "the vision tower's layers are not plain encoder layers of one shape",
        )?;
    }
    for merger in tower
        .taps
        .iter()
        .map(|tap| &tap.merger)
        .chain([&tower.merger])
    {
        positive([merger.epsilon])?;
    }
    refuse_if(
        tower
            .taps
            .iter()
            .any(|tap| tap.after_layer >= tower.layers.len()),
        "a tap follows a layer that the vision tower lacks",
    )?;
    let mut matrices = tower.limits.iter().flat_map(|own| {
        [
            own.query, own.key, own.value, own.output, own.gate, own.up, own.down,
        ]
    });
    let is_range = |[least, most]: Limits| least.is_finite() && most.is_finite() && least <= most;
    refuse_if(
        !matrices.all(|limits| is_range(limits.input) && is_range(limits.output))
            || ![0, tower.layers.len()].contains(&tower.limits.len()),
        "the vision tower's limits are not a finite range for each matrix",
    )
}
