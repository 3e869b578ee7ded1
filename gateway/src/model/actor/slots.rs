//! Keeps a model's workers as `-workers` has them: starts them, and drains those that are to go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use jitllm_devices::{Choice, Role};
use jitllm_planner::WorkerPlan;
use jitllm_proto::worker::Move;
use jitllm_sys::cores::Cores;
use jitllm_sys::numa::pin_process;
use tokio::sync::oneshot;

use super::Actor;
use super::state::{Slot, WorkerState};
use crate::error::ApiError;
use crate::model::exchange::Exchange;
use crate::model::files::OpenedFiles;
use crate::model::info::ModelInfo;
use crate::model::ready::ReadyModel;
use crate::model::worker::{Launch, Worker};

/// A worker that gave way to another model stays away for this long.
pub(super) const PARKED_FOR: Duration = Duration::from_secs(10);

/// What all workers of one load share. Requests resume only on these very weights.
#[derive(Clone)]
pub struct Shared {
    pub info: Arc<ModelInfo>,
    pub exchange: Arc<Exchange>,
}

pub type Planned = Result<(Shared, Vec<WorkerPlan>), ApiError>;

impl Actor {
    /// Reads the model, unless it is loaded, and plans its workers.
    pub(super) fn start_planning(&mut self) {
        if self.shared.is_none() {
            self.opened_files = OpenedFiles::now(&self.config);
        }
        let config = self.config.clone();
        let known = self.shared.clone();
        let plan = async move {
            let shared = match known {
                Some(shared) => shared,
                None => Shared {
                    info: ModelInfo::read(&config).await?,
                    exchange: Arc::new(Exchange::create()?),
                },
            };
            Ok((shared, config.plan_workers().await?))
        };
        if let Some(earlier) = self.planning.replace(tokio::spawn(plan)) {
            earlier.abort();
        }
    }

    pub(super) fn take_plans(&mut self, planned: Planned) {
        let (shared, plans) = match planned {
            Ok(planned) => planned,
            Err(error) if self.shared.is_some() => return self.give_up_change(error),
            Err(error) => return self.give_up_loading(error),
        };
        self.config
            .record_settings(&self.shared.get_or_insert(shared).info);
        let stays_alone = plans.len() == 1 && self.wanted_slots().count() == 1;
        let candidates = Vec::from_iter(self.wanted_slots().map(|slot| slot.id));
        if self.before_change.is_empty() {
            let serving = self.wanted_slots().filter(|slot| slot.has_been_ready);
            self.before_change = serving.map(|slot| (slot.id, slot.plan.clone())).collect();
        }
        for slot in &mut self.slots {
            slot.is_outgoing = true;
        }
        let mut to_start = Vec::new();
        for plan in plans.iter().cloned() {
            let foreign_state = foreign_state(&plan, &plans);
            let kept = self.slots.iter().position(|slot| {
                candidates.contains(&slot.id)
                    && slot.foreign_state == foreign_state
                    && slot.can_become(&plan, stays_alone)
            });
            let Some(index) = kept else {
                to_start.push(self.slots.len());
                self.add_slot(plan, foreign_state);
                continue;
            };
            let slot = &mut self.slots[index];
            if matches!(slot.state, WorkerState::Loading(_)) && slot.plan != plan {
                to_start.push(index);
            }
            slot.change_plan(plan);
        }
        for index in to_start {
            self.start_worker(index);
        }
    }

    fn add_slot(&mut self, plan: WorkerPlan, foreign_state: String) {
        self.last_worker_id += 1;
        self.queue
            .add_worker(self.last_worker_id, &plan.name, plan.role);
        self.slots.push(Slot {
            id: self.last_worker_id,
            plan,
            foreign_state,
            state: WorkerState::Parked {
                until: Instant::now(),
            },
            crashes: Default::default(),
            predecessor: None,
            has_been_ready: false,
            is_outgoing: false,
            displaced_until: None,
        });
    }

    pub(super) fn wanted_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| !slot.is_outgoing)
    }

    pub(super) fn start_worker(&mut self, index: usize) {
        let Some(Shared { info, exchange }) = self.shared.clone() else {
            return;
        };
        let nodes = BTreeSet::from_iter(self.wanted_slots().map(|slot| slot.plan.node));
        let workers = self.wanted_slots().count();
        let plans = self.wanted_slots().map(|slot| &slot.plan);
        let spare_cpus = spare_cpus(&self.slots[index].plan, plans);
        let slot = &mut self.slots[index];
        let launch = Launch {
            config: self.config.clone(),
            model: info,
            plan: slot.plan.clone(),
            workers,
            copies: nodes.len(),
            foreign_state: slot.foreign_state.clone(),
            spare_cpus,
            exchange: exchange.part_of(slot.id),
            predecessor: slot.predecessor.take(),
        };
        let loading = WorkerState::Loading(tokio::spawn(Worker::start(launch)));
        if let WorkerState::Loading(earlier) = std::mem::replace(&mut slot.state, loading) {
            earlier.abort();
        }
    }

    /// Whether every worker of the latest plan has come up, or has been given up.
    pub(super) fn has_settled(&self) -> bool {
        self.planning.is_none() && self.wanted_slots().all(Slot::has_settled)
    }

    /// Starts, drains, stops and removes single workers, as is due.
    pub(super) fn tend_slots(&mut self) {
        let is_replaced = self.has_settled() && self.wanted_slots().any(|slot| slot.has_been_ready);
        if is_replaced {
            self.before_change.clear();
        }
        let now = Instant::now();
        for index in (0..self.slots.len()).rev() {
            let slot = &self.slots[index];
            let id = slot.id;
            let is_draining = slot.is_outgoing && is_replaced || slot.is_displaced();
            self.queue.set_draining(id, is_draining);
            match slot.state {
                WorkerState::Ready(_) if is_draining && self.queue.load_of(id) == 0 => {
                    self.stop_worker(index);
                }
                WorkerState::Loading(ref task) if slot.is_outgoing => {
                    task.abort();
                    self.remove_slot(index);
                }
                WorkerState::BackingOff { .. } | WorkerState::Parked { .. } if slot.is_outgoing => {
                    self.remove_slot(index);
                }
                WorkerState::BackingOff { until }
                    if until <= now || !self.load_waiters.is_empty() =>
                {
                    self.start_worker(index);
                }
                WorkerState::Parked { until }
                    if (until <= now || !self.has_ready_worker()) && self.is_awaited() =>
                {
                    self.start_worker(index);
                }
                _ => {}
            }
        }
    }

    fn stop_worker(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        let Some(worker) = slot.take_worker() else {
            return;
        };
        let why = match slot.is_outgoing {
            true => "as -workers has changed",
            false => "to make room for another model",
        };
        tracing::info!("stopping {} of {} {why}", slot.plan.name, self.config.id);
        slot.displaced_until = None;
        slot.state = WorkerState::Stopping(tokio::spawn(worker.stop()));
        self.queue.remove_worker(slot.id);
        self.queue
            .add_worker(slot.id, &slot.plan.name, slot.plan.role);
        self.describe_workers();
    }

    fn remove_slot(&mut self, index: usize) {
        let slot = self.slots.remove(index);
        self.queue.remove_worker(slot.id);
    }

    pub(super) fn has_ready_worker(&self) -> bool {
        self.slots.iter().any(|slot| slot.worker().is_some())
    }

    /// Makes what requests know of the model anew. Call it when a worker has come or gone.
    pub(super) fn describe_workers(&mut self) {
        let is_serving = self.loaded.is_some() || self.has_settled();
        let mut slots = Vec::from_iter(&self.slots);
        slots.sort_by_key(|slot| (slot.is_outgoing, slot.plan.role == Role::Prefill));
        let workers = Vec::from_iter(slots.into_iter().filter_map(Slot::worker));
        if let Some(shared) = self.shared.as_ref().filter(|_| is_serving)
            && let Some(loaded) =
                ReadyModel::of(&self.config, &shared.info, &workers, self.loaded.as_deref())
        {
            let now = loaded.longest_sequence();
            let earlier = self.loaded.replace(Arc::new(loaded));
            let before = earlier.map_or(0, |earlier| earlier.longest_sequence());
            if now < before {
                tracing::warn!(
                    "the context of {} fell from {before} to {now} tokens, which is all that a new \
                     worker's KV pool holds; raise -kv-mem and -host-mem, or lower -workers",
                    self.config.id
                );
            }
        }
    }

    /// The workers that were there before a change go on, and those that it added go.
    pub(super) fn give_up_change(&mut self, error: ApiError) {
        tracing::error!("cannot change the workers of {}: {error}", self.config.id);
        let mut before = BTreeMap::from_iter(self.before_change.drain(..));
        if self.slots.iter().any(|slot| before.contains_key(&slot.id)) {
            for slot in &mut self.slots {
                match before.remove(&slot.id) {
                    Some(plan) => slot.change_plan(plan),
                    None => slot.is_outgoing = true,
                }
            }
        }
        self.fail_move_waiters(&error);
    }

    pub(super) fn fail_move_waiters(&mut self, error: &ApiError) {
        for (_, waiter) in self.move_waiters.drain(..) {
            let _ = waiter.send(Err(error.clone()));
        }
    }

    /// Once the workers are there, has each of them bring its layers up to date.
    pub(super) fn answer_move_waiters(&mut self) {
        if self.move_waiters.is_empty() || !self.has_settled() {
            return;
        }
        for (evict_idle, waiter) in std::mem::take(&mut self.move_waiters) {
            let mut moves = Vec::new();
            for slot in self.slots.iter_mut().filter(|slot| !slot.is_outgoing) {
                let place = Some((&slot.plan.devices).into());
                if let Some(worker) = slot.worker_mut() {
                    let (done, moved) = oneshot::channel();
                    worker.await_move(Move { place, evict_idle }, done);
                    moves.push(moved);
                }
            }
            tokio::spawn(async move {
                // A worker that ends drops its waiter, and so does this task.
                if join_all(moves).await.iter().all(Result::is_ok) {
                    let _ = waiter.send(Ok(()));
                }
            });
        }
    }
}

fn sends_to(sender: &WorkerPlan, receiver: &WorkerPlan) -> bool {
    sender.role == Role::Prefill && receiver.role == Role::Decode
}

fn foreign_state(own: &WorkerPlan, all: &[WorkerPlan]) -> String {
    let is_foreign = |other: &&WorkerPlan| sends_to(other, own) && other.devices != own.devices;
    let foreign = all.iter().filter(is_foreign);
    String::from_iter(foreign.map(|other| format!(" from {}", other.devices.devices)))
}

/// Those of its prefill workers, but only on its own node, since memory comes from there.
fn spare_cpus<'a>(own: &WorkerPlan, all: impl Iterator<Item = &'a WorkerPlan>) -> Vec<usize> {
    let nodes = &Cores::of_process().nodes;
    let node_of = |cpu: &usize| nodes.iter().position(|node| node.cpus.contains(cpu));
    let senders = all.filter(|other| sends_to(other, own));
    let cpus = senders.flat_map(|other| other.cpus.iter().copied());
    Vec::from_iter(cpus.filter(|cpu| own.cpus.iter().all(|own| node_of(own) == node_of(cpu))))
}

impl Slot {
    /// A model's only worker moves its layers, where one of several is replaced.
    fn can_become(&self, plan: &WorkerPlan, stays_alone: bool) -> bool {
        let own = &self.plan;
        let is_unstated = [own, plan]
            .iter()
            .any(|each| each.devices.devices == Choice::Auto);
        let has_same_devices =
            stays_alone || is_unstated || own.devices.devices == plan.devices.devices;
        // On several nodes, a worker's threads choose their nodes when it starts.
        let can_be_pinned = own.cpus == plan.cpus || Cores::of_process().nodes.is_empty();
        (&own.name, own.threads, own.node) == (&plan.name, plan.threads, plan.node)
            && has_same_devices
            && can_be_pinned
    }

    fn change_plan(&mut self, plan: WorkerPlan) {
        self.is_outgoing = false;
        let old = std::mem::replace(&mut self.plan, plan);
        let WorkerState::Ready(worker) = &mut self.state else {
            return;
        };
        let WorkerPlan { devices, cpus, .. } = &self.plan;
        if *devices != old.devices {
            worker.move_layers(Move {
                place: Some(devices.into()),
                evict_idle: true,
            });
        }
        if *cpus != old.cpus {
            let all = &Cores::of_process().allowed;
            pin_process(worker.pid(), if cpus.is_empty() { all } else { cpus });
        }
    }
}
