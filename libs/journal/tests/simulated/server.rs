//! A server that batches: a queue, chunked prefill, and steps whose cost grows with their rows.

use std::collections::VecDeque;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use jitllm_journal::{Outcome, PrefixCache, Record, Timings};

use crate::traffic::{KEYS, Request, normal};

const MAX_BATCH: usize = 8;
const MAX_QUEUE: usize = 64;
const CHUNK_TOKENS: usize = 256;
const STEP_MS: f64 = 10.0;
const ROW_MS: f64 = 2.0;
const PROMPT_TOKEN_MS: f64 = 0.3;

pub fn time(seconds: f64) -> Timestamp {
    Timestamp::constant(1_800_000_000, 0) + SignedDuration::from_secs_f64(seconds)
}

struct Sequence {
    record: Record,
    arrived_ms: f64,
    prompt_left: usize,
    outputs: usize,
}

impl Sequence {
    fn of(request: &Request) -> Self {
        let restored = if request.is_reusable {
            request.shared
        } else {
            5
        };
        let cache = PrefixCache {
            ended: "diverged".into(),
            at_token: restored,
            part: "template".into(),
            repeated_tokens: request.shared.saturating_sub(restored),
        };
        let timings = Timings {
            received_at: time(request.at),
            upload_ms: request.upload_ms,
            restored_tokens: restored,
            prefix_cache: Some(cache),
            host_layers: 32,
            ..Timings::default()
        };
        Self {
            record: Record {
                model: request.model.into(),
                route: request.route.into(),
                key: Some(KEYS[request.key].into()),
                outcome: Outcome::Completed,
                timings,
                prompt_tokens: request.prompt,
                choices: 1,
                ..Record::default()
            },
            arrived_ms: 1e3 * request.at + request.upload_ms,
            prompt_left: request.prompt.saturating_sub(restored).max(1),
            outputs: request.outputs,
        }
    }

    fn finish(mut self) -> Record {
        let timings = &mut self.record.timings;
        timings.ttft_ms = timings.upload_ms + timings.queued_ms + timings.prefill_ms;
        timings.total_ms = timings.ttft_ms + timings.decode_ms;
        self.record.batch_size /= self.outputs as f64;
        self.record
    }

    fn refuse(mut self) -> Record {
        self.record.outcome = Outcome::Refused;
        self.record.code = Some("queue_full".into());
        self.record
    }
}

/// The log as it stands after `seconds`. Requests that have not ended by then are not in it.
pub fn serve(requests: &[Request], seconds: f64, rng: &mut Rng) -> Vec<Record> {
    serve_stretched(requests, seconds, rng, |_| (1.0, 0.0))
}

/// Given the time, `stretch` returns a factor for the next step, and the milliseconds of a pause in it.
pub fn serve_stretched(
    requests: &[Request],
    seconds: f64,
    rng: &mut Rng,
    stretch: impl Fn(f64) -> (f64, f64),
) -> Vec<Record> {
    let mut coming: Vec<_> = requests.iter().map(Sequence::of).collect();
    coming.sort_by(|a, b| b.arrived_ms.total_cmp(&a.arrived_ms));
    let mut queue = VecDeque::new();
    let mut running: Vec<Sequence> = Vec::new();
    let mut log = Vec::new();
    let mut now_ms = 0.0;
    // The machine's speed wanders by about a tenth, over minutes.
    let mut drift = 0.0;
    let mut drifted_ms = 0.0;
    while now_ms < 1e3 * seconds {
        while let Some(sequence) = coming.pop_if(|next| next.arrived_ms <= now_ms) {
            match queue.len() < MAX_QUEUE {
                true => queue.push_back(sequence),
                false => log.push(sequence.refuse()),
            }
        }
        while let Some(mut sequence) = queue.pop_front_if(|_| running.len() < MAX_BATCH) {
            sequence.record.timings.queued_ms = now_ms - sequence.arrived_ms;
            running.push(sequence);
        }
        if running.is_empty() {
            now_ms = coming.last().map_or(f64::INFINITY, |next| next.arrived_ms);
            continue;
        }
        while drifted_ms < now_ms {
            drift = 0.95 * drift + 0.02 * normal(rng);
            drifted_ms += 10_000.0;
        }
        let (factor, pause_ms) = stretch(now_ms);
        let slowness = factor * (1.0 + drift) * (0.9 + 0.2 * rng.f64());
        now_ms += step(&mut running, slowness, pause_ms);
        let ended = running.extract_if(.., |one| one.record.generated_tokens == one.outputs);
        log.extend(ended.map(Sequence::finish));
    }
    log
}

/// Returns its milliseconds.
fn step(running: &mut [Sequence], slowness: f64, pause_ms: f64) -> f64 {
    let waiting: usize = running.iter().map(|one| one.prompt_left).sum();
    let rows = running.iter().filter(|one| one.prompt_left == 0).count();
    let mut room = waiting.min(CHUNK_TOKENS);
    let prefill_ms = slowness * PROMPT_TOKEN_MS * room as f64;
    let step_ms = pause_ms + prefill_ms + slowness * (STEP_MS + ROW_MS * rows as f64);
    for sequence in running {
        let record = &mut sequence.record;
        if sequence.prompt_left == 0 {
            record.timings.decode_ms += step_ms;
            record.interference_ms += prefill_ms;
            record.batch_size += rows as f64;
        } else {
            let taken = room.min(sequence.prompt_left);
            room -= taken;
            sequence.prompt_left -= taken;
            record.timings.prefill_ms += step_ms;
        }
        record.generated_tokens += usize::from(sequence.prompt_left == 0);
    }
    step_ms
}
