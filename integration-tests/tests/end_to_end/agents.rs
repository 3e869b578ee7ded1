//! Runs the tests in `agents/`, which drive Codex, Claude Code and Open WebUI.

use std::path::Path;

use crate::clients::pytest_with;
use crate::embeddings::add_embedder;
use crate::harness::*;

#[test]
#[ignore = "needs several GB of packages; run `scripts/test-agents`"]
fn the_released_agents_and_open_webui_work() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    // A prompt skips the last layer's attention, so one layer makes 40,000 tokens cheap.
    let sandbox = Sandbox::with(&TinyModel {
        layers: 1,
        ..tiny()
    });
    add_embedder(&sandbox, "bert");
    std::fs::copy(root.join("agents/template.jinja"), sandbox.path("t.jinja")).unwrap();
    let serve = |context| sandbox.serve(&format!("-chat-template t.jinja -max-seq {context}"));
    let python = root.join("../target/python-agents/bin/python");
    let servers = [("URL", serve(131_072)), ("SHORT_URL", serve(60_000))];
    println!("{}", pytest_with(&python, &root.join("agents"), &servers));
}
