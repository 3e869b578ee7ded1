//! Matches a source's tensors with those that the model needs, leaving none over.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::rc::Rc;

use jitllm_container::{Layout, TensorPlan, WeightType};
use jitllm_model::{HeadOutput, ModelSpec, names};

use crate::Error;

use crate::input::Input;

/// A tensor of one value, which becomes a layer's `output_scale`.
pub(crate) const OUTPUT_SCALE: &str = "layer_output_scale";

/// What is done to a source's values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transform {
    None,
    PlusOne,
    Zeros,
    Times(f32),
    /// `-exp(x)`, which turns a checkpoint's `A_log` into a rate of decay.
    MinusExp,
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
    pub transform: Transform,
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
            transform: Transform::None,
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

    pub fn out_of_place(&self) -> Error {
        self.damaged("has no place in the model")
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
        let first = first as u64;
        let count = count as u64;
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

    pub fn check_rows(&self, count: usize) -> Result<(), Error> {
        let inner = self.shape.iter().skip(1).map(|size| *size as usize);
        self.check_shape(&Vec::from_iter([count].into_iter().chain(inner)))
    }

    /// The values of a vector that is a setting, such as RoPE's divisors.
    pub fn read_vector(&self, len: usize) -> Result<Vec<f32>, Error> {
        self.check_shape(&[len])?;
        let bytes = self.input.read_metadata(self.offset, self.bytes)?;
        let mut values = vec![0.0; len];
        self.ty.dequantise(&bytes, &mut values);
        Ok(values)
    }
}

/// Pairs each of a checked spec's tensors with its source, which has the `.jlm` name for it.
pub(crate) fn match_tensors(
    path: &Path,
    spec: &ModelSpec,
    tensors: SourceTensors,
) -> Result<Vec<(TensorPlan, SourceTensor)>, Error> {
    match_plans(path, TensorPlan::all(spec), tensors)
}

pub(crate) fn match_plans(
    path: &Path,
    plans: impl Iterator<Item = TensorPlan>,
    mut tensors: SourceTensors,
) -> Result<Vec<(TensorPlan, SourceTensor)>, Error> {
    let mut matched = Vec::new();
    for plan in plans {
        let tensor = tensors
            .remove(&plan.name)
            .ok_or_else(|| Error::damaged(path, format!("tensor {} is missing", plan.name)))?;
        // Sources differ in the dimensions that they give to a vector.
        let tensor = match plan.layout {
            Layout::Vector => tensor.reshaped(&[plan.cols])?,
            Layout::Panel16 if plan.rows == 1 => tensor.reshaped(&[1, plan.cols])?,
            Layout::Panel16 => tensor
                .check_shape(&[plan.rows, plan.cols])
                .map(|()| tensor)?,
        };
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

/// Lets the weights decide which matrices have biases and whether the head is tied. Drops the
/// tensors that are not needed.
pub(crate) fn complete_spec(
    path: &Path,
    spec: &mut ModelSpec,
    tensors: &mut SourceTensors,
) -> Result<(), Error> {
    let mut first_layers = HashMap::new();
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        // The first layer with a matrix decides for all, so that a bias that a later one lacks is
        // reported.
        for (part, has_bias) in layer.biases_mut() {
            let first = *first_layers.entry(part).or_insert(index);
            *has_bias = tensors.contains_key(&names::bias_of(&names::in_layer(first, part)));
        }
        if let Some(scale) = tensors.remove(&names::in_layer(index, OUTPUT_SCALE)) {
            layer.output_scale = Some(scale.read_vector(1)?[0]);
        }
    }
    match &mut spec.head.output {
        HeadOutput::Logits { tied, .. } => *tied = !tensors.contains_key(names::OUTPUT),
        HeadOutput::Embedding(_) => {
            tensors.retain(|name, _| name != names::OUTPUT && !name.starts_with("lm_head."));
        }
    }
    crate::pooled::find_biases(spec, tensors);
    split_token_types(spec, tensors)?;
    spec.check().map_err(|why| Error::invalid(path, &why))
}

/// A text is of the first token type, and only a reranker's document is of the second.
fn split_token_types(spec: &mut ModelSpec, tensors: &mut SourceTensors) -> Result<(), Error> {
    let embedding = &mut spec.embedding;
    if !embedding.learned_positions && embedding.token_types.is_none() {
        return Ok(());
    }
    let (first, second) = match (
        tensors.get(names::TOKEN_TYPE),
        tensors.get(names::POSITIONS),
    ) {
        (Some(types), _) if types.shape.len() == 1 => (types.clone(), None),
        (Some(types), _) => (types.entry(0)?, types.entry(1).ok()),
        // DistilBERT has no types.
        (None, Some(positions)) => (positions.filled(0.0, spec.width)?, None),
        (None, None) => return Ok(()),
    };
    tensors.insert(names::TOKEN_TYPE.into(), first);
    if embedding.token_types == Some(2) {
        embedding.token_types = Some(1 + usize::from(second.is_some()));
        tensors.extend(second.map(|second| (names::SECOND_TOKEN_TYPE.into(), second)));
    }
    Ok(())
}
