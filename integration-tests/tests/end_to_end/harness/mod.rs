//! Runs the real programs on tiny models. Most tests start with `Server::tiny(flags)`.

mod bodies;
mod disk;
pub mod family;
mod faults;
mod gpu;
mod http;
mod process;
mod programs;
mod sandbox;
mod server;

use std::fmt::Debug;
use std::io::Write;
use std::time::{Duration, Instant};

pub use bodies::*;
pub use disk::SmallDisk;
pub use gpu::layer_split;
pub use http::{Call, Reply};
pub use jitllm_testkit::{TinyModel, WeightType};
pub use nix::sys::signal::Signal;
pub use process::{Frozen, Process, is_running, signal};
pub use programs::{folder as programs_folder, python_program};
pub use sandbox::{Sandbox, deep, tiny};
pub use serde_json::{Value, json};
pub use server::Server;

/// Only a hang reaches this, however busy the machine is.
const DEADLINE: Duration = Duration::from_secs(180);

/// Looks again and again until `wanted` accepts what `observe` sees, and returns that.
#[track_caller]
pub fn wait_for<T: Debug>(mut observe: impl FnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = observe();
        if wanted(&seen) {
            return seen;
        }
        assert!(
            began.elapsed() < DEADLINE,
            "gave up waiting; last saw {seen:?}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// What a test does when this machine lacks something: it fails in CI, and elsewhere says that it
/// was skipped.
#[track_caller]
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "{why}");
    // Past the harness's capture, which hides the output of tests that pass.
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {why}",
        std::thread::current().name().unwrap_or_default()
    );
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().expect("a number")
}

#[track_caller]
pub fn string(value: &Value) -> &str {
    value.as_str().expect("a string")
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().expect("an array")
}
