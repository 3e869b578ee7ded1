//! Tests the part of the prefix cache that is kept on disk.

use std::fs;
use std::path::PathBuf;

use crate::harness::*;

fn entries(sandbox: &Sandbox) -> Vec<PathBuf> {
    let inside = |folder| {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
    };
    inside(sandbox.path("cache")).flat_map(inside).collect()
}

/// Starts a server for one request, so that nothing can come from memory.
fn ask(sandbox: &Sandbox, flags: &str, prompt: Vec<usize>) -> Value {
    let server = sandbox.serve(&format!("-kv-cache cache {flags}"));
    let reply = server.generate(&greedy(prompt, 4));
    server.stop();
    reply
}

#[test]
fn a_damaged_entry_is_a_miss_and_is_written_again() {
    let sandbox = Sandbox::with(&tiny());
    let expected = bits(&ask(&sandbox, "", ids(0, 100)));
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[999] ^= 1,
        |bytes| bytes.truncate(999),
        Vec::clear,
    ];
    for damage in damages {
        for path in entries(&sandbox) {
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        for reused in [0, 99] {
            let reply = ask(&sandbox, "", ids(0, 100));
            assert_eq!(restored(&reply), reused);
            assert_eq!(bits(&reply), expected);
        }
    }
}

#[test]
fn reuse_is_exact_to_the_token_and_only_for_the_same_weights() {
    let sandbox = Sandbox::with(&tiny());
    ask(&sandbox, "", ids(0, 100));
    assert_eq!(
        restored(&ask(&sandbox, "", [ids(0, 45), vec![5, 6]].concat())),
        45
    );
    sandbox.add("tiny", &TinyModel { seed: 1, ..tiny() });
    assert_eq!(restored(&ask(&sandbox, "", ids(0, 100))), 0);
}

#[test]
fn the_folder_stays_under_its_cap_and_keeps_the_newest() {
    let sandbox = Sandbox::with(&tiny());
    let cap = sandbox.kv_bytes(500);
    let reused = |seed| {
        restored(&ask(
            &sandbox,
            &format!("-kv-cache-max {cap}"),
            ids(seed, 100),
        ))
    };
    for seed in 0..6 {
        reused(seed);
        let used: u64 = entries(&sandbox)
            .iter()
            .map(|path| path.metadata().unwrap().len())
            .sum();
        assert!(used <= cap, "{used} of {cap}");
    }
    assert_eq!([5, 0].map(reused), [99, 0]);
}

#[test]
fn blocks_that_only_memory_still_has_are_written_again() {
    let sandbox = Sandbox::with(&tiny());
    let server = sandbox.serve("-kv-cache cache");
    let request = greedy(ids(0, 100), 1);
    server.generate(&request);
    wait_for(|| entries(&sandbox).len(), |saved| *saved == 4);
    for path in entries(&sandbox) {
        fs::remove_file(path).unwrap();
    }
    let ask_again = || {
        server.generate(&request);
        entries(&sandbox).len()
    };
    wait_for(ask_again, |saved| *saved == 4);
}

#[test]
fn a_full_or_read_only_disk_is_a_warning_and_serving_goes_on() {
    let sandbox = Sandbox::with(&tiny());
    let disk = SmallDisk::mount(&sandbox, "cache");
    let server = sandbox.serve("-load tiny -kv-cache cache");
    let folders = || {
        let inside = fs::read_dir(sandbox.path("cache")).unwrap().flatten();
        inside.filter(|one| one.path().is_dir()).count()
    };
    disk.fill();
    server.generate(&greedy(ids(0, 200), 1));
    server.wait_for_fault("kv_cache", &["-kv-cache", "No space", "free some room"]);
    // Unloading waits for the writer.
    server.cli("models -unload tiny").ok();
    assert_eq!(folders(), 0);
    server.generate(&greedy(ids(0, 200), 1));
    server.wait_for_fault("kv_cache", &["No space"]);
    disk.free();
    server.wait_until_no_fault();
    server.generate(&greedy(ids(1, 100), 1));
    server.cli("models -unload tiny").ok();

    disk.remount("ro");
    assert_eq!(restored(&server.generate(&greedy(ids(1, 100), 1))), 99);
    server.wait_for_fault("kv_cache", &["-kv-cache", "Read-only"]);
    server.cli("reload").ok();
    assert_eq!(restored(&ask(&sandbox, "-load tiny", ids(1, 100))), 99);
    disk.remount("rw");
    server.wait_until_no_fault();
}

#[test]
fn two_workers_keep_to_the_cap_after_the_folder_is_deleted() {
    let sandbox = Sandbox::with(&tiny());
    sandbox.add("other", &TinyModel { seed: 1, ..tiny() });
    let cap = sandbox.kv_bytes(2000);
    let server = sandbox.serve(&format!("-kv-cache cache -kv-cache-max {cap}"));
    let ask = |model, seed| server.generate(&to(model, &greedy(ids(seed, 128), 1)));
    ask("tiny", 0);
    wait_for(|| entries(&sandbox).len(), |saved| *saved == 4);
    // One worker knew the old folder, and the other knows only the new one.
    sandbox.delete_folder("cache");
    for seed in 1..=12 {
        ask("other", seed);
        ask("tiny", seed);
    }
    server.process.wait_for_log("has been deleted");
    server.stop();
    let sizes = entries(&sandbox).into_iter();
    let used: u64 = sizes.map(|path| path.metadata().unwrap().len()).sum();
    assert!(cap / 4 < used && used <= cap, "{used} of {cap}");
}

#[test]
fn a_worker_that_keeps_the_lock_is_named_and_holds_up_no_other() {
    let sandbox = Sandbox::with(&tiny());
    fs::create_dir(sandbox.path("cache")).unwrap();
    let usage = fs::File::create(sandbox.path("cache/jitllm-kv.usage")).unwrap();
    usage.lock().unwrap();
    let server = sandbox.serve("-load tiny -kv-cache cache");
    server.generate(&greedy(ids(0, 100), 1));
    server.wait_for_fault("kv_cache", &[&format!("process {} ", std::process::id())]);
    usage.unlock().unwrap();
    server.wait_until_no_fault();
}
