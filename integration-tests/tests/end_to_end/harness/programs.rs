//! Finds the programs, after making sure that they are up to date.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Cargo does not build another package's programs for a test, so they could be missing or stale.
static BUILT: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
    let test = env::current_exe().unwrap();
    let folder = test
        .ancestors()
        .find(|folder| folder.join(".cargo-lock").exists());
    let folder = folder.expect("the test runs from Cargo's target folder");
    build(folder).map(|()| folder.to_owned())
});

pub fn folder() -> PathBuf {
    BUILT
        .clone()
        .unwrap_or_else(|errors| panic!("the programs do not build:\n{errors}"))
}

fn build(folder: &Path) -> Result<(), String> {
    let profile = folder.file_name().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    // Naming a test resolves features as `cargo test --workspace` does, so no dependency is built
    // twice.
    cargo.args([
        "build",
        "--quiet",
        "--workspace",
        "--bins",
        "--test",
        env!("CARGO_CRATE_NAME"),
    ]);
    cargo.arg("--target-dir").arg(folder.parent().unwrap());
    if profile != "debug" {
        cargo.arg("--profile").arg(profile);
    }
    // Cargo sets these for a test, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|start| name.to_string_lossy().starts_with(start))
        {
            cargo.env_remove(name);
        }
    }
    let output = cargo
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

/// A program of the packages in `clients/requirements.txt`.
pub fn python_program(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../target/python-clients/bin")
        .join(name);
    assert!(path.exists(), "{name} is missing; scripts/test installs it");
    path
}
