//! Drives the queue with made-up reports and times, and checks its commands and events.

use std::time::{Duration, Instant};

use jitllm_devices::Role;
use jitllm_journal::Outcome;
use jitllm_proto::worker::{
    self, Counters, Finish, Report, Sampling, Submit, Token, command, event,
};
use tokio::sync::mpsc::Receiver;

use super::in_flight::{InFlight, PAUSE_BACKLOG};
use super::{CLIENT_STALL_LIMIT, Queue, QueueLimits, RequestKey};
use crate::error::{ApiError, ErrorCode};
use crate::model::crash_policy::STABLE_AFTER;
use crate::model::events::{Demand, Event, Job, JobPrompt};
use crate::observe::model_metrics::CrashReason;
use crate::request::Arrival;

const TIMEOUT: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(1);
const PROMPT: [u32; 3] = [7, 8, 9];
const FORK_POINTS: [u32; 2] = [1, 3];
const MAX_TOKENS: u32 = 1000;
const WORKER: u32 = 1;

struct Bench {
    queue: Queue,
    now: Instant,
    /// The worker can run sequences of this length.
    context: usize,
}

struct Client {
    key: RequestKey,
    events: Receiver<Event>,
    sequences: Vec<u64>,
}

#[derive(Debug, PartialEq)]
enum Sent {
    Submit(u64),
    Pause(u64),
    Resume(u64),
    Cancel(u64),
}

impl Client {
    fn sequence(&self) -> u64 {
        self.sequences[0]
    }

    fn read(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.events.try_recv().ok()).collect()
    }

    fn failure(&mut self) -> Option<ErrorCode> {
        match self.read().pop() {
            Some(Event::Failed(error)) => Some(error.code()),
            _ => None,
        }
    }
}

fn token(id: u32) -> event::Kind {
    event::Kind::Token(Token {
        id,
        ..Token::default()
    })
}

fn last_token() -> event::Kind {
    event::Kind::Token(Token {
        finish: Some(Finish::Length.into()),
        ..Token::default()
    })
}

impl Bench {
    fn new() -> Self {
        let limits = QueueLimits {
            places: 4,
            timeout: TIMEOUT,
        };
        // The clock only gives an origin, and the tests move time on by hand.
        let mut queue = Queue::new("tiny".into(), limits);
        queue.add_worker(WORKER, "worker-0", Role::Both);
        queue.worker_ready(WORKER, 4096, 1);
        Self {
            queue,
            now: Instant::now(),
            context: 4096,
        }
    }

    fn admit(&mut self, id: &str) -> Result<Client, ApiError> {
        let arrival = Arrival {
            at: self.now,
            ..Arrival::now(Some(id))
        };
        let (request, events) = InFlight::new(
            arrival,
            Demand {
                priority: 0,
                sequences: 1,
            },
        );
        Ok(Client {
            key: self.queue.admit(request)?,
            events,
            sequences: Vec::new(),
        })
    }

    fn submit_choices(&mut self, id: &str, choices: u32) -> Client {
        let mut client = self.admit(id).unwrap();
        let job = Job {
            prompts: vec![JobPrompt {
                tokens: PROMPT.to_vec(),
                fork_points: FORK_POINTS.to_vec(),
                max_tokens: MAX_TOKENS,
            }],
            choices,
            generates_text: true,
            tile_memory: None,
            submit: Submit {
                sampling: Some(Sampling::default()),
                ..Submit::default()
            },
            grammar_field: "tools",
        };
        self.queue.submit(client.key, job, self.now);
        client.sequences = self.queue.requests[&client.key].live_sequences().collect();
        client
    }

    fn submit(&mut self) -> Client {
        self.submit_choices("request", 1)
    }

    fn commands(&mut self) -> Vec<command::Kind> {
        let room_after = |tokens| {
            let room = self.context.checked_sub(tokens).filter(|room| *room > 0);
            room.ok_or_else(|| ApiError::new(ErrorCode::ContextLengthExceeded, ""))
        };
        self.queue.dispatch(room_after, self.now);
        std::mem::take(&mut self.queue.workers.get_mut(&WORKER).unwrap().commands)
    }

    fn dispatch(&mut self) -> Vec<Sent> {
        let summarize = |command| match command {
            command::Kind::Submit(submit) => Sent::Submit(submit.sequence),
            command::Kind::Pause(sequence) => Sent::Pause(sequence),
            command::Kind::Resume(sequence) => Sent::Resume(sequence),
            command::Kind::Cancel(sequence) => Sent::Cancel(sequence),
            other => panic!("the queue sent {other:?}"),
        };
        self.commands().into_iter().map(summarize).collect()
    }

    fn report(&mut self, sequence: u64, kind: event::Kind) {
        let events = vec![worker::Event {
            sequence,
            kind: Some(kind),
        }];
        self.queue.apply_report(
            WORKER,
            Report {
                events,
                ..Report::default()
            },
            self.now,
        );
    }

    fn report_counters(&mut self, counters: Counters) {
        self.queue.apply_report(
            WORKER,
            Report {
                counters: Some(counters),
                ..Report::default()
            },
            self.now,
        );
    }

    fn replace_worker(&mut self, reason: CrashReason) {
        self.queue.interrupt(WORKER, self.now);
        self.queue.count_crash(WORKER, reason, "ended", false);
        self.queue.worker_ready(WORKER, 4096, 1);
    }

    /// Returns what the next worker is sent.
    fn crash_because(&mut self, reason: CrashReason) -> Vec<Sent> {
        self.replace_worker(reason);
        self.dispatch()
    }

    fn crash(&mut self) -> Vec<Sent> {
        self.crash_because(CrashReason::Died)
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.queue.enforce_deadlines(true, |at| self.now - at);
    }
}

fn started_after(restored_tokens: u32) -> event::Kind {
    event::Kind::Started(jitllm_proto::worker::Started {
        restored_tokens,
        matched_tokens: restored_tokens,
    })
}

#[test]
fn a_full_queue_refuses_until_a_request_leaves() {
    let mut bench = Bench::new();
    let clients = ["a", "b", "c", "e"].map(|id| bench.admit(id).unwrap());
    let refusal = bench.admit("d").err().unwrap();
    assert_eq!(refusal.code(), ErrorCode::QueueFull);
    assert_eq!(bench.queue.outcomes.refused, 1);
    bench.queue.release(clients[0].key, Outcome::Cancelled);
    assert!(bench.admit("d").is_ok());
}

#[test]
fn the_retry_time_counts_the_prompts_and_the_replies_ahead() {
    let mut bench = Bench::new();
    let running = bench.submit();
    bench.submit();
    bench.report_counters(Counters {
        prefill_token_seconds: 2.0,
        decode_step_seconds: 0.5,
        ..Counters::default()
    });
    bench.report(running.sequence(), token(1));
    // One prompt of 3 tokens waits, one reply has 255 steps to go, and the other 256.
    assert_eq!(bench.queue.seconds_of_work_ahead(), 6 + 256);
}

#[test]
fn a_request_is_counted_once_and_its_sequences_are_cancelled() {
    let mut bench = Bench::new();
    let mut client = bench.submit_choices("doomed", 2);
    let mut other = bench.submit();
    bench.dispatch();
    assert_eq!(bench.queue.cancel("doomed", bench.now).len(), 1);
    // Its handle is dropped afterwards, and releases it again.
    assert!(bench.queue.release(client.key, Outcome::Failed).is_none());
    assert_eq!(bench.queue.outcomes.cancelled, 1);
    assert_eq!(bench.queue.outcomes.failed, 0);
    let cancels = [0, 1].map(|choice| Sent::Cancel(client.sequences[choice]));
    assert_eq!(bench.dispatch(), cancels);
    bench.report(client.sequence(), token(1));
    assert_eq!(client.failure(), Some(ErrorCode::Cancelled));
    assert_eq!(other.failure(), None);
}

#[test]
fn only_a_request_that_has_not_started_times_out() {
    let mut bench = Bench::new();
    let mut started = bench.submit();
    let mut queued = bench.submit();
    bench.report(started.sequence(), started_after(0));
    bench.wait(TIMEOUT);
    assert_eq!(queued.failure(), None);
    bench.wait(TICK);
    assert_eq!(queued.failure(), Some(ErrorCode::QueueTimeout));
    assert_eq!(started.failure(), None);
}

#[test]
fn waiting_for_a_load_is_no_time_in_the_queue_but_waiting_for_an_old_worker_is() {
    let mut bench = Bench::new();
    let mut client = bench.admit("early").unwrap();
    assert!(bench.queue.awaits_worker());
    bench.now += 2 * TIMEOUT;
    bench.queue.enforce_deadlines(false, |at| bench.now - at);
    assert_eq!(client.failure(), None);
    bench.queue.enforce_deadlines(true, |at| bench.now - at);
    assert_eq!(client.failure(), Some(ErrorCode::QueueTimeout));
}

#[test]
fn a_slow_reader_is_paused_and_resumed_and_a_stalled_one_is_dropped() {
    let mut bench = Bench::new();
    let mut client = bench.submit();
    let sequence = client.sequence();
    bench.dispatch();
    client.read();
    for _ in 1..PAUSE_BACKLOG {
        bench.report(sequence, token(1));
    }
    assert_eq!(bench.dispatch(), []);
    bench.report(sequence, token(1));
    assert_eq!(bench.dispatch(), [Sent::Pause(sequence)]);
    assert!(matches!(client.read().pop(), Some(Event::Paused { .. })));
    bench.queue.resume(client.key);
    assert_eq!(bench.dispatch(), [Sent::Resume(sequence)]);

    for _ in 0..PAUSE_BACKLOG {
        bench.report(sequence, token(1));
    }
    bench.wait(CLIENT_STALL_LIMIT);
    assert_eq!(bench.queue.len(), 1);
    bench.wait(TICK);
    assert_eq!(client.failure(), Some(ErrorCode::ClientStalled));
}

#[test]
fn a_prompt_starts_once_however_many_choices_it_has() {
    let mut bench = Bench::new();
    let mut client = bench.submit_choices("two", 2);
    bench.report(client.sequences[0], started_after(2));
    bench.report(client.sequences[1], started_after(0));
    let events = client.read();
    assert!(matches!(&events[..], [Event::Started(start)] if start.restored_tokens == 2));
}

#[test]
fn the_next_worker_gets_only_the_unfinished_choices_with_their_tokens() {
    let mut bench = Bench::new();
    let client = bench.submit_choices("three", 3);
    assert_eq!(bench.dispatch().len(), 3);
    bench.report(client.sequences[0], last_token());
    bench.report(client.sequences[1], token(41));
    bench.report(client.sequences[1], token(42));
    bench.queue.end_choice(client.key, 2);
    assert_eq!(bench.dispatch(), [Sent::Cancel(client.sequences[2])]);

    bench.replace_worker(CrashReason::Died);
    bench.context = 10;
    let commands = bench.commands();
    let [command::Kind::Submit(submit)] = &commands[..] else {
        panic!("the queue sent {commands:?}");
    };
    assert_eq!(submit.prompt, PROMPT);
    assert_eq!(submit.fork_points, FORK_POINTS);
    assert_eq!(submit.generated, [41, 42]);
    assert_eq!(submit.sampling.unwrap().choice, 1);
    assert_eq!(submit.max_tokens, 7);
}

#[test]
fn a_request_that_does_not_fit_the_next_worker_is_refused() {
    let mut bench = Bench::new();
    let mut client = bench.submit();
    bench.dispatch();
    bench.context = PROMPT.len();
    assert!(!bench.crash().contains(&Sent::Submit(client.sequence())));
    assert_eq!(client.failure(), Some(ErrorCode::ContextLengthExceeded));
}

#[test]
fn an_idle_worker_takes_over_only_what_it_has_room_for() {
    let needed = PROMPT.len() + MAX_TOKENS as usize;
    for (context, moves) in [(needed, true), (needed - 1, false), (PROMPT.len(), false)] {
        let mut bench = Bench::new();
        let mut clients = [bench.submit(), bench.submit()];
        bench.dispatch();
        bench.context = context;
        bench.queue.add_worker(WORKER + 1, "worker-1", Role::Both);
        bench.queue.worker_ready(WORKER + 1, context, 1);
        bench.dispatch();
        assert_eq!(bench.queue.load_of(WORKER + 1), usize::from(moves));
        assert!(clients.iter_mut().all(|own| own.failure().is_none()));
    }
}

#[test]
fn running_totals_carry_on_from_worker_to_worker() {
    let mut bench = Bench::new();
    let counters = Counters {
        decode_steps: 5,
        live: 1,
        ..Counters::default()
    };
    let mut client = bench.submit();
    bench.dispatch();
    for _ in 0..2 {
        bench.report_counters(counters);
        bench.report(client.sequence(), token(1));
        bench.crash();
    }
    let steps = client.read().into_iter().filter_map(|event| match event {
        Event::Tokens { step, .. } => Some(step.totals.decode_steps),
        _ => None,
    });
    assert!(steps.eq([5.0, 10.0]));
}

#[test]
fn a_request_that_crashes_workers_runs_alone_and_fails_and_the_others_go_on() {
    let mut bench = Bench::new();
    let mut innocent = bench.submit();
    let mut culprit = bench.submit();
    bench.dispatch();
    bench.report(culprit.sequence(), started_after(0));
    assert_eq!(bench.crash().len(), 2);
    // The one that had started is tried first, though it came second.
    assert_eq!(bench.crash(), [Sent::Submit(culprit.sequence())]);
    assert_eq!(bench.crash(), [Sent::Submit(culprit.sequence())]);
    assert_eq!(bench.crash(), [Sent::Submit(innocent.sequence())]);
    assert_eq!(culprit.failure(), Some(ErrorCode::EngineFailure));
    assert_eq!(innocent.failure(), None);
}

#[test]
fn a_token_clears_a_suspect_and_lets_the_others_run() {
    let mut bench = Bench::new();
    let suspect = bench.submit();
    bench.dispatch();
    bench.crash();
    bench.crash();
    let newcomer = bench.submit();
    assert_eq!(bench.dispatch(), []);
    bench.report(suspect.sequence(), token(1));
    assert_eq!(bench.dispatch(), [Sent::Submit(newcomer.sequence())]);
}

#[test]
fn a_suspect_that_leaves_lets_the_others_run() {
    let mut bench = Bench::new();
    let suspect = bench.submit();
    bench.dispatch();
    bench.crash();
    bench.crash();
    let newcomer = bench.submit();
    bench.dispatch();
    bench.queue.release(suspect.key, Outcome::Cancelled);
    let expected = [
        Sent::Cancel(suspect.sequence()),
        Sent::Submit(newcomer.sequence()),
    ];
    assert_eq!(bench.dispatch(), expected);
}

/// Each worker runs for `lifetime` and makes one token.
fn crashes_until_failure(lifetime: Duration, reason: CrashReason) -> Option<u32> {
    let mut bench = Bench::new();
    let mut client = bench.submit();
    bench.dispatch();
    (1..=20).find(|_| {
        bench.report(client.sequence(), token(1));
        bench.now += lifetime;
        bench.crash_because(reason);
        client.failure().is_some()
    })
}

#[test]
fn a_request_that_gets_a_token_further_each_time_still_fails() {
    assert_eq!(crashes_until_failure(TICK, CrashReason::Died), Some(8));
}

#[test]
fn crashes_that_are_far_apart_or_the_pagers_fail_no_request() {
    let long = STABLE_AFTER + TICK;
    assert_eq!(crashes_until_failure(long, CrashReason::Died), None);
    assert_eq!(crashes_until_failure(TICK, CrashReason::Pager), None);
}
