//! Where a request's time went: for its reply, the metrics and the log.

use std::time::Duration;

use jitllm_journal::{Outcome, Record, Timings};
use jitllm_proto::worker::Counters;

use super::{Generation, Marks};
use crate::model::Moment;

impl Generation {
    /// Takes note of a prompt that the worker has started on.
    pub(super) fn count_start(&mut self, prompt: usize, restored_tokens: usize) {
        let meters = &self.loaded.meters;
        let len = self.prompts[prompt].len() as u64;
        self.restored_tokens += restored_tokens;
        meters.prompt_tokens.increment(len);
        meters
            .queries
            .increment(if self.reuses_prefixes { len } else { 0 });
        meters.hits.increment(restored_tokens as u64);
        if prompt == 0 {
            let part = self.parts.take().map_or("prompt".into(), |parts| {
                parts.part_at(restored_tokens).to_string()
            });
            self.prefix_cache = Some(self.kinship.explain(
                restored_tokens,
                self.reuses_prefixes,
                part,
            ));
        }
    }

    pub(super) fn count_step(&mut self, moment: Moment) {
        if self.marks.first_token.is_none() {
            self.loaded.meters.ttft.record(moment.at - self.arrival.at);
            self.marks.first_token = Some(moment);
        } else if self.generated_tokens > 0 {
            self.loaded
                .meters
                .gap
                .record(moment.at - self.marks.last_token.at);
            self.longest_gap = self.longest_gap.max(moment.at - self.marks.last_token.at);
        }
        self.has_moved |= moment.device_blocks != self.marks.last_token.device_blocks;
        self.marks.last_token = moment;
    }

    pub fn timings(&self) -> Timings {
        let Marks {
            loaded,
            tokenized,
            started,
            first_token,
            last_token,
        } = self.marks;
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        let paging = Duration::from_secs_f64(
            (last_token.counters.paging_seconds - started.counters.paging_seconds).max(0.0),
        );
        // Each mark is rounded before subtracting, so that the stages add up.
        let [loaded, tokenized, started, first, last] = [
            loaded,
            tokenized,
            started.at,
            first_token.unwrap_or(last_token).at,
            last_token.at,
        ]
        .map(|mark| Duration::from_micros((mark - self.arrival.at).as_micros() as u64));
        let later_tokens = self.generated_tokens.saturating_sub(self.choices.len()) as f64;
        let at_first = self.marks.started.device_blocks;
        let device_blocks = last_token.device_blocks as usize;
        let moved = self.has_moved.then(|| {
            format!("blocks moved during this request: {at_first} were on a GPU at its start, and {device_blocks} at its end")
        });
        Timings {
            request_id: self.arrival.id.clone(),
            received_at: self.arrival.time,
            load_ms: ms(loaded),
            tokenize_ms: ms(tokenized - loaded),
            queued_ms: ms(started - tokenized),
            prefill_ms: ms(first - started),
            decode_ms: ms(last - first),
            ttft_ms: ms(first),
            total_ms: ms(last),
            queue_depth_on_entry: self.ticket.held_on_entry,
            waiting_on_entry: self.ticket.waiting_on_entry,
            restored_tokens: self.restored_tokens,
            prefix_cache: self.prefix_cache.clone(),
            decode_tokens_per_second: if last > first {
                later_tokens / (last - first).as_secs_f64()
            } else {
                0.0
            },
            device_layers: device_blocks,
            host_layers: self.loaded.model.spec.layers - device_blocks,
            bytes_per_token: self.loaded.model.bytes_per_token,
            client_stall_ms: ms(self.ticket.stalled),
            preemptions: self.preemptions,
            warnings: self.warnings.iter().cloned().chain(moved).collect(),
            paging_ms: ms(paging),
            revision: self.loaded.model.revision.clone(),
            template_hash: self.loaded.model.template_hash.clone(),
            worker_restarts: self.ticket.worker_restarts,
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let Marks {
            started,
            first_token,
            last_token,
            ..
        } = self.marks;
        let since = |then: Moment, total: fn(&Counters) -> f64| {
            (total(&last_token.counters) - total(&then.counters)).max(0.0)
        };
        let first = first_token.unwrap_or(last_token);
        let ms = |seconds: f64| (seconds * 1e6).round() / 1e3;
        self.arrival.trace.note(|record, _| {
            let timings = self.timings();
            let [kv_wait_ms, batch_wait_ms] = self
                .blocked
                .map(|seconds| ms(seconds).clamp(0.0, timings.queued_ms));
            *record = Record {
                outcome: if self.is_finished() {
                    Outcome::Completed
                } else {
                    record.outcome
                },
                generated_tokens: self.generated_tokens,
                choices: self.choices.len(),
                shares_prefix: self.kinship.closest.clone(),
                longest_gap_ms: ms(self.longest_gap.as_secs_f64()),
                batch_size: since(first, |totals| totals.decode_rows as f64)
                    / since(first, |totals| totals.decode_steps as f64).max(1.0),
                kv_usage: started.counters.kv_used_bytes as f64 / self.loaded.ready.kv_bytes as f64,
                interference_ms: ms(since(first, |totals| totals.interference_seconds)),
                other_model_ms: ms(since(started, |totals| totals.turn_seconds)),
                cpu_wait_ms: ms(since(started, |totals| totals.cpu_wait_seconds)),
                kv_wait_ms,
                batch_wait_ms,
                timings,
                ..std::mem::take(record)
            };
        });
    }
}
