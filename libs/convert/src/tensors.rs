//! Matches a source's tensors with those that the model needs, leaving none over.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use jitllm_container::{Layout, ModelSpec, TensorPlan, WeightType, names};

use crate::Error;
use crate::family::Rule::{self, *};
use crate::input::Input;

/// What is done to a source's values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Nothing,
    PlusOne,
    Zeros,
}

/// A tensor whose bytes are known to lie within its file.
#[derive(Clone)]
pub(crate) struct SourceTensor {
    pub name: String,
    pub input: Rc<Input>,
    pub offset: u64,
    pub bytes: u64,
    pub ty: WeightType,
    /// Outermost first.
    pub shape: Vec<u64>,
    pub change: Change,
}

pub(crate) type SourceTensors = BTreeMap<String, SourceTensor>;

impl SourceTensor {
    pub fn new(
        name: String,
        input: &Rc<Input>,
        offset: u64,
        ty: WeightType,
        shape: Vec<u64>,
    ) -> Result<Self, Error> {
        let block_len = ty.block_len() as u64;
        let bytes = (shape
            .iter()
            .try_fold(1u64, |count, size| count.checked_mul(*size)))
        .filter(|_| shape.last().unwrap_or(&1).is_multiple_of(block_len))
        .and_then(|count| (count / block_len).checked_mul(ty.block_bytes() as u64))
        .ok_or_else(|| {
            Error::damaged(
                &input.path,
                format!("{ty} tensor {name:?} has the impossible shape {shape:?}"),
            )
        })?;
        input.check_holds(offset, bytes)?;
        Ok(Self {
            name,
            input: input.clone(),
            offset,
            bytes,
            ty,
            shape,
            change: Change::Nothing,
        })
    }

    pub fn add_to(self, tensors: &mut SourceTensors) -> Result<(), Error> {
        match tensors.insert(self.name.clone(), self) {
            Some(first) => Err(first.damaged("appears twice")),
            None => Ok(()),
        }
    }

    pub fn damaged(&self, what: &str) -> Error {
        Error::damaged(&self.input.path, format!("tensor {:?} {what}", self.name))
    }

    pub fn check_shape(&self, wanted: &[usize]) -> Result<(), Error> {
        if self
            .shape
            .iter()
            .copied()
            .eq(wanted.iter().map(|size| *size as u64))
        {
            return Ok(());
        }
        Err(self.damaged(&format!(
            "has the shape {:?} where the model's settings imply {wanted:?}",
            self.shape
        )))
    }

    pub fn has_same_contents(&self, other: &Self) -> Result<bool, Error> {
        const CHUNK: u64 = 1 << 20;
        if (self.ty, &self.shape) != (other.ty, &other.shape) {
            return Ok(false);
        }
        for at in (0..self.bytes).step_by(CHUNK as usize) {
            let read = |tensor: &Self| {
                tensor
                    .input
                    .read_metadata(tensor.offset + at, CHUNK.min(self.bytes - at))
            };
            if read(self)? != read(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Part of its outermost dimension.
    pub fn rows(&self, first: usize, count: usize) -> Result<Self, Error> {
        let [first, count] = [first, count].map(|number| number as u64);
        let all = self.shape.first().copied().unwrap_or(0);
        if first.saturating_add(count) > all
            || all == 0
            || self.shape.len() == 1 && self.ty.is_quantised()
        {
            return Err(self.damaged(&format!(
                "has the shape {:?}, which lacks rows that the model's settings imply",
                self.shape
            )));
        }
        let each = self.bytes / all;
        let shape = [&[count], &self.shape[1..]].concat();
        Ok(Self {
            offset: self.offset + first * each,
            bytes: count * each,
            shape,
            ..self.clone()
        })
    }

    /// One entry of its outermost dimension, without that dimension.
    pub fn entry(&self, index: usize) -> Result<Self, Error> {
        self.rows(index, 1).map(|one| Self {
            shape: one.shape[1..].to_vec(),
            ..one
        })
    }

    fn check_rows(&self, count: usize) -> Result<(), Error> {
        let inner = self.shape.iter().skip(1).map(|size| *size as usize);
        self.check_shape(&Vec::from_iter([count].into_iter().chain(inner)))
    }

    /// Cuts it into matrices with so many rows each.
    fn cut(&self, counts: &[usize]) -> Result<Vec<Self>, Error> {
        self.check_rows(counts.iter().sum())?;
        counts
            .iter()
            .scan(0, |next, count| {
                Some(self.rows(std::mem::replace(next, *next + count), *count))
            })
            .collect()
    }
}

/// Pairs each of a checked spec's tensors with its source, which has the container's name for it.
pub(crate) fn match_tensors(
    path: &Path,
    spec: &ModelSpec,
    mut tensors: SourceTensors,
) -> Result<Vec<(TensorPlan, SourceTensor)>, Error> {
    let mut matched = Vec::new();
    for plan in spec.tensors() {
        let tensor = tensors
            .remove(&plan.name)
            .ok_or_else(|| Error::damaged(path, format!("tensor {} is missing", plan.name)))?;
        match plan.layout {
            Layout::Vector => tensor.check_shape(&[plan.cols])?,
            Layout::Panel16 => tensor.check_shape(&[plan.rows, plan.cols])?,
        }
        matched.push((plan, tensor));
    }
    match tensors.values().next() {
        None => Ok(matched),
        Some(SourceTensor { name, input, .. }) => {
            let kind = if name.ends_with(".bias") {
                "bias"
            } else {
                "unexpected"
            };
            Err(Error::unsupported(
                &input.path,
                format!("the {kind} tensor {name:?}"),
            ))
        }
    }
}

/// Lets the weights decide which matrices have biases and whether the head is tied, and drops what is not needed.
pub(crate) fn settle(
    path: &Path,
    spec: &mut ModelSpec,
    tensors: &mut SourceTensors,
) -> Result<(), Error> {
    use names::*;
    let matrices = [
        ATTN_Q,
        ATTN_K,
        ATTN_V,
        ATTN_OUTPUT,
        FFN_GATE,
        FFN_UP,
        FFN_DOWN,
    ]
    .into_iter();
    spec.traits.biases = matrices
        .filter(|part| tensors.contains_key(&bias_of(&in_layer(0, part))))
        .map(Into::into)
        .collect();
    spec.tied_output = !tensors.contains_key(OUTPUT) && spec.traits.pooling.is_none();
    if spec.traits.pooling.is_some() {
        tensors.retain(|name, _| name != OUTPUT && !name.starts_with("lm_head."));
    }
    if let Some(positions) = tensors.get(POSITIONS).filter(|_| spec.traits.encoder) {
        // A text is always of the first type. DistilBERT has no types.
        let first = match tensors.get(TOKEN_TYPE) {
            Some(types) if types.shape.len() == 1 => types.clone(),
            Some(types) => types.entry(0)?,
            None => SourceTensor {
                change: Change::Zeros,
                ..positions.entry(0)?
            },
        };
        tensors.insert(TOKEN_TYPE.into(), first);
    }
    spec.check().map_err(|why| Error::damaged(path, why))
}

/// What one tensor becomes. One that no rule names keeps its name.
fn apply_rules(
    spec: &ModelSpec,
    rules: &[&[Rule]],
    name: &str,
    tensor: SourceTensor,
) -> Result<Vec<(String, SourceTensor)>, Error> {
    let (stem, is_bias) = match name.rsplit_once('.') {
        Some((stem, "weight" | "gamma")) => (stem, false),
        Some((stem, "bias" | "beta")) => (stem, true),
        _ => (name, false),
    };
    let numbers: Vec<usize> = stem
        .split('.')
        .filter_map(|part| part.parse().ok())
        .collect();
    let pattern = stem
        .split('.')
        .map(|part| {
            if part.parse::<usize>().is_ok() {
                "#"
            } else {
                part
            }
        })
        .collect::<Vec<_>>()
        .join(".");
    let rule = rules.iter().copied().flatten().find(|rule| {
        let (Model(from, _)
        | Layer(from, _)
        | Fused(from, _)
        | Expert(from, _)
        | Stacked(from, _)
        | LastNorm(from)) = rule;
        *from == pattern
    });
    let layer = numbers.first().copied().unwrap_or(0);
    let Some(rule) = rule.filter(|_| layer < spec.layers) else {
        return Ok(vec![(name.into(), tensor)]);
    };
    let cut = |tensor: &SourceTensor, parts: &[&str]| {
        tensor.cut(&Vec::from_iter(
            parts
                .iter()
                .map(|part| spec.adjustment(layer, part).outputs),
        ))
    };
    let renamed = match *rule {
        Model(_, to) => vec![(to.to_owned(), tensor)],
        Layer(_, part) => vec![(names::in_layer(layer, part), tensor)],
        Expert(_, part) => {
            vec![(
                names::in_expert(layer, numbers.get(1).copied().unwrap_or(0), part),
                tensor,
            )]
        }
        LastNorm(_) if layer + 1 == spec.layers => vec![(names::OUTPUT_NORM.to_owned(), tensor)],
        LastNorm(_) => vec![(names::in_layer(layer + 1, names::ATTN_NORM), tensor)],
        Fused(_, parts) => parts
            .iter()
            .map(|part| names::in_layer(layer, part))
            .zip(cut(&tensor, parts)?)
            .collect(),
        Stacked(_, parts) => {
            let count = spec.experts.map_or(0, |experts| experts.count);
            let mut all = Vec::new();
            tensor.check_rows(count)?;
            for expert in 0..count {
                let names = parts
                    .iter()
                    .map(|part| names::in_expert(layer, expert, part));
                let entry = tensor.entry(expert)?;
                all.extend(names.zip(cut(&entry, parts)?));
            }
            all
        }
    };
    Ok(renamed
        .into_iter()
        .map(|(name, tensor)| (if is_bias { names::bias_of(&name) } else { name }, tensor))
        .collect())
}

/// Gives tensors the container's names.
pub(crate) fn rename(
    spec: &ModelSpec,
    rules: &[&[Rule]],
    tensors: impl IntoIterator<Item = (String, SourceTensor)>,
) -> Result<SourceTensors, Error> {
    let mut renamed = SourceTensors::new();
    for (name, tensor) in tensors {
        for (name, tensor) in apply_rules(spec, rules, &name, tensor)? {
            if let Some(first) = renamed.insert(name, tensor) {
                return Err(first.damaged("appears again under another name"));
            }
        }
    }
    Ok(renamed)
}
