//! Vision towers, from checkpoints, from projectors and from the hub.

use std::fs;
use std::path::Path;

use jitllm_container::WeightType;
use jitllm_convert::{Error, HubSettings, Quant, Report, convert_with, convert_with_projector};
use jitllm_model::Group;
use jitllm_testkit::MockHub;
use serde_json::json;

use crate::support::{Scratch, edit_header, patch, unpack};

fn with_projector(scratch: &Scratch, model: &Path, projector: &Path) -> Result<Report, Error> {
    let source = model.to_str().unwrap();
    convert_with_projector(source, projector, &scratch.destination(), None, &())
}

#[test]
fn a_checkpoint_whose_tower_is_missing_or_unsupported_still_takes_text() {
    let scratch = Scratch::new();
    let folder = scratch.family("smolvlm");
    let warnings = || {
        let report = scratch.try_convert(&folder, None).unwrap();
        assert_eq!(report.spec.vision.is_some(), report.warnings.is_empty());
        report.warnings.concat()
    };
    assert_eq!(warnings(), "");
    patch(
        &folder.join("preprocessor_config.json"),
        json!({"resample": 0}),
    );
    assert!(warnings().contains("resizing with filter 0 is not supported"));
    let weights = folder.join("model.safetensors");
    edit_header(&weights, &weights, |header| {
        header.retain(|name, _| !name.contains("vision_model") && !name.contains("connector"));
    });
    assert!(warnings().ends_with("only its text model is converted"));
}

#[test]
fn a_tower_is_not_quantised() {
    let scratch = Scratch::new();
    // Its mergers are 160 wide, which Q8_0's blocks divide.
    let folder = scratch.family("qwen3-vl");
    scratch.try_convert(&folder, Some(Quant::Q8_0)).unwrap();
    let file = scratch.output();
    let plans = file.tensors().iter().map(|tensor| &tensor.plan);
    let wide: Vec<_> = plans
        .filter(|plan| plan.group == Group::Vision && plan.cols == 160 && plan.rows > 1)
        .map(|plan| plan.ty)
        .collect();
    assert_eq!(wide, [WeightType::F16; 6]);
}

#[test]
fn a_projector_of_another_model_is_refused() {
    let scratch = Scratch::new();
    for (model, projector, cause) in [
        (
            "smolvlm/model",
            "gemma3-vision/mmproj",
            "it is for gemma3, and the model is llama",
        ),
        (
            "llama3/model",
            "smolvlm/mmproj",
            "the model has no token <fake_token_around_image>",
        ),
        (
            "qwen35-vision/model",
            "qwen3-vl/mmproj",
            "it taps 2 layers for a model that takes 0",
        ),
        (
            "smolvlm/model",
            "smolvlm/model",
            "it is not an image projector",
        ),
        (
            "smolvlm/mmproj",
            "smolvlm/mmproj",
            "give this file to -mmproj",
        ),
    ] {
        let [model, projector] = [model, projector].map(|name| {
            let (family, file) = name.split_once('/').unwrap();
            scratch.family(family).join(format!("{file}.gguf"))
        });
        let error = with_projector(&scratch, &model, &projector).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(scratch.outputs().is_empty());
    }
}

#[test]
fn an_early_projector_with_swapped_names_gives_the_same_tensors() {
    let scratch = Scratch::new();
    let folder = scratch.family("smolvlm");
    let [model, projector] = ["model.gguf", "mmproj.gguf"].map(|name| folder.join(name));
    with_projector(&scratch, &model, &projector).unwrap();
    let expected = unpack(&scratch.output());
    // A GGUF's string starts with its length. As many names grow as shrink.
    let entry = |name: String| [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    let mut bytes = fs::read(&projector).unwrap();
    for (layer, end) in [(0, "weight"), (0, "bias"), (1, "weight"), (1, "bias")] {
        for (from, to) in [("up", "?"), ("down", "up"), ("?", "down")] {
            let [from, to] =
                [from, to].map(|part| entry(format!("v.blk.{layer}.ffn_{part}.{end}")));
            let at = bytes
                .windows(from.len())
                .position(|own| own == from)
                .unwrap();
            bytes.splice(at..at + from.len(), to);
        }
    }
    fs::write(&projector, bytes).unwrap();
    with_projector(&scratch, &model, &projector).unwrap();
    assert!(unpack(&scratch.output()) == expected);
}

#[test]
fn a_repository_brings_its_processor_its_projector_and_its_dense_layers() {
    let scratch = Scratch::new();
    for family in ["smolvlm", "gemma4-edge-vision", "embedding-gemma"] {
        let folder = scratch.family(family);
        let hub = MockHub::serve("acme/tiny", &folder);
        let settings = HubSettings::new(hub.endpoint());
        let pull = |name| convert_with(name, &scratch.destination(), None, &(), &settings).unwrap();
        let local = scratch.try_convert(&folder, None).unwrap().spec;
        assert!(local.vision.is_some() || local.pooled_layers.len() == 2);
        let pulled = pull("acme/tiny").spec;
        assert_eq!(
            (&pulled.vision, &pulled.pooled_layers),
            (&local.vision, &local.pooled_layers)
        );
        let from_gguf = pull("acme/tiny/model.gguf").spec;
        assert_eq!(from_gguf.vision.is_some(), local.vision.is_some());
    }
}

#[test]
fn a_repository_with_an_unusable_projector_gives_a_text_model() {
    let scratch = Scratch::new();
    let folder = scratch.family("llama3");
    let projector = scratch.family("qwen3-vl").join("mmproj.gguf");
    fs::copy(projector, folder.join("mmproj.gguf")).unwrap();
    let hub = MockHub::serve("acme/tiny", &folder);
    let settings = HubSettings::new(hub.endpoint());
    let name = "acme/tiny/model.gguf";
    let report = convert_with(name, &scratch.destination(), None, &(), &settings).unwrap();
    assert!(report.spec.vision.is_none());
    assert!(
        report
            .warnings
            .concat()
            .contains("belongs to another model")
    );
}
