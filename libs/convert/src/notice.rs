//! Says which weights a conversion stores as another type, and what that does to their size and
//! their values.

use std::collections::BTreeMap;

use jitllm_container::WeightType;
use jitllm_sys::units::size;

use crate::Quant;
use crate::published::Published;
use crate::tensors::SourceTensor;

#[derive(Default)]
struct Sizes {
    before: u64,
    after: u64,
}

impl Sizes {
    fn add(&mut self, before: u64, after: u64) {
        self.before = self.before.saturating_add(before);
        self.after = self.after.saturating_add(after);
    }
}

fn weight_count(tensor: &SourceTensor) -> u64 {
    let blocks = tensor.bytes / tensor.ty.block_bytes() as u64;
    blocks.saturating_mul(tensor.ty.block_len() as u64)
}

pub(crate) fn stored_bytes(tensor: &SourceTensor, stored: WeightType) -> u64 {
    (weight_count(tensor) / stored.block_len() as u64).saturating_mul(stored.block_bytes() as u64)
}

/// A line for each change of type and one for the whole model, from each tensor and the type that
/// it will have. There are none if only `-quant` changes anything.
pub(crate) fn describe<'a>(
    tensors: impl IntoIterator<Item = (&'a SourceTensor, WeightType)>,
) -> Vec<String> {
    let mut changes = BTreeMap::<_, Sizes>::new();
    let mut total = Sizes::default();
    for (tensor, stored) in tensors {
        let after = stored_bytes(tensor, stored);
        match tensor.input.published() {
            Some(published) => {
                let before = published.bytes(weight_count(tensor));
                changes
                    .entry((published, stored))
                    .or_default()
                    .add(before, after);
                total.add(before, after);
            }
            None => total.add(tensor.bytes, after),
        }
    }
    let mut lines: Vec<_> = changes
        .into_iter()
        .map(|((published, stored), sizes)| describe_change(published, stored, &sizes))
        .collect();
    if !lines.is_empty() {
        lines.push(format!(
            "all weights together go from {} to about {}",
            size(total.before),
            size(total.after)
        ));
    }
    lines
}

fn describe_change(published: Published, stored: WeightType, sizes: &Sizes) -> String {
    let values = match published.change_in_percent(stored) {
        Some(percent) => format!("change by about {percent}%"),
        None => "stay the same".into(),
    };
    format!(
        "{published} weights become {stored}: they go from {} to {}, and their values {values}",
        size(sizes.before),
        size(sizes.after)
    )
}

/// The type that a tensor will have, from the headers alone. It has no place in the model yet, so
/// a matrix counts as one that `quant` gives its main type.
pub(crate) fn forecast_type(tensor: &SourceTensor, quant: Option<Quant>) -> WeightType {
    let cols = tensor.shape.last().map_or(1, |cols| *cols as usize);
    let chosen = quant.filter(|_| !tensor.ty.is_quantised());
    match chosen.and_then(|quant| quant.main_type(cols)) {
        _ if tensor.shape.len() < 2 => WeightType::F32,
        Some(ty) => ty,
        None => crate::source_model::default_type(tensor, cols),
    }
}
