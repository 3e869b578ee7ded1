//! The crates depend one way, as ARCHITECTURE.md's code map says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each package's direct dependencies, those of its tests included.
fn dependencies() -> BTreeMap<String, Vec<String>> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../Cargo.lock");
    let mut packages: BTreeMap<String, Vec<String>> = BTreeMap::new();
    let mut name = "";
    let lock = fs::read_to_string(path).unwrap();
    for line in lock.lines() {
        if let Some(quoted) = line.strip_prefix("name = ") {
            name = quoted.trim_matches('"');
        } else if let Some(rest) = line.strip_prefix(" \"") {
            let dependency = rest.split(['"', ' ']).next().unwrap();
            packages
                .entry(name.into())
                .or_default()
                .push(dependency.into());
        }
    }
    packages
}

fn reached_from(name: &str) -> BTreeSet<String> {
    let packages = dependencies();
    let mut reached = BTreeSet::new();
    let mut pending = packages[name].clone();
    while let Some(next) = pending.pop() {
        if reached.insert(next.clone()) {
            pending.extend(packages.get(&next).cloned().unwrap_or_default());
        }
    }
    reached
}

#[test]
fn no_crate_reaches_what_it_must_never_know() {
    let rules: [(&str, &[&str]); 9] = [
        ("jitllm-gateway", &["jitllm-worker", "jitllm-cpu", "wgpu"]),
        ("jitllm-pager", &["jitllm-cpu", "wgpu"]),
        ("jitllm-gpu", &["jitllm-cpu", "jitllm-convert", "prost"]),
        ("jitllm-cpu", &["jitllm-convert", "wgpu", "prost"]),
        ("jitllm-planner", &["jitllm-cpu", "wgpu", "prost", "tokio"]),
        (
            "jitllm-model",
            &["jitllm-container", "jitllm-sys", "wgpu", "prost"],
        ),
        ("jitllm-image", &["jitllm-text", "prost", "tokio"]),
        ("jitllm-text", &["jitllm-image", "prost"]),
        ("jitllm-api", &["jitllm-gateway", "prost"]),
    ];
    for (name, forbidden) in rules {
        let reached = reached_from(name);
        for other in forbidden {
            assert!(!reached.contains(*other), "{name} reaches {other}");
        }
    }
    assert!(
        reached_from("jitllm-worker").contains("wgpu"),
        "the lock file was misread"
    );
}
