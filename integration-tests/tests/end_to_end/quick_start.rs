//! Runs the first commands that a new user types, exactly as typed.

use std::net::TcpListener;

use crate::harness::*;

#[test]
fn the_quick_start_works_in_a_shell() {
    let sandbox = Sandbox::new();
    TinyModel::stories260k().write_gguf(&sandbox.path("stories260K.gguf"));
    let mut command = sandbox.command("bash -c");
    // Otherwise the script would talk to somebody else's server.
    for port in [4242, 8081] {
        TcpListener::bind(("127.0.0.1", port))
            .expect("this test needs ports 4242 and 8081 to be free");
    }
    let shell = Process::start(command.arg(include_str!("quick_start.sh")));
    shell.fails(1, &["jitllm convert", "stories260K.gguf"]);

    let output = shell.stdout();
    let reply = |status| {
        output
            .lines()
            .find(|line| line.ends_with(status))
            .expect(&output)
    };
    assert_contains(reply("} 404"), &["no-such-model", "stories260K"]);
    assert_contains(reply("} 400"), &["chat template", "/v1/completions"]);
    assert_contains(
        reply("} 200"),
        &[r#""completion_tokens":16"#, r#""finish_reason":"length""#],
    );
    assert_contains(
        &output,
        &["okloaded (1)", "on disk (0)", "5 of 5 block(s)", "FITS"],
    );
    assert_contains(
        &output,
        &["model stories260K   0 session(s)   16 tok generated, 5 prefilled"],
    );
}
