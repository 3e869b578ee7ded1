//! Which sources count as rerankers.

use std::fs;

use jitllm_convert::{HubSettings, convert_with};
use jitllm_model::Reranker;
use jitllm_testkit::MockHub;
use serde_json::json;

use crate::support::{Scratch, patch, unpack};

#[test]
fn a_classifier_with_several_labels_or_without_its_pooler_is_refused() {
    let scratch = Scratch::new();
    let folder = scratch.family("bert-reranker");
    scratch.assert_refused(&folder.join("model.gguf"), "lacks its pooler");
    let labels = json!({"id2label": {"0": "sad", "1": "glad"}});
    patch(&folder.join("config.json"), labels);
    scratch.assert_refused(&folder, "with one label");
}

#[test]
fn qwen3_reranker_is_known_by_its_name_its_card_or_its_modules() {
    let scratch = Scratch::new();
    let named = scratch.family("qwen3-reranker");
    let expected = unpack(&scratch.convert(&named));
    let folder = scratch.path("model");
    fs::rename(named, &folder).unwrap();
    let reranker = || scratch.convert(&folder).spec().reranker;
    assert_eq!(reranker(), Some(Reranker::Qwen3));
    fs::remove_file(folder.join("README.md")).unwrap();
    assert_eq!(reranker(), None);

    let name = "acme/Qwen3-Reranker-tiny";
    let hub = MockHub::serve(name, &folder);
    let settings = HubSettings::new(hub.endpoint());
    convert_with(name, &scratch.destination(), None, &(), &settings).unwrap();
    assert!(unpack(&scratch.output()) == expected);

    let modules = json!([{"path": "1_LogitScore", "type": "sentence_transformers.LogitScore"}]);
    fs::write(folder.join("modules.json"), modules.to_string()).unwrap();
    fs::create_dir(folder.join("1_LogitScore")).unwrap();
    let tokens = json!({"true_token_id": 384, "false_token_id": 385});
    patch(&folder.join("1_LogitScore/config.json"), tokens);
    assert!(unpack(&scratch.convert(&folder)) == expected);
}
