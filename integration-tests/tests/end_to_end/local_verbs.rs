//! Tests the verbs of `jitllm`, which need no server.

use std::fs::{self, File};

use crate::harness::*;

#[test]
fn convert_and_info_describe_the_same_file() {
    let sandbox = Sandbox::with(&tiny());
    let converted = sandbox
        .run("jitllm convert tiny.gguf small.jlm -quant q8_0 -json")
        .json();
    assert_eq!(
        converted["file_bytes"],
        sandbox.path("small.jlm").metadata().unwrap().len()
    );
    let small = sandbox.run("jitllm info small.jlm -json").json();
    let full = sandbox.run("jitllm info models/tiny.jlm -json").json();
    assert_eq!(
        (&small["blocks"], &small["vocab_size"]),
        (&json!(2), &json!(512))
    );
    assert!(number(&small["weight_bytes"]) < number(&full["weight_bytes"]) / 2.0);
    assert_contains(
        &sandbox.run("jitllm info small.jlm").ok(),
        &["llama", string(&small["digest"])],
    );
}

#[test]
fn tokenize_reads_either_format_and_standard_input() {
    let sandbox = Sandbox::with(&tiny());
    let tokens = sandbox
        .run("jitllm tokenize models/tiny.jlm Once<|im_end|>")
        .json();
    assert_eq!((&tokens[0], &tokens[2]), (&json!(1), &json!(511)));
    fs::write(sandbox.path("text"), "Once<|im_end|>").unwrap();
    let mut piped = sandbox.command("jitllm tokenize tiny.gguf");
    assert_eq!(
        Process::start(piped.stdin(File::open(sandbox.path("text")).unwrap())).json(),
        tokens
    );
    let plain = sandbox
        .run("jitllm tokenize tiny.gguf Once<|im_end|> -no-special")
        .json();
    assert!(plain[0] == tokens[1] && !list(&plain).contains(&json!(511)));
}

#[test]
fn run_says_what_the_server_says() {
    let server = Server::tiny("");
    let run = |rest: &str| {
        server
            .sandbox
            .run(&format!("jitllm run -devices cpu models/tiny.jlm {rest}"))
    };
    assert_eq!(
        run("Once").ok(),
        format!("{}\n", text(&server.generate(&greedy("Once", 16))))
    );
    assert_eq!(
        run("-chat -n 12 -json hello").json()["text"],
        text(&server.generate(&chat(user("hello"))))
    );
}

#[test]
fn bench_and_perplexity_do_the_work_that_is_asked() {
    let sandbox = Sandbox::with(&tiny());
    let bench = "jitllm bench models/tiny.jlm -p 40 -n 4 -depth 33 -streams 3 -threads 1";
    let report = sandbox.run(&format!("{bench} -json")).json();
    assert_eq!(
        (&report["prefill"]["tokens"], &report["decode"]["tokens"]),
        (&json!(40), &json!(12))
    );
    assert_contains(&sandbox.run(bench).ok(), &["prefill 40", "decode 4 x 3"]);

    fs::write(sandbox.path("text"), "the dog saw a cat ".repeat(20)).unwrap();
    let scored = sandbox
        .run("jitllm perplexity models/tiny.jlm text -context 32 -chunks 2 -json")
        .json();
    assert!(scored["chunks"] == 2 && number(&scored["perplexity"]) > 1.0);
}

#[test]
fn doctor_and_hardware_describe_the_host() {
    let sandbox = Sandbox::with(&tiny()).env("JITLLM_CPU_TIER", "portable");
    let doctor = sandbox.run("jitllm doctor models/tiny.jlm").json();
    for field in [
        "status",
        "host",
        "memory",
        "devices",
        "container",
        "problems",
        "next",
    ] {
        assert!(!doctor[field].is_null(), "{field}");
    }
    assert_eq!(doctor["problems"][0]["code"], "slow_kernels");
    assert_eq!(
        sandbox.run("jitllm hardware -json").json()["host"],
        doctor["host"]
    );
    sandbox
        .run("jitllm doctor tiny.gguf")
        .fails(1, &["jitllm convert"]);
}

#[test]
fn verify_names_the_tensors_of_a_damaged_page() {
    let sandbox = Sandbox::with(&tiny());
    assert_contains(
        &sandbox.run("jitllm verify models/tiny.jlm").ok(),
        &["ok: "],
    );
    let mut bytes = std::fs::read(sandbox.path("models/tiny.jlm")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(sandbox.path("bad.jlm"), bytes).unwrap();
    let verify = sandbox.run("jitllm verify bad.jlm");
    verify.fails(1, &["1 of", "bad.jlm", "checksum"]);
    assert_contains(&verify.stdout(), &["output.weight"]);
}

#[test]
fn a_kill_or_a_full_disk_during_conversion_leaves_the_old_output_whole() {
    let sandbox = Sandbox::with(&tiny());
    deep().write_gguf(&sandbox.path("deep.gguf"));
    let old = std::fs::read(sandbox.path("models/tiny.jlm")).unwrap();
    // Past the limit on a file's size, the kernel kills the writer, or fails its write if that
    // signal is ignored.
    for (trap, status) in [("", None), ("trap '' XFSZ;", Some(1))] {
        let script =
            format!("{trap} ulimit -c 0 -f 2000; exec jitllm convert deep.gguf models/tiny.jlm");
        assert_eq!(
            Process::start(sandbox.command("bash -c").arg(script)).wait(),
            status
        );
        assert!(std::fs::read(sandbox.path("models/tiny.jlm")).unwrap() == old);
    }
    assert_eq!(sandbox.path("models").read_dir().unwrap().count(), 1);
}
