//! Runs the commands in the docs, exactly as they are written there.

use std::net::TcpListener;

use crate::harness::*;

fn follow(page: &str, sandbox: &Sandbox) -> String {
    let recipe: String = page
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    let recipe = recipe.replace("127.0.0.1:4242", &address);
    Process::start(
        sandbox
            .env("JITLLM_ADDR", &address)
            .command("bash -ec")
            .arg(recipe),
    )
    .ok()
}

#[test]
fn every_command_about_memory_works() {
    let sandbox = Sandbox::new();
    // Large enough to page under the recipe's smallest budget.
    TinyModel {
        width: 512,
        ffn_width: 1024,
        ..deep()
    }
    .write_gguf(&sandbox.path("chat.gguf"));
    deep().write_gguf(&sandbox.path("small.gguf"));
    let said = [
        "FITS",
        "PAGES",
        "predicted",
        "paging_ms",
        "reloaded: ",
        "10% to chat-next",
        "unloaded",
        "enabled",
    ];
    assert_contains(
        &follow(include_str!("../../../docs/memory.md"), &sandbox),
        &said,
    );
}

#[test]
fn every_command_of_troubleshooting_works() {
    let sandbox = Sandbox::new();
    sandbox.add("chat", &deep());
    let said = [
        "longer_prompts",
        "slow-one   completed",
        "the template matches",
        "<|im_start|>user",
        "jitllm_num_requests_waiting",
    ];
    assert_contains(
        &follow(include_str!("../../../docs/troubleshooting.md"), &sandbox),
        &said,
    );
}
