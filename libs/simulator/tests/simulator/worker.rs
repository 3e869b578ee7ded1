//! A stand-in for the engine, around the real scheduler and cache manager.

use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use fastrand::Rng;
use jitllm_pager::parts::{ModelNeeds, SessionId};
use jitllm_paging::LeaseTable;
use jitllm_proto::pager::{LEAVE_IF_IDLE, LEAVE_WHEN_DONE, Predecessor, ReserveRequest, TRIM_KV};
use jitllm_proto::worker::command::Kind;
use jitllm_proto::worker::{Leave, Report};
use jitllm_worker::parts::Layer::{self, Causal, Recurrent, Window};
use jitllm_worker::parts::{
    CacheManager, Catalog, Command, FakeExchange, FakeStore, Limits, Scheduler, decode_parcel,
    decode_submit, encode_event, layout,
};

use crate::client::LONGEST;
use crate::episode::World;
use crate::pager::{BLOCK_BYTES, FIXED_BYTES};

const ARITHMETIC: u64 = 1;
const CATALOG_WORDS: usize = 1 << 14;
const KINDS: [&[Layer]; 5] = [
    &[Causal],
    &[Window(37)],
    &[Window(64), Window(64), Causal],
    &[Recurrent],
    &[Recurrent, Causal],
];

/// A model's kind and flags.
#[derive(Clone, Copy)]
pub struct Settings {
    file: usize,
    layers: &'static [Layer],
    max_batch: usize,
    chunk_tokens: usize,
    most_blocks: usize,
    draft_tokens: usize,
    prefix_cache: bool,
}

impl Settings {
    pub fn draw(file: usize, rng: &mut Rng) -> Self {
        let layers = rng.choice(KINDS).unwrap();
        let chunk_tokens = rng.usize(16..128);
        Self {
            file,
            layers,
            max_batch: rng.usize(1..16),
            chunk_tokens,
            most_blocks: layout(layers).blocks_for(LONGEST, chunk_tokens) + rng.usize(..80),
            draft_tokens: rng.choice([0, 0, 3]).unwrap(),
            prefix_cache: rng.u8(..6) > 0,
        }
    }
}

/// What outlives a worker.
pub struct State {
    pub predecessor: Predecessor,
    store: FakeStore,
    catalog: Catalog,
}

/// The call to the pager that it is waiting for.
enum Call {
    Admit,
    Confirm(OwnedFd),
    FinishOpen(OwnedFd),
    Reserve { blocks: usize },
}

pub struct Worker {
    settings: Settings,
    needs: ModelNeeds,
    state: State,
    pub session: SessionId,
    notices: UnixStream,
    call: Option<Call>,
    /// From when it is ready.
    lease_table: Option<LeaseTable>,
    scheduler: Scheduler,
    /// What it has written to the exchange: a sequence, and an offset.
    exported: Vec<(u64, u64)>,
    next_offset: u64,
    exchange: FakeExchange,
    /// Messages take their time, and are lost with the process.
    pub commands: VecDeque<Kind>,
    pub reports: VecDeque<Report>,
}

impl State {
    fn new(session: SessionId, settings: Settings) -> Self {
        let words = Vec::from_iter((0..CATALOG_WORDS).map(|_| AtomicU64::new(0)));
        Self {
            predecessor: Predecessor {
                session,
                is_trusted: true,
            },
            store: FakeStore::default(),
            catalog: Catalog::new(Arc::new(words), settings.most_blocks),
        }
    }
}

impl Worker {
    pub fn start(
        settings: Settings,
        inherited: Option<State>,
        exchange: FakeExchange,
        world: &mut World,
    ) -> Self {
        let (notices, theirs) = UnixStream::pair().unwrap();
        for socket in [&notices, &theirs] {
            socket.set_nonblocking(true).unwrap();
        }
        let session = world.pager.ledger.begin_session(theirs);
        let limits = Limits {
            max_batch: settings.max_batch,
            efficient_rows: 4,
            step_tokens: settings.chunk_tokens,
            chunk_tokens: settings.chunk_tokens,
            whole_prompts: false,
            position_work: 0.001,
            end_tokens: Vec::new(),
            fork_tokens: vec![1],
            tiles: Default::default(),
        };
        let cache = CacheManager::new(
            layout(settings.layers),
            settings.chunk_tokens,
            settings.prefix_cache,
        );
        Self {
            settings,
            needs: ModelNeeds {
                predecessor: inherited.as_ref().map(|state| state.predecessor),
                ..world.pager.needs(settings.file)
            },
            state: inherited.unwrap_or_else(|| State::new(session, settings)),
            session,
            notices,
            call: Some(Call::Admit),
            lease_table: None,
            scheduler: Scheduler::new(limits, cache),
            exported: Vec::new(),
            next_offset: session << 32,
            exchange,
            commands: VecDeque::new(),
            reports: VecDeque::new(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.lease_table.is_some()
    }

    pub fn allocated_bytes(&self) -> u64 {
        let blocks = self.scheduler.cache.total_blocks() as u64;
        u64::from(self.is_ready()) * FIXED_BYTES + blocks * BLOCK_BYTES
    }

    pub fn tick(&mut self, world: &mut World) {
        self.call = self.call.take().and_then(|call| self.poll(call, world));
        if self.call.is_some() {
            return;
        }
        self.read_notices(world);
        while !world.one_in(8)
            && let Some(command) = self.commands.pop_front()
        {
            self.execute(command);
        }
        if let Some(lease_table) = &self.lease_table {
            lease_table.set_sequences(self.scheduler.demand() as u64, world.uptime);
        }
        if self.scheduler.has_work() {
            self.grow_pool(world);
            self.step(true);
        }
    }

    /// Returns the call that it still waits for.
    fn poll(&mut self, call: Call, world: &mut World) -> Option<Call> {
        let pager = &mut world.pager;
        let ledger = &mut pager.ledger;
        match call {
            Call::Admit => {
                let file = &pager.files[self.settings.file];
                let lease_table = ledger.try_admit(self.session, &self.needs, file).unwrap();
                Some(lease_table.map_or(Call::Admit, Call::Confirm))
            }
            Call::Confirm(fd) => Some(match ledger.try_confirm_promise(self.session).unwrap() {
                Some(()) => Call::FinishOpen(fd),
                None => Call::Confirm(fd),
            }),
            Call::FinishOpen(fd) => {
                let opened = ledger.try_finish_open(self.session, &fd, &pager.turns);
                let Some(reply) = opened.unwrap() else {
                    return Some(Call::FinishOpen(fd));
                };
                self.lease_table = Some(LeaseTable::open(fd).unwrap());
                self.inherit(reply.inherited_bytes, world);
                None
            }
            Call::Reserve { blocks } => {
                if ledger.try_confirm_promise(self.session).unwrap().is_none() {
                    return Some(call);
                }
                self.scheduler.cache.grow(blocks);
                None
            }
        }
    }

    fn inherit(&mut self, bytes: u64, world: &mut World) {
        if bytes == 0 {
            self.state = State::new(self.session, self.settings);
        }
        self.state.store.exchange = self.exchange.clone();
        self.state.predecessor.session = self.session;
        self.state.predecessor.is_trusted = true;
        let catalog = &self.state.catalog;
        let blocks = catalog.blocks_of(ARITHMETIC).unwrap_or(0);
        self.scheduler.cache.keep_catalog(catalog.clone(), blocks);
        catalog.set_arithmetic(ARITHMETIC);
        let unused = bytes - blocks as u64 * BLOCK_BYTES;
        world.pager.ledger.release_kv(self.session, unused);
        world.tally.add("blocks inherited", blocks as u64);
    }

    fn read_notices(&mut self, world: &mut World) {
        let mut notices = [0; 16];
        let count = self.notices.read(&mut notices).unwrap_or(0);
        for notice in &notices[..count] {
            let leave = match *notice {
                LEAVE_IF_IDLE => Leave::IfIdle,
                LEAVE_WHEN_DONE => Leave::WhenDone,
                TRIM_KV => {
                    self.trim_pool(world);
                    continue;
                }
                _ => continue,
            };
            self.reports.push_back(Report {
                leave: Some(leave.into()),
                ..Report::default()
            });
        }
    }

    fn trim_pool(&mut self, world: &mut World) {
        let kept = world.rng.usize(..8);
        let before = self.scheduler.cache.total_blocks();
        if self.scheduler.cache.shrink_to(kept) {
            self.state
                .store
                .memory
                .retain(|block, _| (*block as usize) < kept);
            let bytes = (before - kept) as u64 * BLOCK_BYTES;
            world.pager.ledger.release_kv(self.session, bytes);
        }
    }

    fn execute(&mut self, command: Kind) {
        match command {
            Kind::Submit(submit) => {
                if let Command::Submit(request) = decode_submit(submit, None, &Default::default()) {
                    self.scheduler.submit(*request);
                }
            }
            Kind::Parcel(parcel) => {
                if let Command::Parcel(id, parcel) = decode_parcel(parcel) {
                    self.scheduler.add_parcel(id, parcel);
                }
            }
            Kind::Cancel(id) => {
                self.scheduler.cancel(id, &mut self.state.store);
                self.free_exported(|sequence| sequence == id);
            }
            Kind::Pause(id) => self.scheduler.set_paused(id, true),
            Kind::Resume(id) => self.scheduler.set_paused(id, false),
            other => panic!("the queue sent {other:?}"),
        }
    }

    fn free_exported(&mut self, is_over: impl Fn(u64) -> bool) {
        for (_, offset) in self
            .exported
            .extract_if(.., |(sequence, _)| is_over(*sequence))
        {
            self.exchange.borrow_mut().remove(&offset);
        }
    }

    fn grow_pool(&mut self, world: &mut World) {
        let shortage = self.scheduler.shortage();
        let room = self.settings.most_blocks - self.scheduler.cache.total_blocks();
        if shortage.wanted.min(room) == 0 {
            return;
        }
        let request = ReserveRequest {
            session: self.session,
            unit_bytes: BLOCK_BYTES,
            units: shortage.wanted.min(room) as u64,
            needed_units: shortage.needed.min(room) as u64,
            required_units: shortage.required.min(room) as u64,
        };
        let blocks = world.pager.ledger.promise_kv(&request).unwrap().units as usize;
        self.call = self.poll(Call::Reserve { blocks }, world);
    }

    fn step(&mut self, is_committed: bool) {
        let store = &mut self.state.store;
        store.reads_left = 5;
        let plan = self
            .scheduler
            .schedule(store, |decode_work| 8.0 + 2.0 * decode_work);
        if plan.prefill_work == 0.0 && self.settings.draft_tokens > 0 {
            self.scheduler
                .pretend_to_draft(&plan, self.settings.draft_tokens);
        }
        let outputs = self.scheduler.pretend_to_run(&plan, store);
        let exported = self
            .scheduler
            .pretend_to_export(&plan, store, &mut self.next_offset);
        self.exported.extend(exported);
        if is_committed {
            self.scheduler.commit(&plan, outputs, store);
            self.scheduler.take_ended();
            let events = self.scheduler.take_events().into_iter().map(encode_event);
            self.reports.push_back(Report {
                events: events.collect(),
                ..Report::default()
            });
        }
    }

    /// It dies in the middle of a step.
    pub fn kill(mut self, world: &mut World) -> Option<State> {
        self.scheduler.cache.check_accounts();
        self.step(false);
        self.free_exported(|_| true);
        world.pager.ledger.end_session(self.session);
        self.is_ready().then_some(self.state)
    }

    /// The queue must hold no request that uses it.
    pub fn stop(mut self, world: &mut World) {
        while let Some(command) = self.commands.pop_front() {
            self.execute(command);
        }
        self.scheduler.cache.check_accounts();
        assert_eq!(self.scheduler.waiting_count(), 0, "a sequence has leaked");
        assert_eq!(self.scheduler.cache.used_bytes(), 0, "a block has leaked");
        let is_handing_over = self.scheduler.is_receiving() || !self.exported.is_empty();
        assert!(!is_handing_over, "a hand-over has leaked");
        world.pager.ledger.keep_no_state(self.session);
        world.pager.ledger.end_session(self.session);
    }
}
