//! Tests the verbs that ask a server about itself.

use crate::harness::*;

#[test]
fn models_place_and_devices_show_what_is_loaded() {
    let server = Server::tiny("-id story -host-mem 1G");
    assert_contains(
        &server.cli("models").ok(),
        &["loaded (1)", "story", "llama", "2 block(s) on cpu"],
    );
    assert_eq!(
        server.cli("models -json").json()["loaded"][0]["id"],
        "story"
    );
    assert_contains(
        &server.cli("place -model story").ok(),
        &["model story", "FITS"],
    );
    assert_eq!(
        server.cli("place -model story -json").json()["models"][0]["host_blocks"],
        2
    );
    server
        .cli("place -model absent")
        .fails(1, &["absent", "story"]);
    assert_contains(&server.cli("devices").ok(), &["cpu", "spendable"]);
    assert!((1.0..f64::from(1 << 30)).contains(&number(
        &server.cli("devices -json").json()["spendable_bytes"]
    )));
}

#[test]
fn stats_count_the_work_and_can_be_watched() {
    let server = Server::tiny("-speculate off");
    let watch = server.cli("stats -watch -json");
    wait_for(
        || watch.stdout(),
        |output| output.contains(r#""tokens_generated":0"#),
    );
    server.generate(&greedy(ids(0, 5), 16));
    let stats = server.cli("stats -json").json();
    let model = &stats["models"][0];
    let expected = json!({
        "id": "tiny",
        "sessions": 0,
        "tokens_generated": 16,
        "tokens_prefilled": 5,
        "fits": true,
        "evictions": 0,
        "live": 0, "waiting": 0, "width": 512, "steps": 16, "joint_steps": 0,
        "resident_bytes": model["weight_bytes"], "read_bytes": stats["pager"]["resident_bytes"],
    });
    assert_eq!(*model, with(model, expected));
    wait_for(
        || watch.stdout(),
        |output| output.contains(r#""tokens_generated":16"#),
    );
}

#[test]
fn requests_shows_each_stage_and_cancels_one() {
    let server = Server::tiny("-max-batch 1");
    let running = server.send_until("first", &endless(), "decode");
    let waiting = server.send_until(
        "second",
        &with(&greedy(ids(0, 9), 4), json!({"priority": 3})),
        "queued",
    );
    assert_contains(
        &server.cli("requests").ok(),
        &["held (2)", "first", "second", "queued", "0/9"],
    );
    assert_eq!(
        server.cli("requests second -json").json()["requests"][0]["priority"],
        3
    );

    assert_contains(
        &server.cli("requests -cancel second").ok(),
        &["cancelled (1)"],
    );
    waiting.reply().error(400, &["cancelled"]);
    server.cli("requests -cancel first").ok();
    assert_eq!(running.reply().error(400, &[])["code"], "cancelled");
    server.cli("requests -cancel first").fails(1, &["first"]);
    assert_eq!(server.idle_stats()["requests_cancelled"], 2);
}

#[test]
fn health_says_whether_a_server_or_a_pager_is_ready() {
    let sandbox = Sandbox::with(&tiny());
    sandbox
        .run("jitllm-cli health -pager pager.sock")
        .fails(1, &["cannot reach the pager at pager.sock"]);
    let _pager = sandbox.pager("");
    assert_eq!(
        sandbox.run("jitllm-cli health -pager pager.sock").ok(),
        "ready\n"
    );

    let server = sandbox.serve("-admin-key operator");
    assert_eq!(
        server.cli("health -model tiny -api-key-file absent").ok(),
        "ready\n"
    );
    server
        .cli("health -model other")
        .fails(1, &["other", "tiny"]);
    server.cli("models -disable tiny -admin-key operator").ok();
    server.cli("health").fails(1, &["disabled"]);
}
