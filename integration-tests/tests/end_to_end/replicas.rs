//! Tests two servers behind vllm-router, started as docs/replicas.md says.

use std::net::{TcpListener, TcpStream};

use crate::harness::*;

const KEY: &str = "Authorization: Bearer shared";

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

fn route(replicas: &[Server; 2]) -> (Process, String) {
    let recipe = include_str!("../../../docs/replicas.md")
        .split_once("\nvllm-router ")
        .unwrap()
        .1;
    let port = free_port();
    let flags = (recipe
        .split_once("```")
        .unwrap()
        .0
        .replace('\\', "")
        .replace("30000", &port.to_string()))
    .replace("one:4242", &replicas[0].address)
    .replace("two:4242", &replicas[1].address);
    let mut command = replicas[0].sandbox.command("env");
    command
        .arg(python_program("vllm-router"))
        .args(flags.split_whitespace());
    let router = Process::start(command.args(["--prometheus-port", &free_port().to_string()]));
    let address = format!("127.0.0.1:{port}");
    wait_for(|| TcpStream::connect(&address).is_ok(), |listens| *listens);
    (router, address)
}

fn chat(address: &str, topic: usize, tokens: usize) -> Reply {
    let messages = json!([{"role": "user", "content": format!("{topic} ").repeat(40)}]);
    let body = json!({
        "model": "tiny",
        "messages": messages,
        "stream": true,
        "temperature": 0,
        "ignore_eos": true,
        "max_tokens": tokens,
    });
    let headers = ["Content-Type: application/json", KEY];
    Call::send(
        address,
        "POST /v1/chat/completions",
        &headers,
        body.to_string().as_bytes(),
    )
    .reply()
}

fn said(reply: Reply) -> String {
    assert_eq!(reply.status, 200);
    reply
        .chunks()
        .iter()
        .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
        .collect()
}

#[test]
fn service_goes_on_when_a_replica_stops_or_dies() {
    for end in [Signal::SIGTERM, Signal::SIGKILL] {
        let sandbox = Sandbox::with(&tiny()).env("JITLLM_ADMIN_KEY", "operator");
        let replicas = ["one", "two"]
            .map(|name| sandbox.serve(&format!("-load tiny -api-key shared -state {name}")));
        let (_router, address) = route(&replicas);
        let ask = |address: &str| {
            let replies: Vec<_> = (0..16).map(|topic| chat(address, topic, 40)).collect();
            replies.into_iter().map(said).collect::<Vec<_>>()
        };
        let routed = ask(&address);
        for replica in &replicas {
            assert!(
                number(&replica.cli("stats -json").json()["models"][0]["tokens_generated"]) > 0.0
            );
        }
        assert_eq!(routed, ask(&replicas[1].address));

        // Only a drain saves the streams that a replica holds.
        let held: Vec<_> = (0..4)
            .filter(|_| end == Signal::SIGTERM)
            .map(|topic| chat(&address, topic, 1500))
            .collect();
        signal(replicas[0].process.pid(), end);
        assert_eq!(ask(&address), routed);
        for (topic, reply) in held.into_iter().enumerate() {
            assert_eq!(said(reply), said(chat(&replicas[1].address, topic, 1500)));
        }
        replicas[0].process.wait();
        assert_eq!(ask(&address), routed);
    }
}
