//! The scheduler against a make-believe model, whose "keys" are hashes of the owner and of all tokens so far.
//! A page that is shared, copied or evicted wrongly then holds the wrong hash.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

type Contents = [u64; PAGE_TOKENS];

fn hashes(tokens: &[u32]) -> Vec<u64> {
    let step = |hash: &mut u64, token: &u32| {
        *hash = (hash.rotate_left(23) ^ u64::from(*token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some(*hash)
    };
    tokens.iter().scan(1, step).collect()
}

fn next_token(tokens: &[u32]) -> u32 {
    (hashes(tokens)[tokens.len() - 1] >> 61) as u32
}

#[derive(Default)]
struct FakeStore {
    memory: HashMap<u32, Contents>,
    disk: Option<HashMap<(u64, Vec<u32>), Contents>>,
    reads_left: usize,
}

impl Store for FakeStore {
    fn copy(&mut self, from: u32, to: u32) {
        self.memory.insert(to, self.memory[&from]);
    }

    fn restore(&mut self, page: u32, Prefix { owner, tokens }: Prefix, have: usize) -> Restored {
        let Some(disk) = &self.disk else {
            return Restored::Miss;
        };
        let Some(reads_left) = self.reads_left.checked_sub(1) else {
            return Restored::Later;
        };
        self.reads_left = reads_left;
        let Some(len) = (have + 1..=tokens.len())
            .rfind(|len| disk.contains_key(&(owner, tokens[..*len].to_vec())))
        else {
            return Restored::Miss;
        };
        self.memory
            .insert(page, disk[&(owner, tokens[..len].to_vec())]);
        Restored::UpTo(len)
    }

    fn save(&mut self, page: u32, Prefix { owner, tokens }: Prefix) {
        if let Some(disk) = &mut self.disk {
            disk.insert((owner, tokens.to_vec()), self.memory[&page]);
        }
    }

    fn refresh(&mut self, _: &[u32], _: Prefix) {}
}

struct World {
    scheduler: Scheduler,
    store: FakeStore,
    allowance: f64,
    /// The tokens so far of each sequence that has not ended, and the length at which it must.
    open: BTreeMap<u64, (Vec<u32>, usize)>,
    /// Sequences in the order in which they produced a first token.
    answered: Vec<u64>,
    submitted: u64,
    /// Of the sequences to come.
    owner: u64,
}

impl World {
    fn new(pages: usize, width: usize, step_tokens: usize, prefix_cache: bool) -> Self {
        let width = width.min(step_tokens);
        let limits = Limits {
            width,
            step_tokens,
            chunk_tokens: 64,
            whole_prompts: false,
            position_work: 0.001,
            prefix_cache,
            end_tokens: vec![],
        };
        let mut scheduler = Scheduler::new(limits);
        scheduler.add_pages(pages);
        let (store, open, answered) = Default::default();
        Self {
            scheduler,
            store,
            allowance: 16.0,
            open,
            answered,
            submitted: 0,
            owner: 0,
        }
    }

    fn submit(&mut self, prompt: Vec<u32>, max_tokens: u32, priority: i32) -> u64 {
        self.submitted += 1;
        self.open.insert(
            self.submitted,
            (prompt.clone(), prompt.len() + max_tokens as usize),
        );
        self.scheduler.submit(
            Submit {
                sequence: self.submitted,
                prompt,
                max_tokens,
                priority,
                owner: self.owner,
                ..Submit::default()
            },
            None,
        );
        self.submitted
    }

    fn step(&mut self) {
        self.store.reads_left = 2;
        let plan = self.scheduler.schedule(&mut self.store, |_| self.allowance);
        assert!(plan.shares.len() <= self.scheduler.limits.width);
        assert!(
            plan.shares.iter().map(|share| share.len).sum::<usize>()
                <= self.scheduler.limits.step_tokens
        );
        let mut sampled = Vec::new();
        for &share in &plan.shares {
            let sequence = self.scheduler.sequence(share);
            for (position, hash) in hashes(&sequence.tokens[..sequence.computed + share.len])
                .into_iter()
                .enumerate()
            {
                let page = sequence.pages[position / PAGE_TOKENS];
                let hash = hash ^ sequence.owner;
                let slot = &mut self.store.memory.entry(page).or_default()[position % PAGE_TOKENS];
                if position < sequence.computed {
                    assert_eq!(
                        *slot, hash,
                        "sequence {} reads another's position {position}",
                        sequence.id
                    );
                } else {
                    assert_eq!(
                        self.scheduler.pages.holders(page),
                        1,
                        "a shared page is written"
                    );
                    *slot = hash;
                }
            }
            if share.len == sequence.remaining() {
                sampled.push(Some(Token {
                    id: next_token(&sequence.tokens),
                    ..Token::default()
                }));
            }
        }
        self.scheduler.commit(&plan, sampled, &mut self.store);
        for Event { sequence, kind } in self.scheduler.take_events() {
            assert!(
                !matches!(kind, Some(Kind::Failed(_))),
                "sequence {sequence} failed"
            );
            if let Some(Kind::Token(token)) = kind {
                let (tokens, end) = self
                    .open
                    .get_mut(&sequence)
                    .expect("a token for a sequence that has ended");
                assert_eq!(token.id, next_token(tokens));
                tokens.push(token.id);
                assert_eq!(token.finish.is_some(), tokens.len() == *end);
                if !self.answered.contains(&sequence) {
                    self.answered.push(sequence);
                }
                if token.finish.is_some() {
                    self.open.remove(&sequence);
                }
            }
        }
        self.check_accounts();
    }

    fn check_accounts(&self) {
        let mut holders = vec![0; self.scheduler.total_pages()];
        self.scheduler
            .running
            .iter()
            .flat_map(|s| &s.pages)
            .for_each(|page| holders[*page as usize] += 1);
        assert!(
            (0..)
                .zip(&holders)
                .all(|(page, count)| self.scheduler.pages.holders(page) == *count)
        );
        assert_eq!(
            holders.iter().filter(|count| **count == 0).count(),
            self.scheduler.pages.available()
        );
    }

    fn finish(&mut self) {
        for _ in 0..50_000 {
            if !self.scheduler.has_work() {
                assert!(self.open.is_empty());
                return assert_eq!(
                    self.scheduler.pages.available(),
                    self.scheduler.total_pages()
                );
            }
            self.step();
        }
        panic!("sequences {:?} never end", self.open.keys());
    }
}

/// Prompts of one family share their first `shared` tokens.
fn prompt(family: u32, shared: usize, variant: u32, own: usize) -> Vec<u32> {
    (0..shared as u32)
        .map(|i| family * 1000 + i)
        .chain((0..own as u32).map(|i| variant * 7 + i % 5))
        .collect()
}

#[derive(Clone, Debug)]
enum Action {
    Arrive {
        prompt: Vec<u32>,
        max_tokens: u32,
        priority: i32,
    },
    Cancel(u64),
    Owner(u64),
    Pause(u64, bool),
    Steps(usize),
    /// Finishes all work, and cuts the pool to this many pages before it grows back.
    Cut(usize),
    /// Blocks move, with the held pages or without.
    Move(bool),
}

fn action() -> impl Strategy<Value = Action> {
    let prompts =
        (0..2u32, 0..80usize, 0..2u32, 1..40usize).prop_map(|(f, s, v, o)| prompt(f, s, v, o));
    prop_oneof![
        4 => (prompts, 1..70u32, -1..2).prop_map(|(prompt, max_tokens, priority)| Action::Arrive { prompt, max_tokens, priority }),
        1 => (1..20u64).prop_map(Action::Cancel),
        2 => (1..20u64, any::<bool>()).prop_map(|(id, paused)| Action::Pause(id, paused)),
        1 => (0..2u64).prop_map(Action::Owner),
        1 => (0..6usize).prop_map(Action::Cut),
        1 => any::<bool>().prop_map(Action::Move),
        4 => (1..25usize).prop_map(Action::Steps),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_page_leaks_or_is_shared_wrongly_and_every_sequence_ends(
        pages in 6..20usize,
        width in 1..9usize,
        step_tokens in 1..80usize,
        caches in 0..3,
        actions in prop::collection::vec(action(), 1..60),
    ) {
        let mut world = World::new(pages, width, step_tokens, caches > 0);
        world.store.disk = (caches > 1).then(HashMap::new);
        for action in actions {
            match action {
                Action::Arrive { prompt, max_tokens, priority } => _ = world.submit(prompt, max_tokens, priority),
                Action::Cancel(id) => {
                    world.scheduler.cancel(id, &mut world.store);
                    world.open.remove(&id);
                }
                Action::Owner(owner) => world.owner = owner,
                Action::Pause(id, paused) => world.scheduler.set_paused(id, paused),
                Action::Steps(count) => (0..count).for_each(|_| world.step()),
                Action::Move(keeps_pages) => {
                    let held = world.scheduler.keep_held_pages();
                    let old = std::mem::take(&mut world.store.memory);
                    if keeps_pages {
                        world.store.memory.extend((0..).zip(held).filter_map(|(new, page)| Some((new, *old.get(&page)?))));
                    } else {
                        world.scheduler.drop_pages(&mut world.store);
                    }
                    world.scheduler.add_pages(pages - world.scheduler.total_pages());
                }
                Action::Cut(kept) => {
                    (1..20).for_each(|id| world.scheduler.set_paused(id, false));
                    world.finish();
                    let cut = world.scheduler.keep_pages(kept);
                    world.store.memory.retain(|page, _| (*page as usize) < kept);
                    world.scheduler.add_pages(cut);
                }
            }
        }
        (1..20).for_each(|id| world.scheduler.set_paused(id, false));
        world.finish();
    }
}

#[test]
fn a_burst_computes_its_shared_prefix_once_to_the_token() {
    let mut world = World::new(100, 8, 512, true);
    (0..6).for_each(|variant| _ = world.submit(prompt(1, 150, variant, 10), 2, 0));
    world.finish();
    assert_eq!(world.scheduler.counters.tokens_prefilled, 150 + 6 * 10);
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut world = World::new(7, 8, 512, true);
    for family in [1, 2, 1, 3] {
        world.submit(prompt(family, 90, 0, 0), 1, 0);
        world.finish();
    }
    let cached = |family| {
        world
            .scheduler
            .pages
            .find(Prefix {
                owner: 0,
                tokens: &prompt(family, 90, 0, 0),
            })
            .tokens()
    };
    assert_eq!([cached(1), cached(2), cached(3)], [90, 32, 90]);
}

#[test]
fn a_short_prompt_passes_a_long_one_which_a_stream_of_short_ones_cannot_starve() {
    let mut world = World::new(2000, 512, 512, true);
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
    let mut world = World::new(10, 8, 512, false);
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
    let mut world = World::new(10, 64, 512, false);
    world.submit(prompt(1, 100, 0, 0), 100, 0);
    world.step();
    (2..20).for_each(|family| _ = world.submit(prompt(family, 280, 0, 0), 1, 0));
    let small = world.submit(prompt(20, 5, 0, 0), 1, 0);
    (0..3).for_each(|_| world.step());
    assert!(world.answered.contains(&small));
}

#[test]
fn lower_priority_numbers_start_first() {
    let mut world = World::new(10, 1, 512, true);
    for (family, priority) in [(1, 5), (2, 0), (3, -5), (4, 0)] {
        world.submit(prompt(family, 8, 0, 0), 2, priority);
    }
    world.finish();
    assert_eq!(world.answered, [3, 2, 4, 1]);
}
