//! Drives the gateway's queue, the scheduler, the cache manager and the pager's ledger together,
//! with a seeded clock and a make-believe model.
//!
//! An *episode* is one server's life, and follows from its seed alone. Those four parts are the real
//! ones. The code between them, which waits on sockets in the server, has stand-ins here.

mod client;
mod episode;
mod model;
mod pager;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};

use episode::{Episode, REQUESTS, Tally};
use pager::ModelFiles;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn run(files: &ModelFiles, seed: u64, tally: &mut Tally) {
    let episode = || Episode::new(files, seed).run(tally);
    let result = catch_unwind(AssertUnwindSafe(episode));
    assert!(
        result.is_ok(),
        "replay it with: scripts/simulate {REQUESTS} {seed}"
    );
}

#[test]
fn no_request_is_wrong_or_hangs_and_no_memory_is_exceeded_or_leaked() {
    let files = ModelFiles::new();
    let first = setting("JITLLM_SIMULATED_SEED", 1);
    let episodes = setting("JITLLM_SIMULATED_REQUESTS", 30_000).div_ceil(REQUESTS);
    let mut tally = Tally::default();
    for seed in first..first + episodes {
        run(&files, seed, &mut tally);
    }
    println!("{tally:#?}");
    if episodes >= 20 {
        tally.check_that_all_was_tried();
    }
}

#[test]
fn a_seed_replays_exactly() {
    let files = ModelFiles::new();
    let [first, again, other] = [7, 7, 8].map(|seed| {
        let mut tally = Tally::default();
        run(&files, seed, &mut tally);
        tally
    });
    assert_eq!(first, again);
    assert_ne!(first, other);
}
