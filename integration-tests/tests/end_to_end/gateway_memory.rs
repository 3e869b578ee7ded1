//! Tests that the gateway stays within `-gateway-mem`, by the memory that the kernel says it has.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::thread;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::harness::*;

const MIB: usize = 1 << 20;
const COMPLETIONS: &str = "POST /v1/completions";

fn kernel_bytes(server: &Server, name: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let kib = line.unwrap().split_whitespace().nth(1).unwrap();
    kib.parse::<usize>().unwrap() << 10
}

fn resident_bytes(server: &Server) -> usize {
    kernel_bytes(server, "VmRSS")
}

#[track_caller]
fn assert_peak_below(server: &Server, most: usize) {
    let peak = kernel_bytes(server, "VmHWM");
    println!("the peak was {} MiB", peak / MIB);
    assert!(peak < most, "more than {} MiB", most / MIB);
}

fn gateway_stat(server: &Server, name: &str) -> usize {
    number(&server.get("/jitllm/v1/stats").ok()["gateway"][name]) as usize
}

/// Sends all but the end of a body on each connection, as far as the server takes it.
fn hold_back_bodies(address: &str, count: usize) -> Vec<TcpStream> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let len = MIB - 100;
    let head =
        format!("{COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len}\r\n\r\n");
    let request = [head.as_bytes(), &vec![b' '; len - 1]].concat();
    let connect = |_| {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nonblocking(true).unwrap();
        (socket, &request[..])
    };
    let mut uploads: Vec<_> = (0..count).map(connect).collect();
    let send_more = || {
        for (socket, rest) in uploads.iter_mut().filter(|(_, rest)| !rest.is_empty()) {
            match socket.write(rest) {
                Ok(sent) => *rest = &rest[sent..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => *rest = &[],
            }
        }
        uploads.iter().filter(|(_, rest)| !rest.is_empty()).count()
    };
    wait_for(send_more, |unfinished| *unfinished == 0);
    uploads.into_iter().map(|(socket, _)| socket).collect()
}

/// Returns the replies to 32 prompts of 1.04 MB, as words and as one word, raw and in a chat.
fn send_long_prompts(address: &str) -> Vec<Reply> {
    let send = |index: usize| {
        let text = ["the ", "tttt"][index % 2].repeat(260_000);
        let (route, body) = match index % 4 {
            0 | 1 => (COMPLETIONS, greedy(text, 1)),
            _ => ("POST /v1/chat/completions", chat(user(text))),
        };
        Call::send(address, route, &[], body.to_string().as_bytes()).reply()
    };
    thread::scope(|scope| {
        let calls = Vec::from_iter((0..32).map(|index| scope.spawn(move || send(index))));
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    })
}

fn many_choices_with_long_stops() -> Value {
    let stops = Vec::from_iter((0..64).map(|index| format!("{index:01024}")));
    let changes = json!({"stop": stops, "n": 128, "logprobs": null});
    with(&greedy(vec!["The"; 8], 2), changes)
}

fn padded(bytes: usize) -> Value {
    with(&greedy("The", 2), json!({"user": "a".repeat(bytes)}))
}

#[test]
fn bodies_that_are_held_back_share_one_bound_and_their_memory_returns() {
    let server = Server::tiny("");
    let idle = resident_bytes(&server);
    let held = hold_back_bodies(&server.address, 1500);
    wait_for(|| resident_bytes(&server), |now| *now > idle + 200 * MIB);
    server.generate(&greedy("The", 2));
    server.generate(&padded(2 * MIB));
    assert_peak_below(&server, gateway_stat(&server, "memory_limit_bytes") * 2 / 3);
    drop(held);
    wait_for(|| resident_bytes(&server), |now| *now < idle + 64 * MIB);
}

#[test]
fn a_prompt_far_beyond_the_context_is_refused_without_being_tokenized() {
    let server = Server::tiny("-max-seq 8192");
    let idle = resident_bytes(&server);
    for reply in send_long_prompts(&server.address) {
        reply.error(400, &["has about", "8192"]);
    }
    assert_peak_below(&server, idle + 192 * MIB);

    // A count is exact whatever the context, and the refusal's estimate is near it.
    let body = greedy("the ".repeat(25_000), 1);
    let count = number(&server.post_to("/tokenize", &body).ok()["count"]);
    let refusal = server.post(&body).error(400, &[]);
    let mut words = string(&refusal["message"]).split(' ');
    let estimate = words.find_map(|word| word.parse::<f64>().ok()).unwrap();
    assert!((estimate / count - 1.0).abs() < 0.01, "{estimate} {count}");
}

#[test]
fn choices_share_the_tables_of_their_stops() {
    let server = Server::tiny("");
    let idle = resident_bytes(&server);
    let reply = server.generate(&many_choices_with_long_stops());
    assert_eq!(list(&reply["choices"]).len(), 1024);
    assert_peak_below(&server, idle + 32 * MIB);
}

#[test]
fn under_all_three_loads_the_gateway_keeps_its_limit_and_answers() {
    // The queue has places for the 1,024 choices and all the rest, so only memory is scarce.
    let server = Server::tiny("-max-seq 8192 -gateway-mem 1GiB -max-queue 2048");
    let address = &server.address;
    let expected = bits(&server.generate(&greedy("The", 8)));
    let unused = gateway_stat(&server, "memory_bytes");
    thread::scope(|scope| {
        let holding = scope.spawn(|| hold_back_bodies(address, 1500));
        let used = || gateway_stat(&server, "memory_bytes");
        wait_for(used, |used| *used > unused + 96 * MIB);
        let prompts = scope.spawn(|| send_long_prompts(address));
        let choices = server.send("choices", &many_choices_with_long_stops());
        choices.reply().ok();
        loop {
            assert_eq!(bits(&server.generate(&greedy("The", 8))), expected);
            if holding.is_finished() && prompts.is_finished() {
                break;
            }
            thread::sleep(std::time::Duration::from_millis(100));
        }
        for reply in prompts.join().unwrap() {
            assert!([400, 503].contains(&reply.status), "{}", reply.text());
        }
    });
    assert_peak_below(&server, 1024 * MIB);
    let limit = format!("jitllm_gateway_memory_limit_bytes {}\n", 1024 * MIB);
    assert_contains(&server.get("/metrics").text(), &[&limit]);
    assert_contains(&server.cli("stats").ok(), &["in use of 1.00 GiB"]);
}

#[test]
fn a_request_counts_as_what_it_takes_and_not_as_its_bytes() {
    let objects = json!(vec![json!({"a": 0}); 150_000]);
    let call = json!({"function": {"name": "f", "arguments": objects.to_string()}});
    let echo = json!({"echo": true, "n": 128, "logprobs": 20});
    let small = Sandbox::with(&tiny());
    std::fs::write(small.path("jitllm.toml"), "gateway-mem = \"128MiB\"").unwrap();
    let small = small.serve("-config jitllm.toml");
    let with_objects = with(&greedy("The", 1), json!({"metadata": objects}));
    for body in [
        &with_objects,
        &chat(json!([{"role": "assistant", "tool_calls": [call]}])),
        &with(&greedy(ids(1, 4000), 1), echo),
    ] {
        small.post(body).error(413, &["-gateway-mem", "128"]);
    }
    assert_peak_below(&small, 128 * MIB);
    Server::tiny("").generate(&with_objects);
}

#[test]
fn replies_that_nobody_reads_give_way_to_other_requests() {
    let server = Server::tiny("-gateway-mem 192MiB");
    // A response repeats its `metadata`, so each of these is larger than a socket's buffers.
    let body = json!({
        "model": "tiny", "input": "The", "max_output_tokens": 1,
        "metadata": {"notes": "a".repeat(12 * MIB)},
    });
    let body = body.to_string();
    let ask = |_| server.call("POST /v1/responses", &[], body.as_bytes());
    let unread: Vec<_> = (0..8).map(ask).collect();
    assert!(unread.iter().all(|reply| reply.status == 200));
    let metrics = server.get("/metrics").text();
    assert!(!metrics.contains("jitllm_gateway_evictions_total 0\n"));
}
