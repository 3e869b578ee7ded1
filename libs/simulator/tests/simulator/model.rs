//! A stand-in for a model's actor, around the real queue. It also strikes its worker with faults.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jitllm_gateway::Key;
use jitllm_gateway::parts::{CrashReason, Queue, QueueLimits};
use jitllm_proto::worker::Leave;

use crate::client::{Client, LONGEST};
use crate::episode::World;
use crate::worker::{Settings, State, Worker};

const STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Model {
    settings: Settings,
    queue: Queue,
    clients: Vec<Client>,
    worker: Option<Worker>,
    dead: Option<State>,
    /// When the worker froze, and when it would thaw.
    frozen: Option<(Duration, Duration)>,
    /// The pager wants the worker's memory, so new requests wait for the next.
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
            queue: Queue::new(file.to_string(), limits),
            clients: Vec::new(),
            worker: None,
            dead: None,
            frozen: None,
            is_leaving: false,
            fault_odds: rng.u32(200..2000),
            sent: 0,
        }
    }

    pub fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.worker.as_ref().map_or(0, Worker::allocated_bytes)
    }

    pub fn accept(&mut self, key: Arc<Key>, world: &mut World) {
        self.sent += 1;
        self.clients
            .extend(Client::send(key, &mut self.queue, world));
    }

    pub fn tick(&mut self, world: &mut World) {
        self.clients
            .retain_mut(|client| client.tick(&mut self.queue, world));
        if self.worker.is_none() && (self.has_clients() || self.dead.is_some()) {
            self.worker = Some(Worker::start(self.settings, self.dead.take(), world));
        }
        let now = world.now();
        let is_ready = self.worker.as_ref().is_some_and(Worker::is_ready);
        self.queue.enforce_deadlines(is_ready, |then| now - then);
        if is_ready {
            self.talk_to_worker(world);
        } else {
            self.queue.commands.clear();
        }
        if self.is_leaving && !self.queue.uses_worker() {
            self.stop_worker(world);
            world.tally.add("workers displaced", 1);
        }
        self.run_worker(world);
    }

    fn talk_to_worker(&mut self, world: &mut World) {
        let Some(worker) = &mut self.worker else {
            return;
        };
        for client in self.clients.iter_mut().filter(|_| !self.is_leaving) {
            client.submit(&mut self.queue, world.now());
        }
        while !world.one_in(8)
            && let Some(report) = worker.reports.pop_front()
        {
            self.is_leaving |= report.leave.is_some()
                && (report.leave() == Leave::WhenDone || self.queue.is_empty());
            self.queue.apply_report(report, world.now());
        }
        self.queue
            .dispatch(|tokens| Ok(LONGEST - tokens), world.now());
        worker.commands.extend(self.queue.commands.drain(..));
    }

    fn run_worker(&mut self, world: &mut World) {
        let Some(worker) = &mut self.worker else {
            return;
        };
        self.frozen.take_if(|(_, until)| *until <= world.uptime);
        match self.frozen {
            Some((since, _)) if world.uptime - since > STALL_TIMEOUT => {
                return self.kill_worker(CrashReason::Stalled, world);
            }
            Some(_) => return,
            None => worker.tick(world),
        }
        if world.one_in(self.fault_odds)
            && world.pager.change_budget(worker.session, &mut world.rng)
        {
            world.tally.add("budget changes", 1);
        }
        if world.one_in(3 * self.fault_odds) {
            let time = STALL_TIMEOUT.mul_f64(2.0 * world.rng.f64());
            self.frozen = Some((world.uptime, world.uptime + time));
            world.tally.add("workers frozen", 1);
        } else if world.one_in(self.fault_odds) {
            self.kill_worker(CrashReason::Died, world);
            world.tally.add("workers killed", 1);
        }
    }

    fn kill_worker(&mut self, reason: CrashReason, world: &mut World) {
        self.dead = self.worker.take().and_then(|worker| worker.kill(world));
        if let Some(dead) = &mut self.dead {
            dead.predecessor.is_trusted = !world.one_in(4);
        }
        self.frozen = None;
        self.is_leaving = false;
        self.queue.interrupt(world.now());
        self.queue.count_crash(reason, "was killed");
    }

    fn stop_worker(&mut self, world: &mut World) {
        if let Some(mut worker) = self.worker.take() {
            if worker.is_ready() {
                worker.commands.extend(self.queue.commands.drain(..));
            }
            worker.stop(world);
        }
        self.queue.end_worker();
        self.frozen = None;
        self.is_leaving = false;
    }

    pub fn shut_down(mut self, world: &mut World) {
        self.stop_worker(world);
        assert!(self.queue.is_empty(), "a request has leaked");
        let counts = self.queue.outcomes;
        let counted = counts.completed + counts.cancelled + counts.refused + counts.failed;
        assert_eq!(counted, self.sent, "a request is not counted once");
    }
}
