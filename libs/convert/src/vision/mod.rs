//! Adds a vision tower to a language model, from its checkpoint or from a GGUF projector.
//!
//! A tower is first described as SigLIP's, and its family then changes what differs.

mod checkpoint;
mod definition;
mod gemma3;
mod gemma4;
mod projector;
mod qwen;
mod siglip;
mod smolvlm;

use std::path::Path;

use jitllm_container::TensorPlan;
use jitllm_model::names::tower::{PATCHES, PREFIX};
use jitllm_model::{Group, ModelSpec, VisionSpec};

use crate::Error;
use crate::rename::Rule;
use crate::source_model::SourceModel;
use crate::tensors::{SourceTensors, match_plans};
pub(crate) use checkpoint::{PROCESSOR_FILES, add_from_checkpoint};
use definition::TowerFamily;
pub(crate) use projector::add_projector;

const FAMILIES: &[TowerFamily] = &[smolvlm::SMOLVLM, gemma3::GEMMA3, gemma4::GEMMA4, qwen::QWEN];

const NO_SOUND: &str = "this model also takes sound, but that part is not converted";

/// A tower as its source states it.
struct Described {
    /// The language model, with what images change in it.
    spec: ModelSpec,
    vision: VisionSpec,
    /// Under the source's names, without their wrappers.
    tensors: SourceTensors,
}

/// Leaves the model as it was if the tower does not convert.
fn attach(
    model: &mut SourceModel,
    path: &Path,
    family: &TowerFamily,
    rules: &[&[Rule]],
    described: Described,
) -> Result<(), Error> {
    let Described {
        mut spec,
        mut vision,
        tensors,
    } = described;
    let mut check = |vision: &VisionSpec| {
        spec.vision = Some(vision.clone());
        spec.check().map_err(|why| Error::invalid(path, &why))
    };
    check(&vision)?;
    let mut tensors = (family.convert_tensors)(&mut vision, rules, tensors)?;
    check(&vision)?;
    let tower = &vision.tower;
    if let Some(patches) = tensors.get_mut(PATCHES) {
        *patches = patches.reshaped(&[tower.width, 3 * tower.patch_size.pow(2)])?;
    }
    let plans = TensorPlan::all(&spec).filter(|plan| plan.group == Group::Vision);
    let prefixed = tensors
        .into_iter()
        .map(|(name, tensor)| (format!("{PREFIX}{name}"), tensor));
    let matched = match_plans(path, plans, prefixed.collect())?;
    model.tensors.extend(matched);
    model.spec = spec;
    Ok(())
}
