//! Tests that a folder of thousands of models makes nothing slow. Work is counted in
//! the gateway's own CPU time, which a busy machine does not change.

use std::fs;

use crate::harness::*;

const FILES: usize = 5000;

fn serve_copies_of(file: &str) -> Server {
    let sandbox = Sandbox::with(&tiny());
    fs::rename(sandbox.path("models/tiny.jlm"), sandbox.path("tiny.jlm")).unwrap();
    for index in 0..FILES {
        let copy = sandbox.path(&format!("models/m{index}.jlm"));
        fs::hard_link(sandbox.path(file), copy).unwrap();
    }
    sandbox.serve("")
}

/// In hundredths of a second.
fn cpu_time(server: &Server, work: impl FnOnce()) -> u64 {
    let so_far = || -> u64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", server.process.pid())).unwrap();
        let user_and_system = stat
            .rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2);
        user_and_system
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum()
    };
    let before = so_far();
    work();
    so_far() - before
}

/// Expects 100 probes to cost far less than 100 reloads, each of which lists the folder.
#[track_caller]
fn assert_probes_are_cheap(server: &Server, path: &str, status: u16) {
    let reload = cpu_time(server, || _ = server.cli("reload").ok());
    let probes = cpu_time(server, || {
        for _ in 0..100 {
            let reply = server.get(path);
            assert_eq!(reply.status, status);
            assert!(reply.text().len() < 8192);
        }
    });
    assert!(
        probes <= 5 * reload + 20,
        "{path}: {probes} against {reload}"
    );
}

#[test]
fn health_does_not_go_through_the_folder() {
    let server = serve_copies_of("tiny.jlm");
    assert_probes_are_cheap(&server, "/health", 200);
    assert_probes_are_cheap(&server, "/health?model=m4999", 200);
    assert_probes_are_cheap(&server, "/health?model=absent", 404);
    server
        .get("/health?model=../tiny")
        .error(404, &["and others"]);

    let server = serve_copies_of("tiny.gguf");
    assert_probes_are_cheap(&server, "/health", 503);
}

#[test]
fn reload_does_not_go_through_the_folder_for_each_model() {
    let server = serve_copies_of("tiny.jlm");
    let reload = || cpu_time(&server, || _ = server.cli("reload").ok());
    let before = reload();
    // From now on the server keeps track of each of these.
    for index in 0..500 {
        server
            .get(&format!("/jitllm/v1/history?model=m{index}"))
            .ok();
    }
    let after = reload();
    assert!(after <= 5 * before + 20, "{after} against {before}");
}
