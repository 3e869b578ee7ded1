//! Works out where a request's time went, for its reply, the metrics and the log.

use std::time::{Duration, Instant};

use jitllm_journal::{Outcome, Record, Timings};
use jitllm_proto::worker::Token;

use super::{Generation, StageTimes};
use crate::model::events::{PromptStart, StepInfo};

impl Generation {
    /// Takes note of a prompt that the worker has started on.
    pub(super) fn count_start(&mut self, start: PromptStart) {
        let PromptStart {
            prompt,
            restored_tokens,
            matched_tokens,
            ..
        } = start;
        let metrics = &self.loaded.metrics;
        let len = self.prompts[prompt].len() as u64;
        self.spending.note_started(len as usize);
        self.restored_tokens += restored_tokens;
        metrics.prompt_tokens.increment(len);
        if self.reuses_prefixes {
            metrics.prefix_queries.increment(len);
        }
        metrics.prefix_hits.increment(restored_tokens as u64);
        if prompt == 0 {
            let part = self.parts.take().map_or("prompt".into(), |parts| {
                parts.part_at(restored_tokens).to_string()
            });
            self.prefix_cache = Some(self.overlap.explain(
                restored_tokens,
                matched_tokens,
                self.reuses_prefixes,
                part,
            ));
        }
    }

    pub(super) fn count_step(&mut self, step: StepInfo, tokens: &[(u32, Token)]) {
        if self.times.first_token.is_none() {
            self.loaded.metrics.ttft.record(step.at - self.arrival.at);
            self.times.first_token = Some(step);
        } else if self.generated_tokens > 0 {
            let gap = step.at - self.times.last_token.at;
            // Tokens that come together share the gap, as they would if they came evenly.
            let groups = tokens.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
            let group = groups.max().unwrap_or(1);
            self.loaded
                .metrics
                .itl
                .record_many(gap / group as u32, group);
            self.longest_gap = self.longest_gap.max(gap);
        }
        let place = |step: StepInfo| (step.device_layers, step.host_expert_layers);
        self.has_moved |= place(step) != place(self.times.last_token);
        self.times.last_token = step;
    }

    pub fn timings(&self) -> Timings {
        let StageTimes {
            loaded,
            tokenized,
            started,
            first_token,
            last_token,
        } = self.times;
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        let paging =
            Duration::from_secs_f64(last_token.totals.since(started.totals).paging_seconds);
        // Each time is rounded before subtracting, so that the stages add up.
        let since_arrival =
            |at: Instant| Duration::from_micros((at - self.arrival.at).as_micros() as u64);
        let loaded = since_arrival(loaded);
        let tokenized = since_arrival(tokenized);
        let started = since_arrival(started.at);
        let first = since_arrival(first_token.unwrap_or(last_token).at);
        let last = since_arrival(last_token.at);
        let image = Duration::from_micros((self.handle.image_seconds * 1e6).ceil() as u64);
        let image = image.min(first - started);
        let later_tokens = self.generated_tokens.saturating_sub(self.choices.len()) as f64;
        let at_first = self.times.started.device_layers;
        let device_layers = last_token.device_layers as usize;
        let moved = self.has_moved.then(|| {
            let experts = match (
                self.times.started.host_expert_layers,
                last_token.host_expert_layers,
            ) {
                (0, 0) => String::new(),
                (first, last) => {
                    format!(", of which {first} and then {last} had their experts on the host")
                }
            };
            format!(
                "blocks moved during this request: {at_first} were on a GPU at its start, and \
                 {device_layers} at its end{experts}"
            )
        });
        let hand_over = self.handle.hand_over.as_ref();
        let cut_short = hand_over
            .filter(|done| done.missing_tokens > 1)
            .map(|done| {
                format!(
                    "the decode worker computed {} tokens of the prompt that were not handed over, \
                 since memory was short or the prefill worker failed; if that is frequent, see the \
                 server's log, or raise -host-mem and -kv-mem",
                    done.missing_tokens
                )
            });
        Timings {
            request_id: self.arrival.id.clone(),
            received_at: self.arrival.time,
            upload_ms: ms(self.arrival.upload),
            load_ms: ms(loaded.saturating_sub(self.arrival.upload)),
            tokenize_ms: ms(tokenized - loaded),
            queued_ms: ms(started - tokenized),
            image_ms: ms(image),
            prefill_ms: ms(first - started - image),
            decode_ms: ms(last - first),
            ttft_ms: ms(first),
            total_ms: ms(last),
            queue_depth_on_entry: self.handle.in_flight_on_entry,
            waiting_on_entry: self.handle.waiting_on_entry,
            image_tokens: self.tiles.iter().map(|tile| tile.tokens.len()).sum(),
            restored_tokens: self.restored_tokens,
            prefix_cache: self.prefix_cache.clone(),
            decode_tokens_per_second: if last > first {
                later_tokens / (last - first).as_secs_f64()
            } else {
                0.0
            },
            device_layers,
            host_layers: self.loaded.model.spec.layers.len() - device_layers,
            host_expert_layers: last_token.host_expert_layers as usize,
            bytes_per_token: self.loaded.model.bytes_per_token,
            client_stall_ms: ms(self.handle.stalled),
            preemptions: self.preemptions,
            drafted_tokens: self.drafted_tokens,
            accepted_tokens: self.accepted_tokens,
            warnings: self
                .warnings
                .iter()
                .cloned()
                .chain(moved)
                .chain(cut_short)
                .collect(),
            paging_ms: ms(paging),
            revision: self.loaded.model.revision.clone(),
            template_hash: self.loaded.model.template_hash.clone(),
            worker_restarts: self.handle.worker_restarts,
            worker: self.handle.worker.as_deref().map(str::to_owned),
            prefill_worker: hand_over.map(|done| done.prefill_worker.to_string()),
            handover_ms: hand_over.map_or(0.0, |done| ms(done.time)),
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let StageTimes {
            started,
            first_token,
            last_token,
            ..
        } = self.times;
        let overall = last_token.totals.since(started.totals);
        let decoding = last_token
            .totals
            .since(first_token.unwrap_or(last_token).totals);
        let ms = |seconds: f64| (seconds * 1e6).round() / 1e3;
        self.arrival.trace.note(|record, _| {
            let timings = self.timings();
            let kv_wait_ms = ms(started.totals.kv_full_seconds).clamp(0.0, timings.queued_ms);
            let batch_wait_ms = ms(started.totals.batch_full_seconds).clamp(0.0, timings.queued_ms);
            *record = Record {
                outcome: if self.is_finished() {
                    Outcome::Completed
                } else {
                    record.outcome
                },
                generated_tokens: self.generated_tokens,
                choices: self.choices.len(),
                shares_prefix: self.overlap.closest.clone(),
                longest_gap_ms: ms(self.longest_gap.as_secs_f64()),
                batch_size: decoding.decode_rows / decoding.decode_steps.max(1.0),
                kv_usage: started.kv_usage,
                interference_ms: ms(decoding.interference_seconds),
                other_model_ms: ms(overall.turn_seconds),
                cpu_wait_ms: ms(overall.cpu_wait_seconds),
                kv_wait_ms,
                batch_wait_ms,
                timings,
                ..std::mem::take(record)
            };
        });
    }
}
