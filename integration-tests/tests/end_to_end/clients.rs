//! Runs the Python tests in `clients/`, which use the official SDKs, Schemathesis and Chromium
//! against a real server.

use std::path::Path;

use crate::embeddings::add_embedder;
use crate::harness::*;
use crate::tools::{HERMES, serve};

fn pytest(file: &str) {
    let sandbox = Sandbox::with(&tiny());
    let servers = [
        ("URL", "", "-max-seq 1024"),
        ("NARROW_URL", "", "-max-queue 1"),
        ("THINKING_URL", "<think>", ""),
    ];
    pytest_against(
        file,
        &servers.map(|(name, opening, flags)| (name, serve(&sandbox, HERMES, opening, flags))),
    );
}

fn pytest_against(file: &str, servers: &[(&str, Server)]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("clients");
    pytest_with(&python_program("python"), &folder.join(file), servers);
}

/// Each server's URL is in the variable of that name. Returns what the tests print.
pub fn pytest_with(python: &Path, tests: &Path, servers: &[(&str, Server)]) -> String {
    let mut command = servers[0]
        .1
        .sandbox
        .command("env PYTHONDONTWRITEBYTECODE=1");
    command
        .arg(python)
        .args(["-m", "pytest", "-q", "-rP", "-p", "no:cacheprovider"])
        .arg(tests);
    command.envs(
        servers
            .iter()
            .map(|(name, server)| (name, format!("http://{}", server.address))),
    );
    let output = command
        .env("SCREENSHOTS", env!("CARGO_TARGET_TMPDIR"))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into()
}

#[test]
fn the_page_shows_an_incident_in_chromium() {
    if std::process::Command::new("chromium")
        .arg("--version")
        .output()
        .is_err()
    {
        return skip("Chromium is not installed");
    }
    let locked = Server::tiny("-api-key user -admin-key operator");
    pytest_against(
        "test_ui.py",
        &[
            ("URL", crate::diagnosis::in_an_incident().0),
            ("KEYS_URL", crate::diagnosis::with_a_guilty_key()),
            ("LOCKED_URL", locked),
            (
                "WORKERS_URL",
                crate::slow_worker::with_a_slow_prefill_worker(),
            ),
        ],
    );
}

#[test]
fn the_openai_package_works() {
    pytest("test_openai.py");
}

#[test]
fn the_anthropic_package_works() {
    pytest("test_anthropic.py");
}

#[test]
fn ollamas_package_and_langchain_work() {
    let sandbox = Sandbox::with(&tiny());
    add_embedder(&sandbox, "bert");
    let caller = Sandbox::new();
    let call = r#"<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}"#;
    let pieces = [&call[..11], &call[11..40], &call[40..], "</tool_call>"];
    tiny().reciting(&pieces).write(&caller.path("tiny.gguf"));
    caller.run("jitllm convert tiny.gguf models/tiny.jlm").ok();
    let servers = [
        ("URL", serve(&sandbox, HERMES, "", "-max-seq 1024")),
        ("THINKING_URL", serve(&sandbox, HERMES, "<think>", "")),
        ("CALLING_URL", serve(&caller, HERMES, "", "")),
    ];
    pytest_against("test_ollama.py", &servers);
}

#[test]
fn coheres_package_works() {
    let server = crate::rerank::serve("bert-reranker", "-max-seq 64");
    pytest_against("test_cohere.py", &[("URL", server)]);
}

#[test]
fn zods_and_pydantics_schemas_are_followed() {
    pytest("test_library_schemas.py");
}

#[test]
fn sampled_replies_follow_their_schemas() {
    pytest("test_schemas.py");
}

#[test]
fn schemathesis_finds_no_server_error() {
    pytest("test_openapi.py");
}
