//! A model as any source describes it, and the streaming of its weights to a `.jlm`.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread;

use jitllm_container::{Layout, TensorPlan, TextSpec, WeightType, write_model};
use jitllm_model::{Group, ModelSpec, names};

use crate::quant::OutOfRange;
use crate::tensors::{SourceTensor, Transform};
use crate::{Error, Progress, Quant, Report, destination, notice, quant};

/// Weights decoded at once when a type changes: few enough to stay in the CPU's cache.
const CHUNK_WEIGHTS: usize = 1 << 16;

/// Their tensors look ordinary, so nothing else would stop them.
pub(crate) const ROTATED_WEIGHTS: &str = "a Hadamard rotation that is folded into the weights";
pub(crate) const ONLY_TEXT: &str =
    "this model also takes images or sound, but only its text model is converted";

pub(crate) struct SourceModel {
    pub spec: ModelSpec,
    pub text: TextSpec,
    pub tensors: Vec<(TensorPlan, SourceTensor)>,
    /// Every file that the model is read from.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl SourceModel {
    pub fn write(
        mut self,
        destination: &Path,
        quant: Option<Quant>,
        progress: &dyn Progress,
    ) -> Result<Report, Error> {
        destination::check_distinct(destination, &self.files)?;
        let plans = self.choose_types(quant)?;
        let sources = self.tensors.iter().map(|(_, source)| source);
        let notices = notice::describe(sources.zip(plans.iter().map(|plan| plan.ty)));
        notices.iter().for_each(|line| progress.notice(line));
        let sources: HashMap<_, _> = self
            .tensors
            .iter()
            .map(|(plan, source)| (&plan.name, source))
            .collect();
        progress.start(
            "converting",
            sources.values().map(|source| source.bytes).sum(),
        );
        write_model(
            destination,
            &self.spec,
            &self.text,
            &plans,
            |plan, rows, out| {
                let source = sources[&plan.name];
                let source_bytes = rows.len() * source.ty.row_bytes(plan.cols);
                read_rows(source, plan, rows, out).map(|()| progress.advance(source_bytes as u64))
            },
        )?;
        let bytes = destination
            .metadata()
            .map_err(|e| Error::read(destination, e))?
            .len();
        Ok(Report {
            spec: self.spec,
            bytes,
            notices,
            warnings: self.warnings,
        })
    }

    pub fn choose_types(&mut self, quant: Option<Quant>) -> Result<Vec<TensorPlan>, Error> {
        let mut plans = Vec::new();
        let mut left_float = Vec::new();
        for (plan, source) in &self.tensors {
            let ty = match quant.map(|quant| (quant, quant.type_for(&self.spec, plan))) {
                _ if must_be_exact(plan) => WeightType::F32,
                None => default_type(source, plan.cols),
                // These are few, and every token of an image, or every score, depends on them.
                Some((quant, _))
                    if plan.group == Group::Vision || plan.name.starts_with("pooled.") =>
                {
                    let is_halved = quant == Quant::F16 || source.ty == WeightType::F32;
                    match is_halved && !source.ty.is_quantised() && plan.rows > 1 {
                        true => WeightType::F16,
                        false => default_type(source, plan.cols),
                    }
                }
                // Only experts are published as MXFP4, and -quant is for the floats beside them.
                Some(_) if source.ty == WeightType::MXFP4 => source.ty,
                Some((quant, wanted)) if source.ty.is_quantised() && wanted != Some(source.ty) => {
                    let published = source.input.published();
                    let ty = published.map_or(source.ty.to_string(), |ty| ty.to_string());
                    let cause = format!(
                        "tensor {:?} is already {ty}, and is not requantised to {quant}",
                        source.name
                    );
                    return Err(Error::refused(
                        &source.input.path,
                        cause,
                        "leave out -quant, or start from unquantised weights",
                    ));
                }
                Some((_, Some(wanted))) => wanted,
                Some((_, None)) => {
                    let ty = default_type(source, plan.cols);
                    left_float.push((plan, ty));
                    ty
                }
            };
            plans.push(TensorPlan { ty, ..plan.clone() });
        }
        if let Some((TensorPlan { name, cols, .. }, ty)) = left_float.first() {
            let count = left_float.len();
            self.warnings.push(format!(
                "matrices whose width 32 does not divide stay {ty}: {count}, such as {name} ({cols} wide)"
            ));
        }
        Ok(plans)
    }
}

/// What a matrix is stored as unless `-quant` chooses.
pub(crate) fn default_type(source: &SourceTensor, cols: usize) -> WeightType {
    let published = source.input.published();
    published.map_or(source.ty, |published| published.stored_type(cols))
}

/// Builds the tokenizer once, so that a vocabulary that the server would refuse costs no
/// conversion.
pub(crate) fn check_text(path: &Path, text: &TextSpec) -> Result<(), Error> {
    jitllm_text::Tokenizer::new(text)
        .map(drop)
        .map_err(|cause| Error::Tokenizer {
            path: path.to_owned(),
            cause,
        })
}

/// Norms, positions and routers are tiny, and a rounded router would choose other experts.
fn must_be_exact(plan: &TensorPlan) -> bool {
    plan.layout == Layout::Vector
        || plan.name.ends_with(names::POSITIONS)
        || plan.group.layer().is_some_and(|layer| {
            let routers = [names::FFN_ROUTER, names::SHARED_ROUTER];
            routers
                .iter()
                .any(|part| plan.name == names::in_layer(layer as usize, part))
        })
}

/// Fills `out` with the rows in the plan's type.
fn read_rows(
    source: &SourceTensor,
    plan: &TensorPlan,
    rows: Range<usize>,
    out: &mut [u8],
) -> Result<(), Error> {
    let offset = source.offset + (rows.start * source.ty.row_bytes(plan.cols)) as u64;
    if source.ty == plan.ty && source.transform == Transform::None {
        return source.input.read_into(offset, out);
    }
    let mut stored = vec![0; rows.len() * source.ty.row_bytes(plan.cols)];
    source.input.read_into(offset, &mut stored)?;
    recode((source.ty, &stored), source.transform, (plan.ty, out)).map_err(|OutOfRange| {
        let cause = format!(
            "tensor {:?} has a value that is not finite as {}",
            source.name, plan.ty
        );
        Error::refused(
            &source.input.path,
            cause,
            "leave out -quant, or check the source",
        )
    })
}

/// On all cores.
fn recode(
    (from, stored): (WeightType, &[u8]),
    transform: Transform,
    (to, out): (WeightType, &mut [u8]),
) -> Result<(), OutOfRange> {
    let chunks = stored
        .chunks(from.row_bytes(CHUNK_WEIGHTS))
        .zip(out.chunks_mut(to.row_bytes(CHUNK_WEIGHTS)));
    let threads = if chunks.len() > 1 {
        thread::available_parallelism()
            .map_or(1, usize::from)
            .min(chunks.len())
    } else {
        1
    };
    let chunks = Mutex::new(chunks);
    let next = || chunks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        let mut values = Vec::new();
        while let Some((stored, out)) = next() {
            values.resize(out.len() / to.block_bytes() * to.block_len(), 0.0);
            from.dequantise(stored, &mut values);
            match transform {
                Transform::None => {}
                Transform::PlusOne => values.iter_mut().for_each(|value| *value += 1.0),
                Transform::Zeros => values.fill(0.0),
                Transform::Times(factor) => values.iter_mut().for_each(|value| *value *= factor),
                Transform::MinusExp => values.iter_mut().for_each(|value| *value = -value.exp()),
            }
            quant::encode(to, &values, out)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        // The others do the share of a thread that cannot start.
        let helpers: Vec<_> = (1..threads)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
            .collect();
        let own = work();
        helpers
            .into_iter()
            .map(|helper| helper.join().unwrap_or(Err(OutOfRange)))
            .chain([own])
            .collect()
    })
}
