//! Commits, sliding windows and checkpoints. The scheduler's property test covers the rest.

use super::testing::Layer::{self, Causal, Recurrent, Window};
use super::testing::{FakeStore, layout};
use super::*;

const CHUNK: usize = 64;
const GEMMA: [Layer; 6] = [
    Window(64),
    Window(64),
    Window(64),
    Window(64),
    Window(64),
    Causal,
];

struct World {
    cache: CacheManager,
    store: FakeStore,
    /// The most bytes that sequences have held.
    peak_bytes: usize,
    /// Of the sequences to come.
    fork_points: Vec<usize>,
}

fn prefix(tokens: &[u32]) -> Prefix<'_> {
    Prefix { owner: 0, tokens }
}

/// The numbers in these ranges, one after another.
fn tokens<const N: usize>(ranges: [std::ops::Range<u32>; N]) -> Vec<u32> {
    ranges.into_iter().flatten().collect()
}

impl World {
    fn new(layers: &[Layer]) -> Self {
        let mut cache = CacheManager::new(layout(layers), CHUNK, true);
        cache.grow(2000);
        Self {
            cache,
            store: FakeStore::default(),
            peak_bytes: 0,
            fork_points: Vec::new(),
        }
    }

    fn admit(&mut self, id: u64, prompt: &[u32]) -> usize {
        let found = self.cache.match_prefix(prefix(&prompt[..prompt.len() - 1]));
        assert!(self.cache.has_room(&found, prompt.len()));
        self.cache.admit(
            id,
            prefix(prompt),
            &self.fork_points,
            &found,
            &mut self.store,
        );
        found.reusable
    }

    /// Computes `all` from `computed` on, and commits the first `accepted` of them.
    fn step(&mut self, id: u64, all: &[u32], computed: usize, accepted: usize) {
        assert!(self.cache.reserve(id, all.len()));
        self.peak_bytes = self.peak_bytes.max(self.cache.used_bytes());
        self.store.compute(&self.cache, id, prefix(all), computed);
        self.cache
            .commit(id, prefix(&all[..accepted]), &mut self.store);
        self.cache.check_accounts();
    }

    /// Runs a sequence whose prompt is the start of `all`. Returns how many tokens it reused.
    fn run(&mut self, all: &[u32], prompt_len: usize) -> usize {
        let reused = self.admit(1, &all[..prompt_len]);
        let mut computed = reused;
        while computed < all.len() {
            let end = if computed < prompt_len {
                prompt_len.min(computed + CHUNK)
            } else {
                computed + 1
            };
            assert!(self.cache.reserve(1, end));
            let end = end.min(self.cache.reserved_tokens(1));
            self.step(1, &all[..end], computed, end);
            computed = end;
        }
        self.cache.release(1, prefix(all), &mut self.store);
        reused
    }
}

#[test]
fn windows_hold_a_third_of_what_full_attention_does_with_their_checkpoints() {
    let all = Vec::from_iter(0..4096);
    let [full, windowed] = [[Causal; 6], GEMMA].map(|layers| {
        let mut world = World::new(&layers);
        world.run(&all, 3000);
        world.peak_bytes.max(world.cache.cached_bytes())
    });
    assert!(3 * windowed < full, "{windowed} of {full}");
}

#[test]
fn a_next_turn_goes_on_from_the_reply_or_from_near_the_end_of_the_prompt() {
    let mut world = World::new(&GEMMA);
    world.run(&Vec::from_iter(0..1500), 1000);
    assert_eq!(world.run(&tokens([0..1500, 7000..7100]), 1600), 1500);
    assert_eq!(world.run(&tokens([0..995, 8000..8100]), 1095), 995);
}

#[test]
fn where_two_prompts_have_parted_a_third_finds_a_checkpoint() {
    let mut world = World::new(&GEMMA);
    world.run(&tokens([0..500, 1000..1500]), 1000);
    let second = tokens([0..500, 2000..2500]);
    let found = world.cache.match_prefix(prefix(&second));
    assert_eq!([found.reusable, found.matched], [0, 500]);
    world.run(&second, 1000);
    assert_eq!(world.run(&tokens([0..500, 3000..3500]), 1000), 500);
}

#[test]
fn a_prompt_leaves_checkpoints_at_its_fork_points() {
    for layers in [&GEMMA[..], &[Recurrent, Causal]] {
        let mut world = World::new(layers);
        world.fork_points = vec![300, 704, 995];
        world.run(&Vec::from_iter(0..1100), 1000);
        world.fork_points.clear();
        for (start, shared) in [(2000, 300), (3000, 704), (4000, 995), (5000, 1100)] {
            let all = tokens([0..shared, start..start + 50]);
            assert_eq!(world.run(&all, all.len()), shared as usize, "{layers:?}");
        }
    }
}

#[test]
fn a_recurrent_state_is_reused_only_from_a_checkpoint_and_gets_one_where_prompts_part() {
    let mut world = World::new(&[Recurrent, Recurrent, Causal]);
    world.fork_points = vec![100];
    world.run(&Vec::from_iter(0..600), 600);
    let second = tokens([0..500, 2000..2100]);
    let found = world.cache.match_prefix(prefix(&second));
    assert_eq!([found.reusable, found.matched], [100, 500]);
    world.run(&second, 600);
    assert_eq!(world.run(&tokens([0..500, 3000..3100]), 600), 500);
}

#[test]
fn tokens_that_are_not_accepted_leave_no_trace() {
    for layers in [&[Causal][..], &[Window(5), Causal], &[Window(1)]] {
        let mut world = World::new(layers);
        world.admit(1, &Vec::from_iter(0..30));
        // Each step drafts far enough to fill a block and to move a window, and one token stays.
        let drafted = |len: u32| tokens([0..len, 9000..9030]);
        world.step(1, &drafted(30), 0, 30);
        for len in 31..100 {
            world.step(1, &drafted(len), len as usize - 1, len as usize);
            assert_eq!(
                world.cache.match_prefix(prefix(&drafted(len))).matched,
                len as usize
            );
        }
    }
}

#[test]
fn an_encoder_reuses_nothing() {
    let mut world = World::new(&[Layer::Bidirectional]);
    for _ in 0..2 {
        assert_eq!(world.run(&Vec::from_iter(0..60), 60), 0);
    }
    assert_eq!(world.cache.cached_bytes(), 0);
}
