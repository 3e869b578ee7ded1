//! One server's life: two models under one budget, their clients, and the faults that befall them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use jitllm_gateway::Key;

use crate::model::Model;
use crate::pager::{ModelFiles, Pager};

pub const REQUESTS: u64 = 1000;
const TICK: Duration = Duration::from_millis(10);

/// How often each kind of thing has happened.
#[derive(Debug, Default, PartialEq)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }

    /// A simulation that refused everything, or met no fault, would prove nothing.
    pub fn check_that_all_was_tried(&self) {
        let count = |what| self.0.get(what).copied().unwrap_or(0);
        assert!(count("requests completed") > count("requests") / 2);
        for what in [
            "requests cancelled",
            "requests refused for a full queue",
            "requests resumed",
            "readers paused",
            "workers killed",
            "workers frozen",
            "workers displaced",
            "blocks inherited",
            "budget changes",
            "preemptions",
            "hand-overs",
        ] {
            assert!(count(what) > 0, "no {what}");
        }
    }
}

/// What every part of an episode shares.
pub struct World<'a> {
    pub rng: Rng,
    pub pager: Pager,
    pub tally: &'a mut Tally,
    pub uptime: Duration,
    /// Only differences from it matter.
    origin: Instant,
}

impl World<'_> {
    pub fn now(&self) -> Instant {
        self.origin + self.uptime
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }
}

pub struct Episode<'a> {
    files: &'a ModelFiles,
    rng: Rng,
}

impl<'a> Episode<'a> {
    pub fn new(files: &'a ModelFiles, seed: u64) -> Self {
        Self {
            files,
            rng: Rng::with_seed(seed),
        }
    }

    pub fn run(mut self, tally: &mut Tally) {
        let mut models = [0, 1].map(|file| Model::new(file, &mut self.rng));
        let workers = models.iter().map(Model::workers).max().unwrap();
        let mut world = World {
            pager: Pager::new(self.files, workers, &mut self.rng),
            rng: self.rng,
            tally,
            uptime: Duration::ZERO,
            origin: Instant::now(),
        };
        let lines = ["a", "b weight=3", "c weight=0.5"];
        let keys = lines.map(|line| Arc::new(Key::parse(line).unwrap()));
        let ticks_per_burst = world.rng.u32(15..60);
        let mut sent = 0;
        while sent < REQUESTS || models.iter().any(Model::has_clients) {
            if sent < REQUESTS && world.one_in(ticks_per_burst) {
                let size = if world.one_in(20) { 30 } else { 2 };
                let count = world.rng.u64(1..=size).min(REQUESTS - sent);
                let key = world.rng.choice(&keys).unwrap();
                let model = &mut models[usize::from(world.one_in(4))];
                for _ in 0..count {
                    model.accept(key.clone(), &mut world);
                }
                sent += count;
            }
            for model in &mut models {
                model.tick(&mut world);
            }
            world.uptime += TICK;
            let in_use = models.iter().map(Model::allocated_bytes).sum();
            world.pager.tick(world.uptime, in_use, &mut world.rng);
        }
        world.tally.add("requests", sent);
        for model in models {
            model.shut_down(&mut world);
        }
        world.pager.check_for_leaks(world.uptime);
    }
}
