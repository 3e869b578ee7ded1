//! A client sends one request, reads at its own pace, and checks every token.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_gateway::parts::{
    Demand, ErrorCode, Event, InFlight, Job, JobPrompt, Queue, RequestKey,
};
use jitllm_gateway::{ApiError, Arrival, Key};
use jitllm_journal::Outcome;
use jitllm_proto::worker::Submit;
use jitllm_worker::parts::next_token;
use tokio::sync::mpsc::Receiver;

use crate::episode::World;

pub const LONGEST: usize = 512;
/// Far beyond any honest wait, and below the time after which the queue drops a silent reader.
const HUNG_AFTER: Duration = Duration::from_secs(500);

pub struct Client {
    key: RequestKey,
    events: Receiver<Event>,
    /// Until the model is loaded.
    job: Option<Job>,
    /// Each choice's tokens so far, and the length at which it must end.
    choices: Vec<(Vec<u32>, usize)>,
    heard_at: Instant,
    reads_from: Instant,
    /// The odds in each tick that it hangs up.
    patience: u32,
    was_interrupted: bool,
}

/// Prompts of one family share their start.
fn prompt(world: &mut World) -> Vec<u32> {
    let family = world.rng.u32(..3);
    let longest = if world.one_in(5) { 190 } else { 40 };
    let shared = (0..world.rng.u32(..longest)).map(|position| 1000 * family + position + 8);
    let own = (0..world.rng.u32(1..16)).map(|_| world.rng.u32(..3));
    shared.chain(own).collect()
}

impl Client {
    pub fn send(key: Arc<Key>, queue: &mut Queue, world: &mut World) -> Option<Self> {
        let is_slow = world.one_in(400);
        let max_tokens = if is_slow { 300 } else { world.rng.u32(1..20) };
        let [prompts, choices] = [(); 2].map(|()| if world.one_in(12) { 3 } else { 1 });
        let priority = if world.one_in(8) {
            world.rng.i32(-1..=1)
        } else {
            0
        };
        let prompts = (0..prompts).map(|_| {
            let tokens = prompt(world);
            JobPrompt {
                fork_points: (24..tokens.len() as u32).step_by(47).collect(),
                tokens,
                max_tokens,
            }
        });
        let job = Job {
            prompts: prompts.collect(),
            choices,
            generates_text: true,
            submit: Submit {
                priority,
                ..Submit::default()
            },
            grammar_field: "",
            tile_memory: None,
        };
        let each = job.prompts.iter().flat_map(|prompt| {
            let end = prompt.tokens.len() + max_tokens as usize;
            std::iter::repeat_n((prompt.tokens.clone(), end), choices as usize)
        });
        let choices = Vec::from_iter(each);
        let demand = Demand {
            priority,
            sequences: choices.len(),
        };
        let (request, events) = InFlight::new(Arrival::of(Some(key), world.now()), demand);
        let admitted = queue.admit(request);
        Some(Self {
            key: admitted
                .inspect_err(|error| count_error(error, world))
                .ok()?,
            events,
            job: Some(job),
            choices,
            heard_at: world.now(),
            reads_from: world.now() + Duration::from_secs(if is_slow { 8 } else { 0 }),
            patience: if world.one_in(8) { 20 } else { u32::MAX },
            was_interrupted: false,
        })
    }

    pub fn submit(&mut self, queue: &mut Queue, now: Instant) {
        if let Some(job) = self.job.take() {
            queue.submit(self.key, job, now);
        }
    }

    /// False once it has left.
    pub fn tick(&mut self, queue: &mut Queue, world: &mut World) -> bool {
        assert!(
            world.now() - self.heard_at < HUNG_AFTER,
            "request {} hangs",
            self.key
        );
        if world.one_in(self.patience) {
            queue.release(self.key, Outcome::Cancelled);
            world.tally.add("requests cancelled", 1);
            return false;
        }
        while world.now() >= self.reads_from
            && let Ok(event) = self.events.try_recv()
        {
            match event {
                Event::Tokens { tokens, .. } => {
                    self.heard_at = world.now();
                    for (choice, token) in tokens {
                        self.check_token(choice, token.id, token.finish.is_some());
                    }
                }
                Event::Paused { .. } => {
                    world.tally.add("readers paused", 1);
                    queue.resume(self.key);
                }
                Event::Interrupted => self.was_interrupted = true,
                Event::HandedOver(..) => world.tally.add("hand-overs", 1),
                Event::Preempted => world.tally.add("preemptions", 1),
                Event::Failed(error) => {
                    count_error(&error, world);
                    return false;
                }
                _ => {}
            }
        }
        if self.choices.iter().any(|(tokens, end)| tokens.len() < *end) {
            return true;
        }
        assert!(queue.release(self.key, Outcome::Completed).is_some());
        world.tally.add("requests completed", 1);
        world
            .tally
            .add("requests resumed", self.was_interrupted.into());
        false
    }

    fn check_token(&mut self, choice: u32, token: u32, is_last: bool) {
        let (tokens, end) = &mut self.choices[choice as usize];
        assert_eq!(
            token,
            next_token(tokens),
            "request {} got a wrong token",
            self.key
        );
        tokens.push(token);
        assert!(
            tokens.len() <= *end,
            "request {} goes on after its end",
            self.key
        );
        assert_eq!(is_last, tokens.len() == *end);
    }
}

fn count_error(error: &ApiError, world: &mut World) {
    let what = match error.code() {
        ErrorCode::QueueFull => "requests refused for a full queue",
        ErrorCode::QueueTimeout => "requests refused for their wait",
        _ if error.to_string().contains("keeps ending the workers") => {
            "requests blamed for crashes"
        }
        _ => panic!("a request failed: {error}"),
    };
    world.tally.add(what, 1);
}
