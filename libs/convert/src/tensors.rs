//! Matches a source's tensors with those that the model needs, leaving none over.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use jitllm_container::{Layout, ModelSpec, TensorPlan, WeightType, names};

use crate::Error;
use crate::input::Input;

/// How a source names a tensor, and what the container calls it. `#` stands for the layer.
pub(crate) enum Rule {
    Model(&'static str, &'static str),
    Layer(&'static str, &'static str),
    /// Shaped experts x rows x columns, with each expert's rows shared equally among the parts.
    Stacked(&'static str, &'static [&'static str]),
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
        let bytes = (shape.iter().try_fold(1u64, |count, size| count.checked_mul(*size)))
            .filter(|_| shape.last().unwrap_or(&1).is_multiple_of(block_len))
            .and_then(|count| (count / block_len).checked_mul(ty.block_bytes() as u64))
            .ok_or_else(|| {
                Error::damaged(
                    &input.path,
                    format!("{ty} tensor {name:?} has the impossible shape {shape:?}"),
                )
            })?;
        input.check_holds(offset, bytes)?;
        Ok(Self { name, input: input.clone(), offset, bytes, ty, shape })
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
        if self.shape.iter().copied().eq(wanted.iter().map(|size| *size as u64)) {
            return Ok(());
        }
        Err(self
            .damaged(&format!("has the shape {:?} where the model's settings imply {wanted:?}", self.shape)))
    }

    pub fn has_same_contents(&self, other: &Self) -> Result<bool, Error> {
        const CHUNK: u64 = 1 << 20;
        if (self.ty, &self.shape) != (other.ty, &other.shape) {
            return Ok(false);
        }
        for at in (0..self.bytes).step_by(CHUNK as usize) {
            let read =
                |tensor: &Self| tensor.input.read_metadata(tensor.offset + at, CHUNK.min(self.bytes - at));
            if read(self)? != read(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Cuts a stack into `experts * parts` matrices, in the order stored.
    fn unstack(&self, experts: usize, parts: usize) -> Result<impl Iterator<Item = Self>, Error> {
        let (experts, parts) = (experts as u64, parts as u64);
        match self.shape[..] {
            [count, rows, cols] if count == experts && count > 0 && rows.is_multiple_of(parts) => {
                let bytes = self.bytes / (experts * parts);
                Ok((0..experts * parts).map(move |index| Self {
                    offset: self.offset + index * bytes,
                    bytes,
                    shape: vec![rows / parts, cols],
                    ..self.clone()
                }))
            }
            _ => Err(self.damaged(&format!(
                "has the shape {:?}, which is not a stack of {experts} experts",
                self.shape
            ))),
        }
    }
}

/// Pairs each of a checked spec's tensors with its source. One that no rule names keeps its name.
pub(crate) fn match_tensors(
    path: &Path,
    spec: &ModelSpec,
    rules: &[&[Rule]],
    tensors: SourceTensors,
) -> Result<Vec<(TensorPlan, SourceTensor)>, Error> {
    let mut tensors = rename(spec, rules, tensors)?;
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
            let kind = if name.ends_with(".bias") { "bias" } else { "unexpected" };
            Err(Error::unsupported(&input.path, format!("the {kind} tensor {name:?}")))
        }
    }
}

fn rename(spec: &ModelSpec, rules: &[&[Rule]], mut tensors: SourceTensors) -> Result<SourceTensors, Error> {
    let mut renamed = Vec::new();
    let mut take = |pattern: &str, layer: usize| tensors.remove(&pattern.replace('#', &layer.to_string()));
    for rule in rules.iter().copied().flatten() {
        for layer in 0..spec.layers {
            match *rule {
                Rule::Model(from, to) => {
                    renamed.extend(take(from, layer).map(|tensor| (to.to_owned(), tensor)))
                }
                Rule::Layer(from, part) => {
                    renamed.extend(take(from, layer).map(|tensor| (names::in_layer(layer, part), tensor)))
                }
                Rule::Stacked(from, parts) => {
                    let Some(stack) = take(from, layer) else { continue };
                    let experts = spec.experts.map_or(0, |experts| experts.count);
                    let name =
                        |index| names::in_expert(layer, index / parts.len(), parts[index % parts.len()]);
                    renamed.extend((0..).map(name).zip(stack.unstack(experts, parts.len())?));
                }
            }
        }
    }
    for (name, tensor) in renamed {
        if let Some(first) = tensors.insert(name, tensor) {
            return Err(first.damaged("appears again under another name"));
        }
    }
    Ok(tensors)
}
