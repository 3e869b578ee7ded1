//! Gives a source's tensors the names that a `.jlm` has for them, and cuts up those that are fused.

use std::collections::HashMap;

use jitllm_container::TensorPlan;
use jitllm_model::{FeedForward, LayerSpec, ModelSpec, names};

use crate::Error;
use crate::tensors::{SourceTensor, SourceTensors};

/// A source's name for a tensor, and what a `.jlm` calls it.
///
/// The source's name is written without `.weight` or `.bias`, and with `#` for each number. The
/// first rule that matches is taken, and a tensor that no rule matches keeps its name.
pub(crate) enum Rule {
    /// A tensor outside the layers.
    Model(&'static str, &'static str),
    Layer(&'static str, &'static str),
    /// The rows of several matrices of a layer, one after another.
    Fused(&'static str, &'static [&'static str]),
    Expert(&'static str, &'static str),
    /// All experts of a layer, shaped experts x rows x columns. An expert's rows may be fused.
    /// Their biases stay one tensor.
    Stacked(&'static str, &'static [&'static str]),
    /// The norm that ends an encoder's layer, which a `.jlm` counts as the start of the next.
    LastNorm(&'static str),
    /// A layer's bias, whatever the source's name ends with.
    Bias(&'static str, &'static str),
    /// A tensor of a layer that needs more than a new name.
    Rearranged(
        &'static str,
        fn(Place, SourceTensor) -> Result<Named, Error>,
    ),
}

/// The layer that a tensor belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub spec: &'a ModelSpec,
    pub index: usize,
}

impl Place<'_> {
    pub fn layer(&self) -> &LayerSpec {
        &self.spec.layers[self.index]
    }

    /// In a layer that has a shared expert, a dense network can only be that.
    pub fn name(&self, part: &str) -> String {
        let has_shared = matches!(self.layer().ffn, FeedForward::Moe(moe) if moe.shared.is_some());
        let part = match part {
            names::FFN_GATE if has_shared => names::SHARED_GATE,
            names::FFN_UP if has_shared => names::SHARED_UP,
            names::FFN_DOWN if has_shared => names::SHARED_DOWN,
            part => part,
        };
        names::in_layer(self.index, part)
    }
}

impl Rule {
    fn pattern(&self) -> &'static str {
        match *self {
            Self::Model(pattern, _)
            | Self::Layer(pattern, _)
            | Self::Fused(pattern, _)
            | Self::Expert(pattern, _)
            | Self::Stacked(pattern, _)
            | Self::Bias(pattern, _)
            | Self::Rearranged(pattern, _)
            | Self::LastNorm(pattern) => pattern,
        }
    }
}

pub(crate) type Named = Vec<(String, SourceTensor)>;

struct Renamer<'a> {
    spec: &'a ModelSpec,
    rules: &'a [&'a [Rule]],
    /// Of each tensor that the model needs.
    rows: HashMap<String, usize>,
}

/// `spec` must have been checked.
pub(crate) fn rename(
    spec: &ModelSpec,
    rules: &[&[Rule]],
    tensors: impl IntoIterator<Item = (String, SourceTensor)>,
) -> Result<SourceTensors, Error> {
    let rows = TensorPlan::all(spec)
        .map(|plan| (plan.name, plan.rows))
        .collect();
    let renamer = Renamer { spec, rules, rows };
    let mut renamed = SourceTensors::new();
    for (name, tensor) in tensors {
        for (name, tensor) in renamer.apply(&name, tensor)? {
            if let Some(first) = renamed.insert(name, tensor) {
                return Err(first.damaged("appears again under another name"));
            }
        }
    }
    Ok(renamed)
}

impl Renamer<'_> {
    fn apply(&self, name: &str, tensor: SourceTensor) -> Result<Named, Error> {
        let (stem, is_bias) = match name.rsplit_once('.') {
            Some((stem, "weight" | "gamma")) => (stem, false),
            Some((stem, "bias" | "beta")) => (stem, true),
            _ => (name, false),
        };
        let mut numbers: Vec<usize> = Vec::new();
        let mut pattern = Vec::new();
        for word in stem.split('.') {
            let number = word.parse::<usize>().ok();
            numbers.extend(number);
            pattern.push(if number.is_some() { "#" } else { word });
        }
        let pattern = pattern.join(".");
        let layer = numbers.first().copied().unwrap_or(0);
        let expert = numbers.get(1).copied().unwrap_or(0);
        let mut rules = self.rules.iter().copied().flatten();
        let rule = rules.find(|rule| rule.pattern() == pattern);
        let Some(rule) = rule.filter(|_| layer < self.spec.layers.len()) else {
            return Ok(vec![(name.into(), tensor)]);
        };
        let mut renamed = match *rule {
            Rule::Stacked(_, [part]) if is_bias => vec![(names::in_layer(layer, part), tensor)],
            _ => self.follow(rule, layer, expert, tensor)?,
        };
        if is_bias || matches!(rule, Rule::Bias(..)) {
            for (name, _) in &mut renamed {
                *name = names::bias_of(name);
            }
        }
        Ok(renamed)
    }

    fn follow(
        &self,
        rule: &Rule,
        layer: usize,
        expert: usize,
        tensor: SourceTensor,
    ) -> Result<Named, Error> {
        let place = Place {
            spec: self.spec,
            index: layer,
        };
        let name = match *rule {
            Rule::Model(_, name) => name.to_owned(),
            Rule::Layer(_, part) | Rule::Bias(_, part) => place.name(part),
            Rule::Rearranged(_, rearrange) => return rearrange(place, tensor),
            Rule::Expert(_, part) => names::in_expert(layer, expert, part),
            Rule::LastNorm(_) if layer + 1 == self.spec.layers.len() => {
                names::OUTPUT_NORM.to_owned()
            }
            Rule::LastNorm(_) => names::in_layer(layer + 1, names::ATTN_NORM),
            Rule::Fused(_, parts) => {
                return self.cut(&tensor, parts.iter().map(|part| place.name(part)));
            }
            Rule::Stacked(_, parts) => {
                let count = self.spec.layers[layer]
                    .ffn
                    .experts()
                    .map_or(0, |experts| experts.count);
                tensor.check_rows(count)?;
                let mut all = Vec::new();
                for expert in 0..count {
                    let names = parts
                        .iter()
                        .map(|part| names::in_expert(layer, expert, part));
                    all.extend(self.cut(&tensor.entry(expert)?, names)?);
                }
                return Ok(all);
            }
        };
        Ok(vec![(name, tensor)])
    }

    /// Cuts a tensor into those with these names.
    fn cut(
        &self,
        tensor: &SourceTensor,
        names: impl Iterator<Item = String>,
    ) -> Result<Named, Error> {
        let mut parts = Vec::new();
        let mut total = 0;
        for name in names {
            let Some(&rows) = self.rows.get(&name) else {
                return Err(tensor.out_of_place());
            };
            parts.push((name, total, rows));
            total += rows;
        }
        tensor.check_rows(total)?;
        parts
            .into_iter()
            .map(|(name, first, rows)| Ok((name, tensor.rows(first, rows)?)))
            .collect()
    }
}
