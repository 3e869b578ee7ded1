//! Turns a worker's reports into the events of its requests.

use std::time::Instant;

use jitllm_proto::worker::{Counters, Failure, LayerPlacement, Report, Scores, event};

use super::held::{EVENT_BACKLOG, Stage};
use super::queue::Queue;
use super::{Event, Moment, Outcome};
use crate::ApiError;
use crate::error::unenforceable;

impl Queue {
    /// The counters, with the clocks running on from worker to worker.
    pub(super) fn totals(&self) -> Counters {
        let now = self.counters;
        let earlier = self.earlier;
        Counters {
            paging_seconds: now.paging_seconds + earlier.paging_seconds,
            decode_steps: now.decode_steps + earlier.decode_steps,
            decode_rows: now.decode_rows + earlier.decode_rows,
            interference_seconds: now.interference_seconds + earlier.interference_seconds,
            turn_seconds: now.turn_seconds + earlier.turn_seconds,
            cpu_wait_seconds: now.cpu_wait_seconds + earlier.cpu_wait_seconds,
            kv_full_seconds: now.kv_full_seconds + earlier.kv_full_seconds,
            batch_full_seconds: now.batch_full_seconds + earlier.batch_full_seconds,
            ..now
        }
    }

    pub fn end_worker(&mut self) {
        self.earlier = self.totals();
        self.counters = Counters::default();
        self.has_met_damage = false;
    }

    pub fn route(&mut self, report: Report) {
        let counters = report.counters.unwrap_or(self.counters);
        self.meters.step(
            &std::mem::replace(&mut self.counters, counters),
            &counters,
            &report.busy,
        );
        report.blocks.iter().for_each(|blocks| {
            self.source
                .observer
                .placement(&self.source.id, &blocks.into())
        });
        report
            .blocks
            .into_iter()
            .for_each(|blocks| self.blocks = blocks);
        let device_blocks = self.blocks.devices.iter().map(|device| device.blocks).sum();
        let counters = self.totals();
        let moment = Moment {
            at: Instant::now(),
            counters,
            device_blocks,
        };
        let mut with_tokens = Vec::new();
        for event in report.events {
            let Some(&(key, choice)) = self.sequences.get(&event.sequence) else {
                continue;
            };
            let (Some(held), Some(kind)) = (self.held.get_mut(&key), event.kind) else {
                continue;
            };
            match kind {
                event::Kind::Started(restored) => {
                    if !held.has_started() {
                        held.stage = Stage::Prefill;
                        held.prefilled_tokens = restored as usize;
                    }
                    let prompt =
                        choice as usize * held.prompts_started.len() / held.sequences.len();
                    if !std::mem::replace(&mut held.prompts_started[prompt], true) {
                        let blocked = [
                            counters.kv_full_seconds - held.counters.kv_full_seconds,
                            counters.batch_full_seconds - held.counters.batch_full_seconds,
                        ];
                        held.tell(Event::Started {
                            moment,
                            prompt,
                            restored_tokens: restored as usize,
                            blocked,
                        });
                    }
                }
                event::Kind::Scored(Scores { position, tokens }) => {
                    let scores = held.scores.entry(choice).or_default();
                    scores.truncate(position as usize - 1);
                    scores.extend(tokens);
                }
                event::Kind::Refused(why) => {
                    let error =
                        unenforceable(held.job.as_ref().map_or("", |job| job.grammar_field), &why);
                    self.fail(key, Outcome::Refused, error);
                }
                event::Kind::Unreadable(why) => {
                    tracing::error!("{why}");
                    self.has_met_damage = true;
                    self.fail(key, Outcome::Failed, ApiError::engine(why));
                }
                event::Kind::Prefilled(tokens) if held.generated_tokens == 0 => {
                    held.stage = Stage::Prefill;
                    held.prefilled_tokens = tokens as usize;
                }
                event::Kind::Prefilled(_) => {}
                event::Kind::Token(token) => {
                    held.stage = Stage::Decode;
                    held.prefilled_tokens = held.prompt_tokens;
                    held.generated_tokens = held.generated_tokens + 1;
                    held.suspicion.barren = 0;
                    held.generated[choice as usize].push(token.id);
                    if let Some(tokens) = held.scores.remove(&choice) {
                        held.tell(Event::Scored { choice, tokens });
                    }
                    if token.finish.is_some() {
                        held.sequences[choice as usize] = None;
                        self.sequences.remove(&event.sequence);
                    }
                    with_tokens.extend(held.fresh.is_empty().then_some(key));
                    held.fresh.push((choice, token));
                }
                event::Kind::Preempted(_) => {
                    held.stage = Stage::Preempted;
                    held.tell(Event::Preempted);
                }
                event::Kind::Failed(failure) => self.fail(
                    key,
                    Outcome::Failed,
                    explain(&self.source.id, &self.blocks, failure),
                ),
            }
        }
        with_tokens
            .into_iter()
            .for_each(|key| self.deliver(key, moment));
    }

    fn deliver(&mut self, key: u64, moment: Moment) {
        let Some(held) = self.held.get_mut(&key) else {
            return;
        };
        // Stop short of a full channel, where a token would be lost without a word.
        if held.backlog() > EVENT_BACKLOG - 1024 {
            return self.drop_reader(key);
        }
        held.delivered_at = moment.at;
        let tokens = std::mem::take(&mut held.fresh);
        held.tell(Event::Tokens { moment, tokens });
        if held.should_pause() {
            held.paused = true;
            self.is_dispatched = false;
            held.tell(Event::Paused { at: moment.at });
        }
    }
}

fn explain(id: &str, blocks: &LayerPlacement, failure: i32) -> ApiError {
    match Failure::try_from(failure) {
        Ok(Failure::NoMemory) => ApiError::no_memory(format!(
            "other models hold the memory that this request needs for its KV in {id}; raise -host-mem, or shorten it"
        )),
        Ok(Failure::NoDevice) => {
            ApiError::no_device(format!("{id} has -require-gpu, but {}", blocks.note()))
        }
        _ => ApiError::engine(format!(
            "{id} computed logits that are NaN or infinite; check its source, and convert it again"
        )),
    }
}
