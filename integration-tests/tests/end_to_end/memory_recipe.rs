//! The commands of docs/memory.md, as they stand there.

use std::net::TcpListener;

use crate::harness::*;

#[test]
fn every_command_of_the_recipe_works() {
    let blocks = include_str!("../../../docs/memory.md").split("```sh\n").skip(1);
    let recipe: String = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
    let sandbox = Sandbox::new();
    // Large enough to page under the recipe's smallest budget.
    TinyModel { width: 512, ffn_width: 1024, ..deep() }.write_gguf(&sandbox.path("chat.gguf"));
    deep().write_gguf(&sandbox.path("small.gguf"));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let recipe = recipe.replace("127.0.0.1:4242", &address);
    let shell = Process::start(sandbox.env("JITLLM_ADDR", &address).command("bash -ec").arg(recipe));
    let said =
        ["FITS", "PAGES", "predicted", "paging_ms", "reloaded: ", "10% to chat-next", "unloaded", "enabled"];
    assert_contains(&shell.ok(), &said);
}
