//! Tests how the processes of the gateway, the worker and the pager end, and what they leave
//! behind.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use crate::harness::*;

#[test]
fn nothing_outlives_a_killed_gateway() {
    let server = Server::tiny("");
    let _running = server.send_until("running", &endless(), "decode");
    let children = [server.worker_pid(), server.pager_pid()];
    let maps = children
        .map(|pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap())
        .concat();
    let shared: Vec<_> = maps
        .split_whitespace()
        .filter(|word| word.starts_with("/dev/shm/"))
        .collect();
    assert!(!shared.is_empty());
    signal(server.process.pid(), Signal::SIGKILL);
    wait_for(
        || children.map(is_running),
        |running| *running == [false; 2],
    );
    for path in &shared {
        assert!(!Path::new(path).exists(), "{path} is left");
    }
}

#[test]
fn sigterm_finishes_held_requests_and_refuses_new_ones() {
    let server = Server::tiny("");
    let children = [server.worker_pid(), server.pager_pid()];
    let frozen = Frozen::new(children[0]);
    let held = server.send_until("held", &greedy("The", 50), "queued");
    signal(server.process.pid(), Signal::SIGTERM);
    wait_for(|| server.get("/health").status, |status| *status == 503);
    server
        .post(&greedy("The", 1))
        .error(503, &["shutting down"]);
    drop(frozen);
    assert_eq!(held.reply().ok()["usage"]["completion_tokens"], 50);
    server.process.ok();
    assert_eq!(children.map(is_running), [false; 2]);
}

#[test]
fn a_request_that_outlasts_the_drain_is_told_so() {
    let server = Server::tiny("-drain 50ms");
    let running = server.send_until("running", &endless(), "decode");
    server.stop();
    running.reply().error(503, &["shutting down"]);
}

#[test]
fn the_drain_waits_for_a_slow_reader_but_not_for_a_connection_without_a_reply() {
    let server = Server::tiny("-drain 10m");
    let children = [server.worker_pid(), server.pager_pid()];
    let unfinished = Call::raw(&server.address, b"GET /health HTTP/1.1\r\n");
    let head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n";
    let stalled = Call::raw(&server.address, head.as_bytes());
    // Far more than the sockets' buffers hold.
    let large = json!({"n": 16, "logprobs": 20, "temperature": 1});
    let unread = server
        .send("slow", &with(&greedy("The", 2000), large))
        .reply();
    signal(server.process.pid(), Signal::SIGTERM);
    wait_for(
        || children.map(is_running),
        |running| *running == [false; 2],
    );
    assert_eq!(stalled.rest(), b"");
    // Its own deadline may come first, on a busy machine.
    unfinished.rest();
    std::thread::sleep(Duration::from_secs(1));
    assert!(is_running(server.process.pid()));
    assert_eq!(unread.ok()["usage"]["completion_tokens"], 16 * 2000);
    server.process.ok();
}

#[test]
fn a_start_after_sigkill_takes_over_what_was_left() {
    let sandbox = Sandbox::with(&tiny());
    let orphan = format!("/dev/shm/jitllm-segment-test-{}", std::process::id());
    let start = || sandbox.pager("-host-mem 1G");
    drop(start());
    assert!(sandbox.path("pager.sock").exists());
    fs::File::create(&orphan)
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    let _pager = start();
    sandbox
        .serve("-pager pager.sock")
        .generate(&greedy("The", 2));
    assert!(!Path::new(&orphan).exists());
}

#[test]
fn servers_share_a_separate_pager_and_its_frames() {
    let sandbox = Sandbox::with(&tiny());
    sandbox
        .try_serve("-pager pager.sock")
        .fails(1, &["jitllmd pager -socket"]);
    let pager = sandbox.pager("-host-mem 1G");
    let first = sandbox.serve("-pager pager.sock -load tiny");
    let second = sandbox.serve("-pager pager.sock -load tiny");
    assert_eq!(
        bits(&first.generate(&greedy("The", 8))),
        bits(&second.generate(&greedy("The", 8)))
    );
    let stats = second.cli("stats -json").json();
    assert_eq!(stats["pager"]["pid"], pager.pid());
    assert_eq!(
        stats["pager"]["resident_bytes"],
        stats["models"][0]["weight_bytes"]
    );
    first.stop();
    second.generate(&greedy("One", 8));
    signal(pager.pid(), Signal::SIGTERM);
    pager.ok();
    assert!(!sandbox.path("pager.sock").exists());
}

#[test]
fn time_in_which_nothing_ran_counts_against_nobody() {
    let server = Server::tiny("-queue-timeout 8s -stall-timeout 10s");
    server.sandbox.add("other", &deep());
    let pager = server.pager_pid();
    let worker = server.worker_pid();
    // These hold a request in the queue, and a load in its call to the pager.
    let children = [worker, pager].map(Frozen::new);
    let queued = server.send_until("queued", &greedy("The", 4), "queued");
    let loading = server.send_until("loading", &to("other", &greedy("The", 4)), "load");
    let mut unfinished = TcpStream::connect(&server.address).unwrap();
    unfinished.write_all(b"GET /healthz HTTP/1.1\r\n").unwrap();
    server.get("/healthz");

    let gateway = Frozen::new(server.process.pid());
    std::thread::sleep(Duration::from_secs(11));
    // The gateway wakes first, and looks at its deadlines while nobody can have answered.
    drop(gateway);
    std::thread::sleep(Duration::from_millis(200));
    drop(children);

    let rest = b"Host: localhost\r\nConnection: close\r\n\r\n";
    unfinished.write_all(rest).unwrap();
    assert_contains(&io::read_to_string(unfinished).unwrap(), &["200 OK"]);
    queued.reply().ok();
    loading.reply().ok();
    assert_eq!(server.pager_pid(), pager);
    assert_eq!(server.stats_of("tiny")["worker_pid"], worker);
}
