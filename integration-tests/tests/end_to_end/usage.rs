//! Tests the conventions that all command lines share.

use std::net::TcpListener;

use crate::harness::*;

#[test]
fn flags_take_one_dash_or_two_and_an_equals_sign() {
    let sandbox = Sandbox::with(&tiny());
    for flag in ["-n 3", "--n 3", "-n=3", "--n=3"] {
        let run = sandbox
            .run(&format!("jitllm run {flag} -json models/tiny.jlm Once"))
            .json();
        assert_eq!(list(&run["tokens"]).len(), 3, "{flag}");
    }
}

#[test]
fn variables_set_server_flags_and_yield_to_them() {
    let sandbox = Sandbox::with(&tiny())
        .env("JITLLM_MAX_BATCH", "7")
        .env("JITLLM_LOAD", "tiny");
    let sandbox = sandbox
        .env("JITLLM_HOST_MEM", "1.5gb")
        .env("JITLLM_MAX_SEQ", "");
    let server = sandbox.serve("");
    let stats = sandbox
        .env("JITLLM_ADDR", &server.address)
        .run("jitllmd stats -json")
        .json();
    assert_eq!(stats["models"][0]["width"], 7);
    assert_eq!(stats["pager"]["budget_bytes"], 3 << 29);
    assert_eq!(sandbox.serve("-max-batch 9").stats()["width"], 9);
}

#[test]
fn bad_usage_exits_2_and_names_the_fault() {
    let sandbox = Sandbox::new();
    for program in ["jitllm", "jitllmd", "jitllm-cli"] {
        sandbox.run(program).fails(2, &["verb", "-help"]);
        sandbox
            .run(&format!("{program} frobnicate"))
            .fails(2, &["frobnicate"]);
        assert_contains(&sandbox.run(&format!("{program} -help")).ok(), &["Usage"]);
        assert_contains(
            &sandbox.run(&format!("{program} -version")).ok(),
            &[program],
        );
    }
    sandbox.run("jitllm convert only-one").fails(2, &["DST"]);
    sandbox.run("jitllmd worker").fails(2, &["jitllmd serve"]);
    for flags in [
        "-host-mem lots",
        "-drain soon",
        "-max-batch 0",
        "-devices cuda:0",
        "-allow-origin example.com",
        "-stall-timeout 0",
        "-id a",
    ] {
        sandbox
            .try_serve(flags)
            .fails(2, &[flags.split(' ').next().unwrap()]);
    }
}

#[test]
fn a_verb_of_another_program_points_to_that_program() {
    let sandbox = Sandbox::new();
    for (typed, meant) in [
        ("jitllm serve -load tiny", "`jitllmd serve`"),
        ("jitllm chat", "`jitllm-cli chat`"),
        ("jitllm ps", "`jitllm-cli models`"),
        ("jitllmd pull acme/tiny", "`jitllm pull`"),
        ("jitllm-cli ls", "`jitllm list`"),
    ] {
        sandbox.run(typed).fails(2, &[meant]);
    }
}

#[test]
fn a_file_that_is_saved_as_utf16_is_named_as_that() {
    let sandbox = Sandbox::with(&tiny());
    let units = |text: &'static str| text.encode_utf16();
    let encodings: [Vec<u8>; 3] = [
        units("\u{feff}secret\r\n")
            .flat_map(u16::to_le_bytes)
            .collect(),
        units("\u{feff}secret\r\n")
            .flat_map(u16::to_be_bytes)
            .collect(),
        units("secret").flat_map(u16::to_le_bytes).collect(),
    ];
    for bytes in encodings {
        std::fs::write(sandbox.path("wide"), bytes).unwrap();
        let cause = ["wide", "UTF-16", "save it as UTF-8"];
        for flag in [
            "-api-key-file",
            "-admin-key-file",
            "-config",
            "-chat-template",
        ] {
            sandbox.try_serve(&format!("{flag} wide")).fails(1, &cause);
        }
        sandbox
            .run("jitllm-cli stats -addr 127.0.0.1:0 -admin-key-file wide")
            .fails(1, &cause);
    }
}

#[test]
fn failures_exit_1_and_name_the_cause() {
    let sandbox = Sandbox::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox
        .try_serve(&format!("-addr {}", taken.local_addr().unwrap()))
        .fails(1, &["-addr"]);
    sandbox
        .try_serve("-load absent")
        .fails(1, &["absent", "jitllm convert"]);
    sandbox.try_serve("-models absent").fails(1, &["absent"]);
    sandbox
        .env("JITLLM_CPU_TIER", "abacus")
        .try_serve("")
        .fails(1, &["JITLLM_CPU_TIER"]);
    sandbox
        .run("jitllm info absent.jlm")
        .fails(1, &["absent.jlm"]);

    let client = sandbox.run(&format!(
        "jitllm-cli stats -addr {}",
        taken.local_addr().unwrap()
    ));
    drop(taken.accept());
    client.fails(1, &["jitllmd serve", "-addr"]);
}
