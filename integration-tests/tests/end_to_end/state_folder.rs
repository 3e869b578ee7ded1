//! Tests a state folder that servers share, and that is deleted, locked or full.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use crate::harness::*;

const BUDGET: u64 = 5 << 20;

fn with_models(ids: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with(&tiny());
    for id in ids {
        symlink("tiny.jlm", sandbox.path(&format!("models/{id}.jlm"))).unwrap();
    }
    sandbox
}

/// What a server finds that starts now.
fn disabled(sandbox: &Sandbox) -> Vec<String> {
    let models = sandbox.serve("-state state").get("/jitllm/v1/models").ok();
    let all = list(&models["on_disk"]).iter();
    let disabled = all.filter(|model| model["disabled"] == true);
    disabled.map(|model| string(&model["id"]).into()).collect()
}

fn logged(sandbox: &Sandbox) -> Vec<String> {
    let log = fs::read_to_string(sandbox.path("state/requests.jsonl")).unwrap_or_default();
    let records = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    records
        .map(|record| string(&record["request_id"]).into())
        .collect()
}

#[test]
fn servers_that_share_the_folder_keep_each_others_marks() {
    let sandbox = with_models(&["a", "b"]);
    let [one, other] = [(); 2].map(|()| sandbox.serve("-state state"));
    one.cli("models -disable tiny").ok();
    other
        .cli(&format!("place -model tiny -maxmem {BUDGET}"))
        .ok();
    assert_eq!(disabled(&sandbox), ["tiny"]);

    // To take a mark back is a mark too.
    one.cli("models -disable a").ok();
    other.cli("models -enable tiny").ok();
    one.cli("models -disable b").ok();
    assert_eq!(disabled(&sandbox), ["a", "b"]);
    let server = sandbox.serve("-load tiny -state state");
    assert_eq!(server.stats()["budget_bytes"], BUDGET);
}

#[test]
fn marks_outlast_the_folder() {
    let sandbox = with_models(&["a", "b", "c"]);
    let [one, other] = [(); 2].map(|()| sandbox.serve("-state state"));
    one.cli("models -disable a").ok();
    sandbox.delete_folder("state");
    one.cli("models -disable b").ok();
    assert_eq!(disabled(&sandbox), ["a", "b"]);

    // Only the other server knows these two.
    other.cli("models -enable a").ok();
    other.cli("models -disable c").ok();
    sandbox.delete_folder("state");
    one.cli("models -disable tiny").ok();
    wait_for(|| disabled(&sandbox), |ids| ids == &["b", "c", "tiny"]);

    one.stop();
    other.cli("models -enable b").ok();
    sandbox.delete_folder("state");
    other.stop();
    assert_eq!(disabled(&sandbox), ["c", "tiny"]);
}

#[test]
fn a_stopped_holder_of_the_lock_is_named_and_holds_up_nothing() {
    let sandbox = with_models(&[]);
    let server = sandbox.serve("-load tiny -state state");
    let mut command = sandbox.command("flock --no-fork state sh -c");
    fs::create_dir_all(sandbox.path("state")).unwrap();
    let holder = Process::start(command.arg("echo locked >&2; exec sleep 3600"));
    holder.wait_for_log("locked");
    let frozen = Frozen::new(holder.pid());
    let disabling = server.cli("models -disable tiny");
    server.cli("reload").ok();
    let name = format!("process {} (", holder.pid());
    disabling.fails(1, &["models.json", &name, "stopped", "continue or end"]);
    server.send("beside", &greedy("The", 1)).reply().ok();
    wait_for(|| logged(&sandbox), |ids| ids == &["beside"]);
    assert!(
        File::open(sandbox.path("state"))
            .unwrap()
            .try_lock()
            .is_err()
    );

    drop((frozen, holder));
    server.cli("models -disable tiny").ok();
}

#[test]
fn a_full_disk_is_a_warning_until_there_is_room_and_loses_no_line() {
    let sandbox = with_models(&[]);
    let disk = SmallDisk::mount(&sandbox, "state");
    let server = sandbox.serve("-load tiny -state state");
    let mut sent = Vec::new();
    let mut send = || {
        sent.push(format!("request-{}", sent.len()));
        server
            .send(&sent[sent.len() - 1], &greedy("The", 1))
            .reply()
            .ok();
    };
    send();
    wait_for(|| logged(&sandbox).len(), |lines| *lines == 1);
    disk.fill();
    assert_eq!(server.wait_for_fault("state_disk", &["is full"]), Some(0));
    // The log's last disk block fills up in the middle of a line.
    (0..12).for_each(|_| send());
    server.wait_for_fault("request_log", &["request log", "No space"]);
    server
        .cli("models -disable tiny")
        .fails(1, &["No space", "free some room"]);
    disk.free();
    server.wait_until_no_fault();
    let mut lines = wait_for(|| logged(&sandbox), |lines| lines.len() >= sent.len());
    lines.sort();
    sent.sort();
    assert_eq!(lines, sent);

    disk.remount("ro");
    server.wait_for_fault("state_disk", &["read-only"]);
    disk.remount("rw");
    server.wait_until_no_fault();
}

#[test]
fn damage_that_would_stop_the_next_start_is_a_warning() {
    let server = Server::tiny("-state .");
    let path = server.sandbox.path("models.json");
    fs::write(&path, "{").unwrap();
    server.wait_for_fault("marks", &["models.json", "damaged"]);
    fs::remove_file(path).unwrap();
    server.wait_until_no_fault();
}
