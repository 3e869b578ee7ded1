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
