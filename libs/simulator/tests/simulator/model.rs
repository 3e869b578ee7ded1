//! A stand-in for a model's actor, around the real queue. It also strikes its workers with faults.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jitllm_devices::Role::{self, Both, Decode, Prefill};
use jitllm_gateway::Key;
use jitllm_gateway::parts::{CrashReason, Queue, QueueLimits, WorkerId};
use jitllm_proto::worker::Leave;
use jitllm_worker::parts::FakeExchange;

use crate::client::{Client, LONGEST};
use crate::episode::World;
use crate::worker::{Settings, State, Worker};

const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const ARRANGEMENTS: [&[Role]; 5] = [
    &[Both],
    &[Both],
    &[Both, Both],
    &[Prefill, Decode],
    &[Prefill, Decode, Decode],
];

struct Slot {
    id: WorkerId,
    worker: Worker,
    /// When the worker froze, and when it would thaw.
    frozen: Option<(Duration, Duration)>,
}

pub struct Model {
    settings: Settings,
    roles: &'static [Role],
    queue: Queue,
    clients: Vec<Client>,
    /// Empty while it is not loaded.
    slots: Vec<Slot>,
    exchange: FakeExchange,
    /// The pager wants a worker's memory, so new requests wait for the next load.
    is_leaving: bool,
    /// The odds of each kind of fault in a tick.
    fault_odds: u32,
    sent: u64,
}

impl Model {
    pub fn new(file: usize, rng: &mut Rng) -> Self {
        let limits = QueueLimits {
            places: rng.usize(8..100),
            timeout: Duration::from_secs(rng.u64(2..30)),
        };
        Self {
            settings: Settings::draw(file, rng),
            roles: rng.choice(ARRANGEMENTS).unwrap(),
            queue: Queue::new(file.to_string(), limits),
            clients: Vec::new(),
            slots: Vec::new(),
            exchange: FakeExchange::default(),
            is_leaving: false,
            fault_odds: rng.u32(200..2000),
            sent: 0,
        }
    }

    pub fn workers(&self) -> usize {
        self.roles.len()
    }

    pub fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.slots
            .iter()
            .map(|slot| slot.worker.allocated_bytes())
            .sum()
    }

    pub fn accept(&mut self, key: Arc<Key>, world: &mut World) {
        self.sent += 1;
        self.clients
            .extend(Client::send(key, &mut self.queue, world));
    }

    pub fn tick(&mut self, world: &mut World) {
        self.clients
            .retain_mut(|client| client.tick(&mut self.queue, world));
        if self.slots.is_empty() && self.has_clients() {
            for (id, role) in (0..).zip(self.roles) {
                self.queue.add_worker(id, role.name(), *role);
                self.start_worker(id, None, world);
            }
        }
        let now = world.now();
        let is_ready = self.slots.iter().any(|slot| slot.worker.is_ready());
        self.queue.enforce_deadlines(is_ready, |then| now - then);
        if is_ready && !self.is_leaving {
            for client in &mut self.clients {
                client.submit(&mut self.queue, now);
            }
        }
        self.talk_to_workers(world);
        if self.is_leaving && !self.queue.uses_worker() {
            self.unload(world);
            world.tally.add("workers displaced", 1);
        }
        for index in (0..self.slots.len()).rev() {
            self.run_worker(index, world);
        }
    }

    fn start_worker(&mut self, id: WorkerId, inherited: Option<State>, world: &mut World) {
        self.slots.push(Slot {
            id,
            worker: Worker::start(self.settings, inherited, self.exchange.clone(), world),
            frozen: None,
        });
    }

    fn talk_to_workers(&mut self, world: &mut World) {
        for Slot { id, worker, .. } in &mut self.slots {
            if worker.is_ready() && !self.queue.workers[id].is_ready {
                self.queue.worker_ready(*id, 4 * LONGEST, 1);
            }
            while !world.one_in(8)
                && let Some(report) = worker.reports.pop_front()
            {
                self.is_leaving |= report.leave.is_some()
                    && (report.leave() == Leave::WhenDone || self.queue.is_empty());
                self.queue.apply_report(*id, report, world.now());
            }
        }
        self.queue
            .dispatch(|tokens| Ok(LONGEST - tokens), world.now());
        for Slot { id, worker, .. } in &mut self.slots {
            let view = self.queue.workers.get_mut(id).unwrap();
            worker.commands.extend(view.commands.drain(..));
        }
    }

    fn run_worker(&mut self, index: usize, world: &mut World) {
        let slot = &mut self.slots[index];
        slot.frozen.take_if(|(_, until)| *until <= world.uptime);
        match slot.frozen {
            Some((since, _)) if world.uptime - since > STALL_TIMEOUT => {
                return self.kill_worker(index, CrashReason::Stalled, world);
            }
            Some(_) => return,
            None => slot.worker.tick(world),
        }
        if world.one_in(self.fault_odds)
            && world
                .pager
                .change_budget(slot.worker.session, &mut world.rng)
        {
            world.tally.add("budget changes", 1);
        }
        if world.one_in(3 * self.fault_odds) {
            let time = STALL_TIMEOUT.mul_f64(2.0 * world.rng.f64());
            slot.frozen = Some((world.uptime, world.uptime + time));
            world.tally.add("workers frozen", 1);
        } else if world.one_in(self.fault_odds) {
            self.kill_worker(index, CrashReason::Died, world);
            world.tally.add("workers killed", 1);
        }
    }

    fn kill_worker(&mut self, index: usize, reason: CrashReason, world: &mut World) {
        let Slot { id, worker, .. } = self.slots.remove(index);
        let mut state = worker.kill(world);
        let is_trusted = state.is_some() && !world.one_in(4);
        if let Some(state) = &mut state {
            state.predecessor.is_trusted = is_trusted;
        }
        self.queue.interrupt(id, world.now());
        self.queue.count_crash(id, reason, "was killed", is_trusted);
        self.start_worker(id, state, world);
    }

    fn unload(&mut self, world: &mut World) {
        for mut slot in self.slots.drain(..) {
            let view = self.queue.workers.remove(&slot.id).unwrap();
            slot.worker.commands.extend(view.commands);
            slot.worker.stop(world);
        }
        self.is_leaving = false;
    }

    pub fn shut_down(mut self, world: &mut World) {
        self.unload(world);
        assert!(self.queue.is_empty(), "a request has leaked");
        let counts = self.queue.outcomes;
        let counted = counts.completed + counts.cancelled + counts.refused + counts.failed;
        assert_eq!(counted, self.sent, "a request is not counted once");
    }
}
