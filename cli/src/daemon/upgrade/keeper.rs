//! The keeper starts and retires generations, and stands for them all before systemd and signals.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use jitllm_api::Upgraded;
use jitllm_clock::{awake_since, sleep};
use jitllm_gateway::{PagerLink, Sockets};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use super::generation::{Event, Events, Generation};
use super::link::Link;
use super::messages::{Failure, Notice, Order, Outcome, Terms};
use super::requests::{self, Asked};
use crate::daemon::signals::{ServerSignals, Signalled};
use crate::daemon::systemd;

const SHUTTING_DOWN: &str = "the server is shutting down; start it again instead";

pub struct Setup {
    pub terms: Terms,
    pub sockets: Sockets,
    pub pager: Arc<PagerLink>,
    pub drain: Duration,
}

enum Step {
    Describing,
    Starting(Generation),
    /// The successor serves, and the generation with this process id may still be accepting.
    Retiring(u32, Upgraded),
}

struct Attempt {
    step: Step,
    began: Instant,
    timeout: Duration,
    caller: UnboundedSender<Outcome>,
}

pub struct Keeper {
    program: PathBuf,
    terms: Terms,
    /// `None` once the server is stopping, so that its port closes.
    sockets: Option<Sockets>,
    pager: Arc<PagerLink>,
    /// The serving generation's `-drain`.
    drain: Duration,
    serving_pid: u32,
    /// The serving one, and those that still finish their requests.
    generations: Vec<Generation>,
    attempt: Option<Attempt>,
    /// A SIGHUP came during an upgrade, perhaps after the successor had read its configuration.
    owes_reload: bool,
    /// How the serving generation ended.
    end: Result<(), String>,
    event_sender: Events,
    events: UnboundedReceiver<(u32, Event)>,
    asked: UnboundedReceiver<Asked>,
    tasks: JoinSet<()>,
}

impl Keeper {
    /// Also returns the link for the first generation.
    pub fn new(setup: Setup) -> io::Result<(Self, Link<Notice, Order>)> {
        let (ours, theirs) = Link::pair();
        let (event_sender, events) = unbounded_channel();
        let (ask, asked) = unbounded_channel();
        let mut tasks = JoinSet::new();
        match requests::listen() {
            Ok(listener) => _ = tasks.spawn(requests::take(listener, ask)),
            Err(error) => tracing::warn!("cannot listen for upgrades: {error}; restart instead"),
        }
        let first = Generation::first(ours, event_sender.clone());
        let keeper = Self {
            program: jitllm_sys::process::program_path()?,
            terms: setup.terms,
            sockets: Some(setup.sockets),
            pager: setup.pager,
            drain: setup.drain,
            serving_pid: first.pid,
            generations: vec![first],
            attempt: None,
            owes_reload: false,
            end: Ok(()),
            event_sender,
            events,
            asked,
            tasks,
        };
        Ok((keeper, theirs))
    }

    /// Returns when all generations have ended.
    pub async fn run(mut self, mut signals: ServerSignals) -> anyhow::Result<()> {
        let watchdog = systemd::watchdog_pause();
        let mut pings = tokio::time::interval(watchdog.unwrap_or(Duration::from_secs(1)));
        while !self.generations.is_empty() {
            let rest = |one: &Attempt| one.timeout.saturating_sub(awake_since(one.began));
            let rest = self.attempt.as_ref().map(rest);
            tokio::select! {
                Some((pid, event)) = self.events.recv() => self.handle_event(pid, event),
                Some(asked) = self.asked.recv() => self.begin(asked),
                signalled = signals.next() => match signalled {
                    Signalled::Stop => self.stop(),
                    Signalled::Reload => self.owes_reload = true,
                },
                () = sleep(rest.unwrap_or_default()), if rest.is_some() => self.time_out(),
                _ = pings.tick(), if watchdog.is_some() => self.order(Order::Ping),
            }
            if self.attempt.is_none() && std::mem::take(&mut self.owes_reload) {
                self.order(Order::Reload);
            }
        }
        self.tasks.shutdown().await;
        self.pager.close().await;
        let pid = self.serving_pid;
        self.end
            .map_err(|how| anyhow!("the gateway, process {pid}, ended ({how}); start it again"))
    }

    /// To the serving generation.
    fn order(&self, order: Order) {
        let mut generations = self.generations.iter();
        if let Some(serving) = generations.find(|one| one.pid == self.serving_pid) {
            serving.order(order);
        }
    }

    fn begin(&mut self, Asked { request, caller }: Asked) {
        let refuse = |why| _ = caller.send(Err(Failure::new(why)));
        if self.sockets.is_none() {
            return refuse(SHUTTING_DOWN);
        } else if self.attempt.is_some() {
            return refuse("another upgrade is under way; wait for its end");
        }
        tracing::info!("upgrading to {}", self.program.display());
        self.order(Order::Describe);
        self.attempt = Some(Attempt {
            step: Step::Describing,
            began: Instant::now(),
            timeout: request.timeout(),
            caller,
        });
    }

    fn handle_event(&mut self, pid: u32, event: Event) {
        let is_serving = pid == self.serving_pid;
        let step = self.attempt.as_ref().map(|attempt| &attempt.step);
        let is_describing = is_serving && matches!(step, Some(Step::Describing));
        let is_successor = matches!(step, Some(Step::Starting(one)) if one.pid == pid);
        let is_retiring = matches!(step, Some(Step::Retiring(old, _)) if *old == pid);
        match event {
            Event::Notice(Notice::Alive) if is_serving => systemd::alive(),
            Event::Notice(Notice::Described(inheritance)) if is_describing => {
                self.start_successor(inheritance);
            }
            Event::Notice(Notice::Ready { upgraded, drain }) if is_successor => {
                self.drain = drain;
                self.promote(upgraded);
            }
            Event::Notice(Notice::Failed(failure)) if is_successor => self.fail(failure),
            Event::Notice(Notice::Retired) if is_retiring => self.succeed(),
            Event::Notice(_) => {}
            Event::Ended(end) if is_successor => {
                let program = self.program.display();
                let how = end.err().unwrap_or("exit status: 0".into());
                self.fail(Failure::new(format!(
                    "{program} ended ({how}) before it was healthy; see the server's log"
                )));
            }
            Event::Ended(end) => {
                self.generations.retain(|one| one.pid != pid);
                if is_retiring {
                    self.succeed();
                }
                if is_serving {
                    self.end = end;
                    // A second order to stop would cut the others' drain short.
                    if self.sockets.is_some() {
                        self.stop();
                    }
                } else if let Err(how) = end {
                    tracing::error!("the replaced gateway, process {pid}, ended ({how})");
                }
            }
        }
    }

    fn start_successor(&mut self, inheritance: Value) {
        let Some((attempt, sockets)) = self.attempt.as_mut().zip(self.sockets.as_ref()) else {
            return;
        };
        match Generation::start(&self.program, sockets, self.event_sender.clone()) {
            Ok(successor) => {
                let terms = self.terms.clone();
                successor.order(Order::Start { terms, inheritance });
                attempt.step = Step::Starting(successor);
            }
            Err(error) => self.fail(Failure::new(format!(
                "cannot run {}: {error}; install the new binary there",
                self.program.display()
            ))),
        }
    }

    fn promote(&mut self, upgraded: Upgraded) {
        let old_pid = self.serving_pid;
        let Some(attempt) = &mut self.attempt else {
            return;
        };
        let retiring = Step::Retiring(old_pid, upgraded);
        if let Step::Starting(successor) = std::mem::replace(&mut attempt.step, retiring) {
            successor.order(Order::Serve);
            self.order(Order::Retire);
            self.serving_pid = successor.pid;
            self.generations.push(successor);
        }
        if old_pid == std::process::id() {
            self.tasks.spawn(self.pager.clone().keep_running());
        }
    }

    fn time_out(&mut self) {
        let Some(Attempt { step, timeout, .. }) = &self.attempt else {
            return;
        };
        let what = match step {
            Step::Describing => "an earlier change to the server had not ended".into(),
            Step::Starting(_) => format!("{} was not healthy", self.program.display()),
            Step::Retiring(..) => return self.succeed(),
        };
        self.fail(Failure::new(format!(
            "{what} after {timeout:?}; see the server's log, or raise -timeout"
        )));
    }

    fn succeed(&mut self) {
        if let Some(Attempt { step, caller, .. }) = self.attempt.take()
            && let Step::Retiring(_, upgraded) = step
        {
            tracing::info!("{upgraded}");
            let _ = caller.send(Ok(upgraded));
        }
    }

    /// Ends the attempt, and kills a successor that does not serve yet.
    fn fail(&mut self, failure: Failure) {
        if let Some(Attempt { caller, .. }) = self.attempt.take() {
            self.order(Order::Resume);
            let failure = failure.prefixed("the upgrade failed, and the old server goes on");
            tracing::error!("{failure}");
            let _ = caller.send(Err(failure));
        }
    }

    fn stop(&mut self) {
        if let Some(Attempt { caller, .. }) = self.attempt.take() {
            let _ = caller.send(Err(Failure::new(SHUTTING_DOWN)));
        }
        self.sockets = None;
        systemd::draining(self.drain);
        for generation in &self.generations {
            generation.order(Order::Stop);
        }
    }
}
