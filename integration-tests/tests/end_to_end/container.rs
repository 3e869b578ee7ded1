//! Tests the server with its default flags under a container's memory limit.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::*;

fn docker(words: &str) -> Command {
    let mut command = Command::new("docker");
    command.args(words.split_whitespace());
    command
}

fn succeeds(mut command: Command) -> bool {
    command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}

/// The name of an image and of its container, both of which go with this.
struct Name(String);

impl Drop for Name {
    fn drop(&mut self) {
        succeeds(docker(&format!("rm --force {}", self.0)));
        succeeds(docker(&format!("rmi {}", self.0)));
    }
}

#[test]
fn a_model_that_is_larger_than_the_container_runs_in_it() {
    if !succeeds(docker("info")) {
        return skip("no Docker engine answers");
    }
    let sandbox = Sandbox::with(&TinyModel {
        layers: 20,
        width: 512,
        ffn_width: 2048,
        ..deep()
    });
    let limit = sandbox.info("tiny", "weight_bytes") * 3 / 5;
    let name = Name(format!("jitllm-test-{}", std::process::id()));
    // An empty image, with this machine's libraries mounted in it, needs no registry.
    std::fs::write(sandbox.path("empty.tar"), [0; 1024]).unwrap();
    Process::start(docker("import").arg(sandbox.path("empty.tar")).arg(&name.0)).ok();
    let mut run = docker(&format!(
        "run --name {} --network host --memory {limit} --memory-swap {limit}",
        name.0
    ));
    let models = sandbox.path("models");
    let programs = programs_folder();
    for folder in ["/usr", "/lib", "/lib64"]
        .map(Path::new)
        .into_iter()
        .chain([&*models, &*programs])
        .filter(|f| f.exists())
    {
        run.arg(format!("--volume={0}:{0}:ro", folder.display()));
    }
    run.arg(&name.0)
        .arg(programs.join("jitllmd"))
        .args(["serve", "-addr", "127.0.0.1:0", "-models"])
        .arg(&models);
    let server = Server::of(&sandbox, Process::start(&mut run));

    let body = greedy(ids(1, 100), 10);
    assert_eq!(
        bits(&server.generate(&body)),
        bits(&sandbox.serve("").generate(&body))
    );
    let stats = server.get("/jitllm/v1/stats").ok();
    assert!(
        stats["models"][0]["fits"] == false
            && number(&stats["pager"]["budget_bytes"]) < limit as f64
    );
    assert_eq!(
        Process::start(&mut docker(&format!(
            "inspect --format {{{{.State.OOMKilled}}}} {}",
            name.0
        )))
        .ok(),
        "false\n"
    );
}
