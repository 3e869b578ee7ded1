//! Tests `pull`, `list`, `rm` and `chat`, and that a name serves wherever a file does.

use std::fs::{self, File};
use std::path::Path;

use jitllm_testkit::{Fault, Gguf, GgufValue, MockHub};

use crate::harness::*;

/// The default models folder in a sandbox.
const FOLDER: &str = "data/jitllm/models";

/// Serves as `repository` whatever `fill` writes.
fn hub(repository: &str, fill: impl FnOnce(&Path)) -> (Sandbox, MockHub) {
    let sandbox = Sandbox::new();
    let folder = sandbox.path("repository");
    fs::create_dir(&folder).unwrap();
    fill(&folder);
    let hub = MockHub::serve(repository, &folder);
    (sandbox.env("HF_ENDPOINT", &hub.endpoint()), hub)
}

fn checkpoint_hub() -> (Sandbox, MockHub) {
    hub("acme/tiny", |folder| tiny().write_checkpoint(folder))
}

fn files(sandbox: &Sandbox) -> Vec<String> {
    let entries = sandbox.path(FOLDER).read_dir().unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// One field of each model in `jitllm list`.
fn listed(sandbox: &Sandbox, field: &str) -> Value {
    let listing = sandbox.run("jitllm list -json").json();
    let models = list(&listing["models"]).iter();
    models.map(|model| model[field].clone()).collect()
}

fn serve_default_folder(sandbox: &Sandbox) -> Server {
    let line = "jitllmd serve -addr 127.0.0.1:0 -threads 1";
    Server::of(sandbox, sandbox.run(line))
}

fn type_into_chat(server: &Server, arguments: &str, typed: &str) -> Process {
    let path = server.sandbox.path("typed");
    fs::write(&path, typed).unwrap();
    let line = format!("jitllm-cli chat -addr {} {arguments}", server.address);
    let mut command = server.sandbox.command(&line);
    Process::start(command.stdin(File::open(path).unwrap()))
}

#[test]
fn a_model_is_pulled_listed_run_served_and_removed_with_no_path_typed() {
    let (sandbox, hub) = checkpoint_hub();
    assert_eq!(listed(&sandbox, "name"), json!([]));
    let server = serve_default_folder(&sandbox);

    assert_contains(&sandbox.run("jitllm pull acme/tiny").ok(), &["pulled tiny"]);
    assert_eq!(files(&sandbox), ["tiny.jlm", "tiny.jlm.source"]);
    assert!(!sandbox.path(".cache").exists());
    assert_contains(
        &sandbox.run("jitllm list").ok(),
        &["tiny", "llama", "q8_0", "acme/tiny"],
    );
    let requests = hub.requests();
    for source in [
        "hf.co/ACME/Tiny:latest",
        &format!("{}/acme/tiny/tree/main", hub.endpoint()),
    ] {
        let again = sandbox.run(&format!("jitllm pull {source}")).ok();
        assert_contains(&again, &["already have tiny"]);
    }
    assert_eq!(hub.requests(), requests);

    let reply = sandbox.run("jitllm run tiny:latest -chat -n 8 hello").ok();
    assert_eq!(
        type_into_chat(&server, "-n 8 -temp 0", "hello\n").ok(),
        reply
    );

    let refusal = ["being served", "-unload tiny"];
    sandbox.run("jitllm rm tiny").fails(1, &refusal);
    assert_eq!(files(&sandbox), ["tiny.jlm", "tiny.jlm.source"]);
    server.cli("models -unload tiny").ok();
    sandbox.run("jitllm rm tiny").ok();
    assert_eq!(files(&sandbox), [""; 0]);
    assert_eq!(server.get("/v1/models").ok()["data"], json!([]));
}

#[test]
fn a_killed_pull_is_never_listed_and_resumes_or_is_cleared() {
    let (sandbox, hub) = checkpoint_hub();
    let server = serve_default_folder(&sandbox);
    let pull_and_kill = |name: &str| {
        hub.inject([Fault::StallAfter(1000)]);
        let line = format!("jitllm pull acme/tiny -id {name}");
        let pull = sandbox.run(&line);
        let downloads = sandbox.path(&format!("{FOLDER}/.{name}.jlm.download"));
        let partial_bytes = || {
            let commit = downloads.read_dir().ok()?.next()?.ok()?.path();
            Some(commit.join("model.safetensors.part").metadata().ok()?.len())
        };
        wait_for(partial_bytes, |bytes| *bytes == Some(1000));
        sandbox.run(&line).fails(1, &["already being pulled"]);
        sandbox
            .run(&format!("jitllm rm {name}"))
            .fails(1, &["being pulled"]);
        drop(pull);
    };

    pull_and_kill("cleared");
    // As if it had got as far as the conversion.
    fs::write(sandbox.path(&format!("{FOLDER}/cleared.jlm.part")), "half").unwrap();
    let listing = sandbox.run("jitllm list -json").json();
    assert_eq!(listing["models"], json!([]));
    assert_eq!(listing["unfinished"], json!(["cleared"]));
    assert_eq!(server.get("/v1/models").ok()["data"], json!([]));
    sandbox.run("jitllm rm cleared").ok();
    assert_eq!(files(&sandbox), [""; 0]);

    pull_and_kill("resumed");
    let pull = sandbox.run("jitllm pull acme/tiny");
    pull.ok();
    assert_contains(&pull.stderr(), &["resuming"]);
    assert_contains(
        &hub.requests().pop().unwrap(),
        &["model.safetensors from=1000"],
    );
    assert_eq!(files(&sandbox), ["resumed.jlm", "resumed.jlm.source"]);
    sandbox.run("jitllm verify resumed").ok();
}

#[test]
fn a_quant_chooses_among_gguf_files() {
    let model = |weights| TinyModel {
        weights,
        ffn_width: 128,
        ..tiny()
    };
    let (sandbox, hub) = hub("acme/Tiny-GGUF", |folder| {
        fs::write(folder.join("mmproj-Q8_0.gguf"), "no model").unwrap();
        model(WeightType::Q4_0).write_gguf(&folder.join("Tiny-Q4_K_M.gguf"));
        let mut first = model(WeightType::Q8_0).gguf();
        let second = Gguf {
            keys: Default::default(),
            tensors: first.tensors.split_off(7),
        };
        fs::create_dir(folder.join("Q8_0")).unwrap();
        for (index, mut shard) in (0..).zip([first, second]) {
            shard.set("split.no", GgufValue::U32(index));
            shard.set("split.count", GgufValue::U32(2));
            shard.write(&folder.join(format!("Q8_0/Tiny-Q8_0-0000{}-of-00002.gguf", index + 1)));
        }
    });
    let pull = |rest: &str| sandbox.run(&format!("jitllm pull acme/Tiny-GGUF{rest}"));
    pull(":q4_k").fails(1, &["no quant Q4_K", "Q4_K_M, Q8_0"]);
    pull("@v9").fails(1, &["@v9", "404"]);
    assert_eq!(files(&sandbox), [""; 0]);

    pull("").ok();
    pull(":q8_0@refs/pr/1").ok();
    assert_eq!(listed(&sandbox, "name"), json!(["Tiny-GGUF", "Tiny-Q8_0"]));
    assert_eq!(listed(&sandbox, "weight_type"), json!(["q4_0", "q8_0"]));
    let requests = hub.requests().join("\n");
    assert!(requests.contains("revision/refs%2Fpr%2F1"));
    // The projector was looked at, and the models were pulled without it.
    assert!(requests.contains("mmproj"));

    sandbox.run("jitllm info Tiny-GGUF:q8_0").ok();
    sandbox
        .run("jitllm rm other/Tiny-GGUF")
        .fails(1, &["no model"]);
    sandbox.run("jitllm rm hf.co/acme/Tiny-GGUF tiny:q8_0").ok();
    assert_eq!(files(&sandbox), [""; 0]);
}

#[test]
fn a_quant_is_the_type_that_a_checkpoint_gets_in_pull_and_in_serve() {
    let (sandbox, hub) = checkpoint_hub();
    sandbox
        .run("jitllm pull acme/tiny:Q3_K_M")
        .fails(1, &["F16, Q4_0, Q4_K, Q8_0"]);
    sandbox.run("jitllm pull acme/tiny:f16 -models models").ok();
    let requests = hub.requests();
    assert_eq!(
        sandbox.serve("-pull acme/tiny:F16").stats()["id"],
        "tiny-F16"
    );
    assert_eq!(hub.requests(), requests);
    let sandbox = sandbox.env("JITLLM_MODELS", "models");
    assert_eq!(listed(&sandbox, "weight_type"), json!(["f16"]));
}

#[test]
fn a_pull_that_cannot_fit_fetches_no_weights_and_leaves_nothing() {
    let (sandbox, hub) = checkpoint_hub();
    hub.claim_size(1 << 60);
    sandbox
        .run("jitllm pull acme/tiny")
        .fails(1, &[FOLDER, "disk space", "is free"]);
    assert!(!hub.requests().concat().contains("safetensors"));
    assert_eq!(files(&sandbox), [""; 0]);
}

#[test]
fn a_pull_waits_for_a_busy_hub_and_says_so() {
    let (sandbox, hub) = checkpoint_hub();
    hub.inject([Fault::Throttle("retry-after: 1")]);
    let pull = sandbox.run("jitllm pull acme/tiny");
    pull.ok();
    assert_contains(&pull.stderr(), &["429", "1 s; waiting"]);
}

#[test]
fn no_name_replaces_another_model_or_leaves_the_folder() {
    let (sandbox, _hub) = checkpoint_hub();
    let run = |line: &str| sandbox.run(&format!("jitllm {line} -models models"));
    fs::write(sandbox.path("models/tiny.jlm"), "mine").unwrap();
    fs::write(sandbox.path("outside.jlm"), "mine").unwrap();
    run("pull acme/tiny").fails(1, &["was not pulled", "-id"]);
    run("pull acme/tiny -id second").ok();
    run("pull other/tiny -id second").fails(1, &["holds acme/tiny"]);
    run("pull acme/tiny -id ../outside").fails(2, &["-id", "no /"]);
    run("pull llama3:8b").fails(2, &["OWNER/REPO"]);
    run("rm ../outside").fails(1, &["no model", "second, tiny"]);
    run("rm tiny absent").fails(1, &["absent"]);
    for kept in ["models/tiny.jlm", "outside.jlm"] {
        assert_eq!(fs::read(sandbox.path(kept)).unwrap(), b"mine");
    }
    assert_contains(
        string(&run("list -json").json()["models"][1]["problem"]),
        &["tiny.jlm"],
    );

    std::os::unix::fs::symlink("../outside.jlm", sandbox.path("models/link.jlm")).unwrap();
    run("rm link").ok();
    assert!(sandbox.path("outside.jlm").exists() && !sandbox.path("models/link.jlm").exists());
}

#[test]
fn every_verb_that_takes_a_file_takes_a_name() {
    let sandbox = Sandbox::with(&tiny());
    fs::create_dir(sandbox.path("tiny")).unwrap();
    fs::write(sandbox.path("text"), "the dog saw a cat ".repeat(20)).unwrap();
    for verb in [
        "info NAME",
        "verify NAME",
        "tokenize NAME Once",
        "run NAME Once -n 1",
        "bench NAME -p 4 -n 1 -r 1",
        "perplexity NAME text -context 16 -chunks 1",
        "template check NAME -lock lock -update",
        "doctor NAME",
    ] {
        let run = |name| {
            sandbox.run(&format!(
                "jitllm {} -models models",
                verb.replace("NAME", name)
            ))
        };
        run("tiny").ok();
        run("absent").fails(1, &["absent", "which has tiny", "jitllm pull"]);
    }
    assert_eq!(sandbox.serve("-load Tiny:latest").stats()["id"], "tiny");
}

#[test]
fn chat_keeps_its_turns_until_the_context_is_full() {
    let sandbox = Sandbox::with(&tiny());
    sandbox.add("other", &tiny());
    let server = sandbox.serve("-max-seq 96");
    type_into_chat(&server, "", "hello\n").fails(1, &["other, tiny", "name one"]);
    type_into_chat(&server, "absent", "hello\n").fails(1, &["absent", "other, tiny"]);

    let greedy = "tiny:latest -n 12 -temp 0";
    let first = text(&server.generate(&chat(user("hello")))).to_owned();
    let second = server.generate(&chat(json!([
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": first},
        {"role": "user", "content": "more"},
    ])));
    assert_eq!(
        type_into_chat(
            &server,
            greedy,
            "hello\nmore\n/clear\nhello\n/bye\nunread\n"
        )
        .ok(),
        format!("{first}\n{}\n{first}\n", text(&second))
    );

    // Only one model is loaded by now, so it need not be named.
    let long = type_into_chat(&server, "-n 12", &"hello\n".repeat(8));
    long.ok();
    assert_contains(&long.stderr(), &["context is full"]);
    type_into_chat(&server, "", &"hello ".repeat(200)).fails(1, &["96"]);
}
