//! Tests the config file of `-config`, and reloading it.

use std::fs;

use crate::harness::*;

const PLAIN: &str = "{% for m in messages %}{{ m.content }}{% endfor %}";
const FRAMED: &str = "{% for m in messages %}the dog saw {{ m.content }}{% endfor %}";

/// The files are in a folder of their own, from which their paths start.
fn write(sandbox: &Sandbox, name: &str, text: &str) {
    fs::create_dir_all(sandbox.path("etc")).unwrap();
    fs::write(sandbox.path("etc").join(name), text).unwrap();
}

fn serve(config: &str) -> Server {
    let sandbox = Sandbox::with(&tiny());
    write(&sandbox, "plain.jinja", PLAIN);
    write(&sandbox, "framed.jinja", FRAMED);
    write(&sandbox, "jitllm.toml", config);
    sandbox.serve("-config etc/jitllm.toml")
}

fn hello(server: &Server, model: &str) -> Value {
    server.generate(&to(model, &chat(user("hello"))))
}

#[test]
fn a_table_overrides_flags_which_override_the_top_level() {
    let server = serve(
        "\u{feff}threads = 2\r\nmax_batch = 5\r\nhost-mem = '1G'\r\n\
         [models.story]\r\nfile = '../models/tiny.jlm'\r\npin = true\r\naliases = ['default']\r\n\
         max-seq = 99\r\nmaxmem = '2M'\r\nrevision = 'v1'\r\ntemperature = 0\r\n\
         [models.tiny]\r\nthreads = 3\r\n",
    );
    let story = server.stats_of("story");
    assert_eq!(
        (&story["width"], &story["budget_bytes"]),
        (&json!(5), &json!(2 << 20))
    );
    assert_eq!(server.get("/v1/models/default").ok()["max_model_len"], 99);
    let reply = server.generate(&to(
        "default",
        &with(&greedy("The", 20), json!({"temperature": null})),
    ));
    assert_eq!(
        (&reply["model"], &reply["jitllm"]["revision"]),
        (&json!("story"), &json!("v1"))
    );
    assert_eq!(bits(&reply), bits(&server.generate(&greedy("The", 20))));
    let loaded = server.cli("models -json").json()["loaded"].take();
    assert_eq!(
        (&loaded[0]["threads"], &loaded[1]["threads"]),
        (&json!(1), &json!(3))
    );
}

#[test]
fn a_template_is_swapped_and_rolled_back_under_a_running_stream() {
    let config = |template: &str| {
        format!("[models.tiny]\nchat-template = '{template}.jinja'\nrevision = '{template}'")
    };
    let server = serve(&config("plain"));
    let first = hello(&server, "tiny");
    let worker = server.worker_pid();
    let _running = server.send_until("running", &endless(), "decode");

    write(&server.sandbox, "jitllm.toml", &config("framed"));
    assert_eq!(server.cli("reload").ok(), "reloaded: tiny changed\n");
    let second = hello(&server, "tiny");
    assert!(number(&second["usage"]["prompt_tokens"]) > number(&first["usage"]["prompt_tokens"]));
    assert_ne!(
        second["jitllm"]["template_hash"],
        first["jitllm"]["template_hash"]
    );

    write(&server.sandbox, "jitllm.toml", &config("plain"));
    signal(server.process.pid(), Signal::SIGHUP);
    let third = wait_for(
        || hello(&server, "tiny"),
        |reply| reply["jitllm"]["revision"] == "plain",
    );
    assert_eq!(third["choices"], first["choices"]);
    assert_eq!(
        (server.worker_pid(), &server.held("running")["stage"]),
        (worker, &json!("decode"))
    );
}

#[test]
fn a_reload_with_any_fault_changes_nothing() {
    let server = serve("[models.tiny]\nrevision = 'good'");
    write(&server.sandbox, "broken.jinja", "{% for %}");
    write(
        &server.sandbox,
        "mute.jinja",
        &FRAMED.replace("content", "contnet"),
    );
    write(
        &server.sandbox,
        "raising.jinja",
        "{{ raise_exception('never') }}",
    );
    hello(&server, "tiny");
    let faults = [
        ("", "[models.z", "line 5"),
        ("", "[models.z]", "z: no such file"),
        ("", "[models.z]\nfile = '../tiny.gguf'", "jitllm convert"),
        (
            "",
            "[models.z]\nfile = 'tiny'\nmaxmem = '1K'",
            "smallest workable",
        ),
        (
            "",
            "[models.z]\nfile = 'tiny'\nchat-template = 'broken.jinja'",
            "-chat-template",
        ),
        ("", "chat-template = 'raising.jinja'", "never"),
        ("", "chat-template = 'absent.jinja'", "absent.jinja"),
        ("", "max-sek = 9", "max-seq"),
        ("", "template = 'plain.jinja'", "chat-template"),
        ("", "kv-mem = '1K'", "-kv-mem"),
        ("", "kv-cache = 'jitllm.toml/cache'", "-kv-cache"),
        ("", "top-p = 7", "top-p"),
        ("", "pin = 'yes'", "true or false"),
        ("", "addr = ':1'", "above the first table"),
        ("", "chat-template = 'mute.jinja'", "leaves out"),
        ("", "aliases = ['tiny']", "already names"),
        ("", "canary-of = 'nobody'\ncanary-share = 0.5", "nobody"),
        ("", "canary-share = 0.5", "canary-of"),
        ("host-mem = '2G'", "", "restart"),
        ("api-keys = 'k'", "", "api-keys"),
    ];
    for (top, more, reason) in faults {
        write(
            &server.sandbox,
            "jitllm.toml",
            &format!("{top}\n[models.tiny]\nrevision = 'bad'\nmaxmem = '9M'\n{more}"),
        );
        server
            .cli("reload")
            .fails(1, &["nothing was changed", reason]);
        assert_eq!(hello(&server, "tiny")["jitllm"]["revision"], "good");
        assert_ne!(server.stats()["budget_bytes"], 9 << 20);
    }
    server
        .sandbox
        .try_serve("-config etc/jitllm.toml")
        .fails(1, &["jitllm.toml", "api-key"]);
    server
        .sandbox
        .try_serve("-config absent.toml")
        .fails(1, &["absent.toml"]);
}

#[test]
fn a_change_that_needs_a_new_worker_drops_no_request() {
    let server = serve("[models.story]\nfile = 'tiny'\npin = true\n[models.gone]\nfile = 'tiny'");
    server
        .sandbox
        .add("other", &TinyModel { seed: 1, ..tiny() });
    let calls = ["story", "gone"].map(|id| {
        hello(&server, id);
        let frozen = Frozen::new(number(&server.stats_of(id)["worker_pid"]) as i32);
        (
            frozen,
            server.send_until(id, &to(id, &greedy("The", 9)), "queued"),
        )
    });
    write(
        &server.sandbox,
        "jitllm.toml",
        "[models.story]\nfile = 'other'\npin = true",
    );
    assert_contains(
        &server.cli("reload").ok(),
        &["gone removed", "story restarted"],
    );
    let answer = |id| bits(&server.generate(&to(id, &greedy("The", 9))));
    assert_eq!(answer("story"), answer("other"));
    server
        .post(&to("gone", &greedy("The", 1)))
        .error(404, &["gone"]);
    for (frozen, call) in calls {
        drop(frozen);
        assert_eq!(bits(&call.reply().ok()), answer("tiny"));
    }
    wait_for(
        || list(&server.get("/jitllm/v1/stats").ok()["models"]).len(),
        |loaded| *loaded == 3,
    );
}

#[test]
fn a_canary_gets_its_share_and_shares_the_frames() {
    let server = serve(
        "[models.tiny]\naliases = ['chat']\n\
         [models.next]\nfile = 'tiny'\nchat-template = 'framed.jinja'\n\
         canary-of = 'chat'\ncanary-share = '25%'",
    );
    let to_canary = |model, count| {
        (0..count)
            .filter(|_| hello(&server, model)["model"] == "next")
            .count()
    };
    assert!((9..=11).contains(&to_canary("chat", 40)));
    assert_eq!(to_canary("tiny", 8), 0);
    assert_eq!(
        server.stats_of("next")["weight_bytes"],
        server.frame_bytes()
    );
    assert_contains(&server.cli("models").ok(), &["aliases (1)", "25% to next"]);
    server.cli("models -disable next").ok();
    assert_eq!(to_canary("chat", 8), 0);
}

#[test]
fn pins_are_judged_together_as_the_new_file_has_them() {
    let sandbox = Sandbox::new();
    for (seed, name) in (0..).zip(["a", "b"]) {
        sandbox.add(name, &TinyModel { seed, ..deep() });
    }
    let pin = |a: bool, b: bool| {
        write(
            &sandbox,
            "jitllm.toml",
            &format!("models.a.pin = {a}\nmodels.b.pin = {b}"),
        )
    };
    pin(true, false);
    let server = sandbox.serve(&format!(
        "-config etc/jitllm.toml -host-mem {}",
        sandbox.info("a", "weight_bytes") * 7 / 4
    ));
    pin(true, true);
    server
        .cli("reload")
        .fails(1, &["nothing was changed", "-host-mem"]);
    pin(false, true);
    server.cli("reload").ok();
    // Nor does a small budget on another id of its file take a pinned model's frames.
    server.cli("models -unload a").ok();
    server
        .cli("models -load models/b.jlm -id canary -maxmem 3M")
        .ok();
    assert_eq!(server.stats_of("b")["fits"], true);
}

#[test]
fn a_model_that_has_left_the_folder_holds_up_no_reload() {
    let server = serve("");
    hello(&server, "tiny");
    server.cli("models -unload tiny").ok();
    fs::remove_file(server.sandbox.path("models/tiny.jlm")).unwrap();
    write(&server.sandbox, "jitllm.toml", "revision = 'next'");
    server.cli("reload").ok();
}
