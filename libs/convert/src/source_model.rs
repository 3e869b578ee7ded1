//! A model as any source describes it, and the streaming of its weights to a `.jlm`.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use jitllm_container::{Layout, ModelSpec, TensorPlan, TextSpec, WeightType, names, write_model};

use crate::tensors::SourceTensor;
use crate::{Error, Progress, Quant, Report, destination, quant};

/// Weights decoded at once when a type changes: few enough to stay in the CPU's cache.
const CHUNK_WEIGHTS: usize = 1 << 16;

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
        let sources: HashMap<_, _> = self.tensors.iter().map(|(plan, source)| (&plan.name, source)).collect();
        progress.start("converting", sources.values().map(|source| source.bytes).sum());
        write_model(destination, &self.spec, &self.text, &plans, |plan, rows, out| {
            let source = sources[&plan.name];
            let source_bytes = rows.len() * source.ty.row_bytes(plan.cols);
            read_rows(source, plan, rows, out).map(|()| progress.advance(source_bytes as u64))
        })?;
        let bytes = destination.metadata().map_err(|e| Error::read(destination, e))?.len();
        Ok(Report { spec: self.spec, bytes, warnings: self.warnings })
    }

    fn choose_types(&mut self, quant: Option<Quant>) -> Result<Vec<TensorPlan>, Error> {
        let (mut plans, mut left_float) = (Vec::new(), Vec::new());
        for (plan, source) in &self.tensors {
            let ty = match quant.map(Quant::weight_type) {
                _ if must_be_exact(plan) => WeightType::F32,
                None => source.ty,
                Some(wanted) if source.ty.is_quantised() && source.ty != wanted => {
                    let cause = format!(
                        "tensor {:?} is already {}, and is not requantised to {wanted}",
                        source.name, source.ty
                    );
                    return Err(Error::refused(
                        &source.input.path,
                        cause,
                        "leave out -quant, or start from unquantised weights",
                    ));
                }
                Some(wanted) if plan.cols.is_multiple_of(wanted.block_len()) => wanted,
                Some(_) => {
                    left_float.push((plan, source.ty));
                    source.ty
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

/// Builds the tokenizer once, so that a vocabulary that the server would refuse costs no conversion.
pub(crate) fn check_text(path: &Path, text: &TextSpec) -> Result<(), Error> {
    jitllm_text::Tokenizer::new(text)
        .map(drop)
        .map_err(|cause| Error::Tokenizer { path: path.to_owned(), cause })
}

/// Norms and routers are tiny, and a rounded router would choose other experts.
fn must_be_exact(plan: &TensorPlan) -> bool {
    plan.layout == Layout::Vector
        || plan
            .group
            .layer()
            .is_some_and(|layer| plan.name == names::in_layer(layer as usize, names::FFN_ROUTER))
}

/// Fills `out` with the rows in the plan's type.
fn read_rows(
    source: &SourceTensor,
    plan: &TensorPlan,
    rows: Range<usize>,
    out: &mut [u8],
) -> Result<(), Error> {
    let mut offset = source.offset + (rows.start * source.ty.row_bytes(plan.cols)) as u64;
    if source.ty == plan.ty {
        return source.input.read_into(offset, out);
    }
    let (mut stored, mut values) = (Vec::new(), Vec::new());
    for out in out.chunks_mut(plan.ty.row_bytes(CHUNK_WEIGHTS)) {
        values.resize(out.len() / plan.ty.block_bytes() * plan.ty.block_len(), 0.0);
        stored.resize(source.ty.row_bytes(values.len()), 0);
        source.input.read_into(offset, &mut stored)?;
        source.ty.dequantise(&stored, &mut values);
        quant::encode(plan.ty, &values, out).map_err(|_| {
            let cause = format!("tensor {:?} has a value that is not finite as {}", source.name, plan.ty);
            Error::refused(&source.input.path, cause, "leave out -quant, or check the source")
        })?;
        offset += stored.len() as u64;
    }
    Ok(())
}
