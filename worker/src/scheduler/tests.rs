//! The scheduler and the cache manager together, against the make-believe model of
//! `cache::testing`.

use std::collections::HashMap;
use std::sync::Arc;

use jitllm_model::{Batch, Output, Tile};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::testing::next_token;
use super::*;
use crate::cache::Prefix;
use crate::cache::testing::Layer::{self, Causal, Recurrent, Window};
use crate::cache::testing::{FakeStore, layout};
use crate::vision::TileKey;

const CHUNK_TOKENS: usize = 64;
const TILE_TOKENS: usize = 27;

struct World {
    scheduler: Scheduler,
    store: FakeStore,
    /// The tokens so far of each sequence that has not ended, and the length at which it must.
    open: BTreeMap<u64, (Vec<u32>, usize)>,
    /// Sequences in the order in which they produced a first token.
    answered: Vec<u64>,
    submitted: u64,
    /// Of the sequences to come.
    owner: u64,
    /// Where their tiles are, and what each shows.
    images: Vec<(usize, u8)>,
    /// The most tokens to draft.
    draft_tokens: usize,
}

impl World {
    fn new(blocks: usize, max_batch: usize, prefix_cache: bool) -> Self {
        Self::of_layers(&[Causal], blocks, max_batch, 512, prefix_cache)
    }

    fn of_layers(
        layers: &[Layer],
        blocks: usize,
        max_batch: usize,
        step_tokens: usize,
        prefix_cache: bool,
    ) -> Self {
        let limits = Limits {
            max_batch: max_batch.min(step_tokens),
            efficient_rows: 4,
            step_tokens,
            chunk_tokens: CHUNK_TOKENS.min(step_tokens),
            whole_prompts: false,
            position_work: 0.001,
            end_tokens: vec![],
            fork_tokens: vec![1],
            tiles: TileRules {
                token_side: 1,
                may_spread: true,
                ..TileRules::default()
            },
        };
        let mut cache = CacheManager::new(layout(layers), limits.chunk_tokens, prefix_cache);
        cache.grow(blocks);
        Self {
            scheduler: Scheduler::new(limits, cache),
            store: FakeStore::default(),
            open: BTreeMap::new(),
            answered: Vec::new(),
            submitted: 0,
            owner: 0,
            images: Vec::new(),
            draft_tokens: 0,
        }
    }

    fn submit(&mut self, prompt: Vec<u32>, max_tokens: usize, priority: i32) -> u64 {
        self.submitted += 1;
        let end = prompt.len() + max_tokens;
        let fits = |own: &(usize, u8)| own.0 + TILE_TOKENS <= prompt.len();
        let tiles = self
            .images
            .iter()
            .copied()
            .filter(fits)
            .map(|(position, image)| PromptTile {
                position,
                key: TileKey {
                    owner: self.owner,
                    digest: [image; 32],
                },
                tile: Arc::new(Tile {
                    width: TILE_TOKENS,
                    height: 1,
                    pixels: Vec::new(),
                }),
                embeddings: None,
            });
        self.scheduler.submit(Request {
            id: self.submitted,
            owner: self.owner,
            weight: 1.0 + self.owner as f64,
            priority,
            fork_points: (1..prompt.len()).filter(|point| point % 47 == 0).collect(),
            max_tokens,
            ignore_eos: false,
            tiles: tiles.collect(),
            ..Request::new(0, prompt)
        });
        let named = &self.scheduler.waiting[&(priority, self.submitted)].request;
        self.open
            .insert(self.submitted, (named.tokens.clone(), end));
        self.submitted
    }

    /// Schedules a step and runs it, but does not commit it.
    fn run(&mut self) -> (StepPlan, Vec<Output>) {
        self.store.reads_left = 2;
        if let Some((_, tile)) = self.scheduler.awaited_tiles().next() {
            tile.embeddings = Some(Arc::new(vec![0.0; TILE_TOKENS]));
        }
        let mut plan = self.scheduler.schedule(&mut self.store, |_| 16.0);
        if let Some((spread, _)) = self
            .scheduler
            .spread_chunk()
            .filter(|_| self.scheduler.totals.steps.is_multiple_of(3))
        {
            plan = StepPlan {
                prefill_work: 1.0,
                ..spread
            };
        }
        if plan.prefill_work == 0.0 {
            self.scheduler.pretend_to_draft(&plan, self.draft_tokens);
        }
        self.check_batch(&self.scheduler.batch(&plan));
        let outputs = self.scheduler.pretend_to_run(&plan, &mut self.store);
        (plan, outputs)
    }

    fn check_batch(&self, batch: &Batch) {
        let limits = &self.scheduler.limits;
        assert!(batch.tokens.len() <= limits.step_tokens);
        let of_images =
            (0..batch.tokens.len()).filter(|row| batch.tokens[*row] >= Batch::IMAGE_TOKEN);
        assert!(of_images.eq(batch.images.iter().flat_map(|image| image.rows.clone())));
        if limits.tiles.is_whole {
            let whole = batch
                .chunks
                .iter()
                .filter(|chunk| chunk.positions().end == chunk.tile_end);
            assert!(
                whole
                    .map(|chunk| chunk.len)
                    .eq(batch.images.iter().map(|image| image.rows.len()))
            );
        }
    }

    fn step(&mut self) {
        let (plan, outputs) = self.run();
        self.scheduler.commit(&plan, outputs, &mut self.store);
        for Event { sequence, kind } in self.scheduler.take_events() {
            assert!(
                !matches!(kind, EventKind::Failed(_)),
                "sequence {sequence} failed"
            );
            let EventKind::Token { token, finish, .. } = kind else {
                continue;
            };
            let (tokens, end) = self
                .open
                .get_mut(&sequence)
                .expect("a sequence that has not ended");
            assert_eq!(token.id, next_token(tokens));
            tokens.push(token.id);
            assert_eq!(finish.is_some(), tokens.len() == *end);
            if !self.answered.contains(&sequence) {
                self.answered.push(sequence);
            }
            if finish.is_some() {
                self.open.remove(&sequence);
            }
        }
        self.scheduler.cache.check_accounts();
    }

    fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step();
        }
    }

    fn finish(&mut self) {
        for id in 1..=self.submitted {
            self.scheduler.set_paused(id, false);
        }
        for _ in 0..50_000 {
            if !self.scheduler.has_work() {
                assert!(self.open.is_empty());
                return assert_eq!(self.scheduler.cache.used_bytes(), 0);
            }
            self.step();
        }
        panic!("sequences {:?} never end", self.open.keys());
    }

    fn act(&mut self, action: Action) {
        let blocks = self.scheduler.cache.total_blocks();
        match action {
            Action::Arrive {
                prompt,
                max_tokens,
                priority,
            } => _ = self.submit(prompt, max_tokens, priority),
            Action::Cancel(id) => {
                self.scheduler.cancel(id, &mut self.store);
                self.open.remove(&id);
            }
            Action::Images(images) => self.images = images,
            Action::Owner(owner) => self.owner = owner,
            Action::Pause(id, is_paused) => self.scheduler.set_paused(id, is_paused),
            Action::Steps(count) => self.steps(count),
            Action::FailStep => _ = self.run(),
            Action::Move { keeps_blocks } => {
                let old = std::mem::take(&mut self.store.memory);
                for (new, held) in (0..).zip(self.scheduler.cache.keep_only_held()) {
                    if keeps_blocks && let Some(contents) = old.get(&held.block) {
                        self.store.memory.insert(new, *contents);
                    }
                }
                if !keeps_blocks {
                    self.scheduler.lose_state(&mut self.store);
                }
            }
            Action::Shrink(kept) => {
                self.finish();
                self.scheduler.cache.shrink_to(kept);
                self.store
                    .memory
                    .retain(|block, _| (*block as usize) < kept);
            }
        }
        let cache = &mut self.scheduler.cache;
        cache.grow(blocks - cache.total_blocks());
        cache.check_accounts();
    }
}

/// Prompts of one family share their first `shared` tokens.
fn prompt(family: u32, shared: u32, variant: u32, own: u32) -> Vec<u32> {
    let start = (0..shared).map(|i| family * 1000 + i);
    start.chain((0..own).map(|i| variant * 7 + i % 5)).collect()
}

#[derive(Clone, Debug)]
enum Action {
    Arrive {
        prompt: Vec<u32>,
        max_tokens: usize,
        priority: i32,
    },
    Cancel(u64),
    Owner(u64),
    Images(Vec<(usize, u8)>),
    Pause(u64, bool),
    Steps(usize),
    /// A step runs, and is never committed.
    FailStep,
    /// Finishes all work, and cuts the pool to this many blocks before it grows back.
    Shrink(usize),
    /// Layers move to another device.
    Move {
        keeps_blocks: bool,
    },
}

/// No sequence of these actions is longer.
const LONGEST: usize = 160 + 40 + 70;

fn action() -> impl Strategy<Value = Action> {
    let prompts = (0..2u32, 0..160u32, 0..2u32, 1..40u32)
        .prop_map(|(family, shared, variant, own)| prompt(family, shared, variant, own));
    let arrivals =
        (prompts, 1..70usize, -1..2).prop_map(|(prompt, max_tokens, priority)| Action::Arrive {
            prompt,
            max_tokens,
            priority,
        });
    prop_oneof![
        4 => arrivals,
        1 => (1..20u64).prop_map(Action::Cancel),
        2 => (1..20u64, any::<bool>()).prop_map(|(id, paused)| Action::Pause(id, paused)),
        1 => (0..3u64).prop_map(Action::Owner),
        1 => prop::sample::subsequence(&[(0, 0), (31, 1), (58, 0), (101, 2)], 0..4).prop_map(Action::Images),
        1 => (0..6usize).prop_map(Action::Shrink),
        1 => any::<bool>().prop_map(|keeps_blocks| Action::Move { keeps_blocks }),
        1 => Just(Action::FailStep),
        4 => (1..25usize).prop_map(Action::Steps),
    ]
}

const MODELS: [&[Layer]; 8] = [
    &[Recurrent],
    &[Recurrent, Causal],
    &[Causal, Recurrent, Recurrent, Recurrent],
    &[Causal],
    &[Window(37)],
    &[Window(64), Window(64), Causal],
    &[Causal, Window(1)],
    &[Window(5), Window(90)],
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_block_leaks_or_is_shared_wrongly_and_every_sequence_ends(
        layers in prop::sample::select(&MODELS[..]),
        spare_blocks in prop_oneof![0..3usize, 0..40usize],
        max_batch in 1..9usize,
        step_tokens in 1..80usize,
        caches in 0..3,
        has_whole_tiles in any::<bool>(),
        draft_tokens in prop_oneof![Just(0), 1..4usize, 1..40usize],
        actions in prop::collection::vec(action(), 1..60),
    ) {
        let least = layout(layers).blocks_for(LONGEST, CHUNK_TOKENS.min(step_tokens));
        let blocks = least + spare_blocks;
        let mut world = World::of_layers(layers, blocks, max_batch, step_tokens, caches > 0);
        world.store.disk = (caches > 1).then(HashMap::new);
        world.draft_tokens = draft_tokens;
        world.scheduler.limits.tiles.is_whole = has_whole_tiles && step_tokens >= TILE_TOKENS && world.scheduler.cache.can_cut_steps();
        for action in actions {
            world.act(action);
        }
        world.finish();
        world.act(Action::Shrink(0));
    }
}

#[test]
fn drafts_save_steps_with_every_kind_of_state() {
    for layers in MODELS {
        let mut world = World::of_layers(layers, 300, 8, 512, true);
        world.draft_tokens = 3;
        world.submit(prompt(1, 10, 0, 0), 300, 0);
        world.finish();
        let totals = world.scheduler.totals;
        // A checkpoint in the prompt takes a step of its own.
        assert!((300..=301).contains(&(totals.steps + totals.tokens_accepted)));
        assert!(
            (120..totals.tokens_drafted).contains(&totals.tokens_accepted),
            "{layers:?}"
        );
    }
}

#[test]
fn a_burst_computes_its_shared_prefix_once_to_the_token() {
    for layers in MODELS {
        let mut world = World::of_layers(layers, 300, 8, 512, true);
        for variant in 0..6 {
            world.submit(prompt(1, 150, variant, 200), 2, 0);
        }
        world.finish();
        assert_eq!(
            world.scheduler.totals.tokens_prefilled,
            150 + 6 * 200,
            "{layers:?}"
        );
    }
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut world = World::new(7, 8, true);
    for family in [1, 2, 1, 3] {
        world.submit(prompt(family, 90, 0, 0), 1, 0);
        world.finish();
    }
    let cached = [1, 2, 3].map(|family| {
        let prefix = Prefix {
            owner: 0,
            tokens: &prompt(family, 90, 0, 0),
        };
        world.scheduler.cache.match_prefix(prefix).reusable
    });
    assert_eq!(cached, [90, 32, 90]);
}

#[test]
fn a_short_prompt_passes_a_long_one_which_a_stream_of_short_ones_cannot_starve() {
    let mut world = World::new(2000, 512, true);
    let long = world.submit(prompt(1, 600, 0, 0), 1, 0);
    world.step();
    for family in 2..170 {
        world.submit(prompt(family, 40, 0, 0), 2, -1);
        world.step();
    }
    assert_eq!(world.answered[0], long + 1);
    assert!(world.answered.contains(&long));
}

#[test]
fn a_large_request_is_not_kept_from_the_pool_by_small_ones() {
    let mut world = World::new(10, 8, false);
    world.submit(prompt(1, 20, 0, 0), 8, 0);
    world.step();
    let large = world.submit(prompt(2, 300, 0, 0), 1, 0);
    for family in 3..80 {
        world.submit(prompt(family, 8, 0, 0), 4, 0);
        world.step();
    }
    assert!(
        world
            .answered
            .iter()
            .position(|id| *id == large)
            .is_some_and(|place| place > 1)
    );
}

#[test]
fn many_requests_that_do_not_fit_hold_up_no_small_one() {
    let mut world = World::new(10, 64, false);
    world.submit(prompt(1, 100, 0, 0), 100, 0);
    world.step();
    for family in 2..20 {
        world.submit(prompt(family, 280, 0, 0), 1, 0);
    }
    let small = world.submit(prompt(20, 5, 0, 0), 1, 0);
    world.steps(3);
    assert!(world.answered.contains(&small));
}

#[test]
fn lower_priority_numbers_start_first() {
    let mut world = World::new(10, 1, true);
    for (family, priority) in [(1, 5), (2, 0), (3, -5), (4, 0)] {
        world.submit(prompt(family, 8, 0, 0), 2, priority);
    }
    world.finish();
    assert_eq!(world.answered, [3, 2, 4, 1]);
}

#[test]
fn prompts_that_are_admitted_together_leave_room_for_their_windows() {
    let layers = [Window(256)];
    let blocks = 2 * layout(&layers).blocks_for(900, CHUNK_TOKENS) + 2;
    let mut world = World::of_layers(&layers, blocks, 8, 512, false);
    for family in 1..6 {
        world.submit(prompt(family, 900, 0, 0), 1, 0);
    }
    world.finish();
    assert_eq!(world.scheduler.totals.preemptions, 0);
}

#[test]
fn a_prompt_is_reused_up_to_an_image_that_differs() {
    let mut world = World::new(100, 8, true);
    let mut restored = |images| {
        let before = world.scheduler.totals.tokens_restored;
        world.images = images;
        world.submit(prompt(1, 100, 0, 0), 1, 0);
        world.finish();
        world.scheduler.totals.tokens_restored - before
    };
    assert_eq!(restored(vec![(5, 1), (40, 2)]), 0);
    assert_eq!(restored(vec![(5, 1), (40, 3)]), 40);
    assert_eq!(restored(vec![(5, 2), (40, 2)]), 5);
    assert_eq!(restored(vec![(5, 1), (40, 2)]), 99);
}

impl World {
    /// Owners 0 and 2, whose weights are 1 and 3, each keep so many requests open. Returns the
    /// second's tokens over the first's.
    fn flood(&mut self, requests: usize, prompt_len: u32, steps: usize) -> f64 {
        let mut owners = BTreeMap::new();
        let mut tokens = [0, 0, 0];
        for _ in 0..steps {
            for owner in [0, 2] {
                self.owner = owner;
                while self.open.keys().filter(|id| owners[*id] == owner).count() < requests {
                    let family = self.submitted as u32;
                    owners.insert(self.submit(prompt(family, prompt_len, 0, 0), 40, 0), owner);
                }
            }
            let before = self.open.clone();
            self.step();
            for (id, (old, end)) in before {
                let len = self.open.get(&id).map_or(end, |(new, _)| new.len());
                tokens[owners[&id] as usize] += len - old.len();
            }
        }
        tokens[2] as f64 / tokens[0] as f64
    }
}

#[test]
fn keys_that_flood_get_tokens_by_weight_whatever_is_scarce() {
    let scarce = [
        ("nothing", 2000, 512, 10),
        ("prefill", 2000, 512, 150),
        ("rows", 2000, 4, 10),
        ("one row", 2000, 1, 10),
        ("KV", 24, 512, 10),
        ("KV for one", 3, 512, 10),
    ];
    for (what, blocks, max_batch, prompt_len) in scarce {
        let ratio = World::new(blocks, max_batch, true).flood(20, prompt_len, 4000);
        assert!((2.6..3.45).contains(&ratio), "{ratio} for want of {what}");
    }
}

#[test]
fn a_short_prompt_is_answered_in_one_small_step_beside_another_keys_flood() {
    for (blocks, max_batch, steps, tokens) in [
        (2000, 512, 2, 12),
        (2000, 512, 400, 12),
        (2000, 512, 400, 2),
        (2000, 4, 50, 12),
        (20, 512, 50, 12),
    ] {
        let mut world = World::new(blocks, max_batch, true);
        for family in 0..60 {
            world.submit(prompt(family, 100, 0, 0), 500, 0);
        }
        world.steps(steps);
        world.owner = 1;
        let short = world.submit(prompt(99, tokens, 0, 0), 5, 0);
        let totals = |world: &World| {
            let totals = world.scheduler.totals;
            totals.tokens_prefilled + totals.tokens_generated
        };
        let before = totals(&world);
        world.step();
        assert!(
            world.answered.contains(&short),
            "{blocks} {max_batch} {steps}"
        );
        assert!(totals(&world) - before <= 24);

        let before = totals(&world);
        world.step();
        assert!(totals(&world) - before <= 24, "its stream is held up");
    }
}

#[test]
fn a_prompt_that_waits_for_room_neither_blocks_a_third_key_nor_freezes_streams_later() {
    let mut world = World::new(60, 512, true);
    world.submit(prompt(0, 500, 0, 0), 400, 0);
    let stream = world.submit(prompt(1, 10, 0, 0), 600, 0);
    world.steps(30);
    world.owner = 1;
    let long = world.submit(prompt(2, 1400, 0, 0), 1, 0);
    world.steps(30);
    world.owner = 2;
    let short = world.submit(prompt(3, 12, 0, 0), 1, 0);
    world.steps(2);
    assert!(world.answered.contains(&short) && !world.answered.contains(&long));

    while !world.answered.contains(&long) {
        let before = world.open[&stream].0.len();
        world.steps(9);
        assert!(world.open[&stream].0.len() > before);
    }
}
