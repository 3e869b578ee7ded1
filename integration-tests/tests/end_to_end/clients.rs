//! Runs the Python tests in `clients/`, which use the official SDKs, Schemathesis and Chromium
//! against a real server.

use std::path::Path;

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

/// Each server's URL is in the variable of that name.
fn pytest_against(file: &str, servers: &[(&str, Server)]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut command = servers[0]
        .1
        .sandbox
        .command("env PYTHONDONTWRITEBYTECODE=1");
    command
        .arg(python_program("python"))
        .args(["-m", "pytest", "-q", "-p", "no:cacheprovider"])
        .arg(root.join("clients").join(file));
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
fn sampled_replies_follow_their_schemas() {
    pytest("test_schemas.py");
}

#[test]
fn schemathesis_finds_no_server_error() {
    pytest("test_openapi.py");
}
