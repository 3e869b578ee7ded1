//! Tests the frame table against simulated memory, workers and readers, in any order of events.

use std::collections::HashMap;

use jitllm_container::{Experts, Group, Page};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Pages are multiples of this, and the simulated memory is kept in cells of this size.
const CELL: usize = HUGE_PAGE / 4;

fn weight_layout(layers: u32, sizes: &[usize], tied: bool, experts: u32) -> WeightLayout {
    let mut sizes = sizes.iter().cycle().copied();
    let mut groups = vec![(Group::Embedding, None); 3];
    for layer in 0..layers {
        groups.extend([(Group::Layer(layer), None); 2]);
        groups.extend((0..experts).map(|expert| {
            (
                Group::Expert { layer, expert },
                Some(1 + layer as usize % 2),
            )
        }));
    }
    groups.push((Group::Head, None));
    let pages = groups.into_iter().scan(0, |offset, (group, cells)| {
        let len = CELL * cells.or_else(|| sizes.next())?;
        Some(Page {
            group,
            len,
            offset: std::mem::replace(offset, *offset + len as u64),
            checksum: 0,
        })
    });
    let experts = (experts > 0).then_some(Experts {
        count: experts as usize,
        used: 2.min(experts as usize),
    });
    WeightLayout::new(&pages.collect::<Vec<_>>(), tied, experts)
}

struct Simulation {
    table: FrameTable,
    /// Each cell that has memory, with the unit whose bytes it holds.
    cells: HashMap<usize, Option<usize>>,
    jobs: Vec<ReadJob>,
    /// The worker and unit of each lease, and the place that the worker has seen.
    leases: Vec<(usize, usize, Option<FrameLocation>)>,
    /// What the ledger would count for this table.
    committed: u64,
}

fn cells(memory: &Range<usize>) -> Range<usize> {
    memory.start / CELL..memory.end / CELL
}

impl Simulation {
    fn new(weight_layout: WeightLayout) -> Self {
        let units = weight_layout.units.len();
        let mut table = FrameTable::new(
            Arc::new(weight_layout),
            Arc::new(FrameMap::create(units).unwrap().0),
        );
        table.lease_tables = (0..2)
            .map(|_| Arc::new(LeaseTable::create(units).unwrap().0))
            .collect();
        Self {
            table,
            cells: HashMap::new(),
            jobs: Vec::new(),
            leases: Vec::new(),
            committed: 0,
        }
    }

    fn set_budget(&mut self, bytes: u64) {
        self.table.set_budget(bytes);
        assert!(self.table.plan.bytes <= bytes);
        self.committed = self.table.committed_bytes();
    }

    /// A job may spoil its frame from the moment it is handed out.
    fn begin_job(&mut self) -> bool {
        let Some(job) = self.table.next_job() else {
            return false;
        };
        self.cells
            .extend(cells(&job.memory).map(|cell| (cell, None)));
        self.jobs.push(job);
        true
    }

    fn finish_job(&mut self, index: usize) {
        let job = self.jobs.remove(index);
        match &job.action {
            Action::Free => {
                for cell in cells(&job.memory) {
                    self.cells.remove(&cell);
                }
            }
            Action::Read { unit, huge, .. } => {
                assert!(self.table.weight_layout.units[*unit].len <= job.memory.len() as u64);
                for cell in cells(huge) {
                    self.cells.entry(cell).or_default();
                }
                self.cells
                    .extend(cells(&job.memory).map(|cell| (cell, Some(*unit))));
            }
        }
        self.table.finish(job, true);
    }

    fn lease(&mut self, worker: usize, unit: usize) {
        self.table.lease_tables[worker].lease(unit);
        self.table.frame_map.uses(unit).fetch_add(1, Relaxed);
        self.leases.push((worker, unit, None));
    }

    fn release(&mut self, index: usize) {
        let (worker, unit, _) = self.leases.remove(index);
        self.table.lease_tables[worker].release(unit);
    }

    fn check(&mut self) {
        for (_, unit, seen) in &mut self.leases {
            *seen = seen.or(self.table.frame_map.place(*unit));
            let Some(FrameLocation { offset, .. }) = *seen else {
                continue;
            };
            let memory =
                offset as usize..(offset + self.table.weight_layout.units[*unit].len) as usize;
            assert!(
                cells(&memory).all(|cell| self.cells.get(&cell) == Some(&Some(*unit))),
                "a leased frame is reused"
            );
        }
        assert!(
            (self.cells.len() * CELL) as u64 <= self.table.resident_bytes(),
            "memory is not counted"
        );
        assert!(
            self.table.committed_bytes() <= self.committed,
            "the budget is exceeded"
        );
        self.committed = self.table.committed_bytes();
    }

    fn run_until_idle(&mut self) {
        for _ in 0..10_000 {
            if !self.begin_job() && self.jobs.is_empty() {
                return;
            }
            self.finish_job(0);
            self.check();
        }
        panic!("the table never runs out of jobs");
    }

    /// One worker's use of one unit.
    fn visit(&mut self, unit: usize) {
        self.lease(0, unit);
        self.run_until_idle();
        assert!(
            self.table.frame_map.place(unit).is_some(),
            "unit {unit} never comes"
        );
        self.release(0);
    }
}

#[derive(Clone, Debug)]
enum Event {
    /// In hundredths of the way from the least budget to all weights.
    Budget(u64),
    Lease(usize, usize),
    Release(usize),
    Expect(usize, usize, bool),
    Cursor(usize, usize),
    Begin,
    Finish(usize),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        1 => (0..130u64).prop_map(Event::Budget),
        3 => (0..2usize, 0..1000usize).prop_map(|(worker, unit)| Event::Lease(worker, unit)),
        3 => (0..1000usize).prop_map(Event::Release),
        2 => (0..2usize, 0..1000usize).prop_map(|(worker, at)| Event::Cursor(worker, at)),
        2 => (0..2usize, 0..1000usize, any::<bool>()).prop_map(|(worker, at, on)| Event::Expect(worker, at, on)),
        10 => Just(Event::Begin),
        10 => (0..1000usize).prop_map(Event::Finish),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_leased_frame_is_reused_no_budget_is_exceeded_and_every_unit_comes(
        layers in 1..6u32,
        sizes in prop::collection::vec(1..10usize, 1..6),
        tied in any::<bool>(),
        experts in 0..5u32,
        events in prop::collection::vec(event(), 1..400),
    ) {
        let weight_layout = weight_layout(layers, &sizes, tied, experts);
        let units = weight_layout.units.len();
        let least = weight_layout.least_bytes();
        let weights = weight_layout.weight_bytes;
        let mut simulation = Simulation::new(weight_layout);
        let mut budget = least;
        simulation.set_budget(budget);
        for event in events {
            match event {
                Event::Budget(percent) => {
                    budget = least + (weights - least) * percent / 100;
                    simulation.set_budget(budget);
                }
                Event::Lease(worker, unit) => simulation.lease(worker, unit % units),
                Event::Release(index) if !simulation.leases.is_empty() => {
                    simulation.release(index % simulation.leases.len());
                }
                Event::Expect(worker, index, is_expected) => {
                    let experts = simulation.table.weight_layout.expert_classes.concat();
                    if let Some(unit) = experts.get(index % experts.len().max(1)) {
                        simulation.table.lease_tables[worker].set_expected(*unit, is_expected);
                    }
                }
                Event::Cursor(worker, position) => {
                    simulation.table.lease_tables[worker].set_sequences(1, Default::default());
                    simulation.table.lease_tables[worker].set_cursor(position);
                }
                Event::Begin => _ = simulation.begin_job(),
                Event::Finish(index) if !simulation.jobs.is_empty() => {
                    simulation.finish_job(index % simulation.jobs.len());
                }
                Event::Release(_) | Event::Finish(_) => {}
            }
            simulation.check();
        }
        while !simulation.leases.is_empty() {
            simulation.release(0);
        }
        simulation.run_until_idle();
        prop_assert!(simulation.table.resident_bytes() <= budget && simulation.table.is_filled());
        let reads = simulation.table.counters.reads;
        for unit in 0..units {
            simulation.visit(unit);
        }
        prop_assert!(
            budget < weights || simulation.table.counters.reads == reads,
            "a model that fits is read again"
        );
        simulation.set_budget(0);
        simulation.run_until_idle();
        prop_assert!(simulation.cells.is_empty());
    }
}

#[test]
fn the_ring_is_read_ahead_and_each_streamed_page_once_a_step() {
    let mut simulation = Simulation::new(weight_layout(20, &[4, 3], true, 0));
    let weight_layout = simulation.table.weight_layout.clone();
    simulation.set_budget(weight_layout.weight_bytes / 2);
    simulation.table.lease_tables[0].set_sequences(1, Default::default());
    let mut step = || {
        for (position, unit) in weight_layout.cycle.iter().enumerate() {
            simulation.table.lease_tables[0].set_cursor(position);
            simulation.run_until_idle();
            assert!(simulation.table.frame_map.place(*unit).is_some());
        }
        simulation.table.counters.read_bytes
    };
    let before = step();
    let after = step();
    let streamed = weight_layout
        .cycle
        .iter()
        .filter(|unit| !simulation.table.plan.has_home[**unit]);
    assert_eq!(
        after - before,
        streamed
            .map(|unit| weight_layout.units[*unit].len)
            .sum::<u64>()
    );
}

#[test]
fn a_favourite_expert_outlasts_a_sweep_of_the_others() {
    let mut simulation = Simulation::new(weight_layout(1, &[1], true, 12));
    let weight_layout = simulation.table.weight_layout.clone();
    simulation.set_budget(weight_layout.weight_bytes - 8 * CELL as u64);
    let (favourite, others) = weight_layout.expert_classes[0].split_last().unwrap();
    for _ in 0..3 {
        simulation.visit(*favourite);
    }
    for unit in others {
        simulation.visit(*unit);
    }
    assert!(
        simulation.table.frame_map.place(*favourite).is_some()
            && simulation.table.counters.evictions > 6
    );
}

#[test]
fn expected_experts_are_read_while_they_fit_and_give_way_to_a_chosen_one() {
    let mut simulation = Simulation::new(weight_layout(1, &[1], true, 12));
    let weight_layout = simulation.table.weight_layout.clone();
    simulation.set_budget(weight_layout.weight_bytes - 8 * CELL as u64);
    simulation.run_until_idle();
    let experts = &weight_layout.expert_classes[0];
    let present = |simulation: &Simulation| -> Vec<usize> {
        let has_place = |index: &usize| simulation.table.frame_map.place(experts[*index]).is_some();
        (0..12).filter(has_place).collect()
    };
    assert_eq!(present(&simulation), [0, 1, 2, 3]);

    simulation.lease(0, experts[0]);
    for unit in &experts[6..] {
        simulation.table.lease_tables[0].set_expected(*unit, true);
    }
    simulation.run_until_idle();
    assert_eq!(present(&simulation), [0, 6, 7, 8]);

    simulation.lease(0, experts[5]);
    simulation.run_until_idle();
    assert_eq!(present(&simulation)[..2], [0, 5]);
}
