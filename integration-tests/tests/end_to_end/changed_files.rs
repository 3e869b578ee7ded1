//! Tests models whose files are replaced, overwritten or damaged while they are served.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};

use jitllm_testkit::GgufValue;

use crate::harness::*;

fn answer(server: &Server, model: &str) -> Vec<(Value, Value)> {
    bits(&server.generate(&to(model, &greedy("The", 4))))
}

fn model_path(sandbox: &Sandbox, name: &str) -> std::path::PathBuf {
    sandbox.path(&format!("models/{name}.jlm"))
}

/// As `cp` does, which keeps the inode of a file that exists.
fn copy(sandbox: &Sandbox, from: &str, to: &str) {
    fs::copy(model_path(sandbox, from), model_path(sandbox, to)).unwrap();
}

/// As `mv` does.
fn replace(sandbox: &Sandbox, from: &str, to: &str) {
    copy(sandbox, from, "new");
    fs::rename(model_path(sandbox, "new"), model_path(sandbox, to)).unwrap();
}

/// A second call repairs what the first has damaged.
fn flip_a_bit(sandbox: &Sandbox, name: &str) {
    let path = model_path(sandbox, name);
    let bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&[bytes[middle] ^ 1], middle as u64)
        .unwrap();
}

/// With `tiny` and `other`, which differ in their weights.
fn two_models(shape: TinyModel) -> Sandbox {
    let sandbox = Sandbox::with(&shape);
    sandbox.add("other", &TinyModel { seed: 1, ..shape });
    sandbox
}

fn serve_paged(sandbox: &Sandbox) -> Server {
    let least = sandbox.info("tiny", "least_bytes");
    sandbox.serve(&format!("-no-prefix-cache -maxmem {least}"))
}

#[test]
fn reload_serves_the_file_that_has_taken_a_loaded_models_place() {
    let sandbox = two_models(tiny());
    copy(&sandbox, "tiny", "first");
    let server = sandbox.serve("");
    let [first, other] = ["first", "other"].map(|id| answer(&server, id));
    let link = || {
        fs::remove_file(model_path(&sandbox, "tiny")).unwrap();
        symlink("first.jlm", model_path(&sandbox, "tiny")).unwrap();
    };
    let ways: [(&dyn Fn(), _); 4] = [
        (&|| replace(&sandbox, "other", "tiny"), &other),
        (&|| sandbox.add("tiny", &tiny()), &first),
        (&|| copy(&sandbox, "other", "tiny"), &other),
        (&link, &first),
    ];
    for (change, expected) in ways {
        let before = answer(&server, "tiny");
        change();
        assert_eq!(answer(&server, "tiny"), before);
        assert_eq!(server.cli("reload").ok(), "reloaded: tiny restarted\n");
        assert_eq!(&answer(&server, "tiny"), expected);
    }

    let worker = server.stats_of("tiny")["worker_pid"].take();
    replace(&sandbox, "first", "tiny");
    server.cli("reload").ok();
    assert_eq!(server.stats_of("tiny")["worker_pid"], worker);
    // The weights are the same, and only the template has gone.
    sandbox.add(
        "tiny",
        &TinyModel {
            chat: false,
            ..tiny()
        },
    );
    server.cli("reload").ok();
    server
        .post(&chat(user("hello")))
        .error(400, &["no chat template"]);
}

#[test]
fn reload_takes_a_new_draft_and_the_template_of_a_model_that_was_added() {
    let sandbox = two_models(tiny());
    let template = |text: &str| {
        let jinja = format!("{text}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}");
        fs::write(sandbox.path("chat.jinja"), jinja).unwrap();
    };
    template("");
    let server = sandbox.serve("-speculate draft -draft other -draft-tokens 4");
    let accepted = || {
        let reply = server.generate(&with(&seeded(ids(1, 9), 21), json!({"temperature": 2})));
        number(&reply["jitllm"]["accepted_tokens"])
    };
    assert!(accepted() < 16.0);
    // A model is its own perfect draft.
    replace(&sandbox, "tiny", "other");
    assert_eq!(server.cli("reload").ok(), "reloaded: tiny restarted\n");
    assert_eq!(accepted(), 16.0);

    server
        .cli("models -load tiny -id added -chat-template chat.jinja")
        .ok();
    let hash =
        || server.generate(&to("added", &chat(user("hi"))))["jitllm"]["template_hash"].take();
    let before = hash();
    template("the dog saw ");
    assert_eq!(server.cli("reload").ok(), "reloaded: added changed\n");
    assert_ne!(hash(), before);
}

#[test]
fn a_paged_model_that_is_overwritten_serves_the_new_file_from_the_next_request() {
    let sandbox = two_models(deep());
    copy(&sandbox, "tiny", "twin");
    let server = serve_paged(&sandbox);
    // These two share their frames, which are read from the file that was loaded last.
    let [twin, _, other] = ["twin", "tiny", "other"].map(|id| answer(&server, id));
    copy(&sandbox, "other", "tiny");
    assert_eq!(answer(&server, "twin"), twin);
    assert_eq!(answer(&server, "tiny"), other);

    // A copy begins by cutting the file short. By now, both files have these weights.
    for name in ["tiny", "other"] {
        fs::write(model_path(&sandbox, name), "").unwrap();
    }
    server.post(&greedy("The", 4)).error(500, &["cut short"]);
    wait_for(
        || server.get("/health?model=tiny").status,
        |status| *status == 503,
    );
    copy(&sandbox, "twin", "tiny");
    server.get("/health?model=tiny").ok();
    assert_eq!(answer(&server, "tiny"), twin);
}

#[test]
fn a_paged_model_is_loaded_again_if_a_copy_has_only_moved_its_pages() {
    let sandbox = Sandbox::with(&deep());
    let mut gguf = deep().gguf();
    let long_template = "{{ messages[0].content }}".repeat(1000);
    gguf.set("tokenizer.chat_template", GgufValue::Text(long_template));
    gguf.write(&sandbox.path("moved.gguf"));
    sandbox
        .run("jitllm convert moved.gguf models/moved.jlm")
        .ok();
    let server = serve_paged(&sandbox);
    let expected = answer(&server, "tiny");
    copy(&sandbox, "moved", "tiny");
    assert_eq!(answer(&server, "tiny"), expected);
    server.wait_until_no_fault();
}

#[test]
fn a_damaged_page_fails_health_until_it_is_repaired() {
    let sandbox = Sandbox::with(&deep());
    let server = serve_paged(&sandbox);
    let expected = answer(&server, "tiny");
    let repairs: [&dyn Fn(); 2] = [&|| flip_a_bit(&sandbox, "tiny"), &|| {
        sandbox.add("tiny", &deep())
    }];
    for repair in repairs {
        flip_a_bit(&sandbox, "tiny");
        server.post(&greedy("The", 4)).error(500, &["checksum"]);
        let status = server.wait_for_fault("damaged_page", &["tiny.jlm", "checksum"]);
        assert_eq!(status, Some(1));
        repair();
        server.wait_until_no_fault();
        assert_eq!(answer(&server, "tiny"), expected);
    }

    server.cli("models -unload tiny").ok();
    flip_a_bit(&sandbox, "tiny");
    let server = sandbox.serve("");
    server.post(&greedy("The", 4)).error(500, &["checksum"]);
    assert_eq!(server.wait_for_fault("load", &["checksum"]), Some(1));
    flip_a_bit(&sandbox, "tiny");
    server.wait_until_no_fault();
}

#[test]
fn a_damaged_draft_is_a_warning_and_is_used_again_once_it_is_repaired() {
    let sandbox = Sandbox::with(&deep());
    sandbox.add(
        "small",
        &TinyModel {
            layers: 11,
            ..deep()
        },
    );
    let weights = sandbox.info("tiny", "weight_bytes");
    // The model keeps all its weights, so its draft pages.
    let server = sandbox.serve(&format!(
        "-load tiny -maxmem {weights} -host-mem {} -speculate draft -draft small -draft-tokens 2",
        weights * 7 / 4
    ));
    let drafted = || number(&server.generate(&greedy("The", 8))["jitllm"]["drafted_tokens"]);
    assert!(drafted() > 0.0);
    let path = model_path(&sandbox, "small");
    let whole = fs::read(&path).unwrap();
    fs::write(&path, "").unwrap();
    drafted();
    assert_eq!(server.wait_for_fault("draft", &["small.jlm"]), Some(0));
    assert_eq!(drafted(), 0.0);
    fs::write(&path, whole).unwrap();
    server.wait_until_no_fault();
    wait_for(drafted, |tokens| *tokens > 0.0);
}
