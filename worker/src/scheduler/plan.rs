//! Plans a step: one token for each sequence that decodes, and chunks of prompts beside them.

use jitllm_model::{Batch, SampleRequest};

use super::Scheduler;
use super::event::EventKind;
use super::fair_step::Portion;
use super::sequence::Sequence;
use crate::cache::BlockStore;

/// However tight the target, prompts advance by this many tokens a step. Beside a decode they are
/// nearly free.
const MIN_CHUNK: usize = 4;

/// The next `len` tokens of one running sequence.
#[derive(Clone, Copy)]
pub struct ScheduledSeq {
    pub id: u64,
    pub(super) index: usize,
    pub(super) len: usize,
}

/// It is valid until a sequence is added to the running ones or taken from before its own.
#[derive(Default)]
pub struct StepPlan {
    /// In order of rank.
    pub sequences: Vec<ScheduledSeq>,
    /// In passes of one token through the weights.
    pub decode_work: f64,
    pub prefill_work: f64,
    /// The sequences that decode, and their tokens without any drafts.
    pub decode_rows: usize,
    pub decode_tokens: usize,
    /// Why some sequence is left waiting.
    pub is_kv_full: bool,
    pub is_batch_full: bool,
}

impl StepPlan {
    pub fn of_one(sequence: ScheduledSeq) -> Self {
        Self {
            sequences: vec![sequence],
            ..Self::default()
        }
    }
}

/// An amount of prompt processing.
#[derive(Clone, Copy, Default)]
pub(super) struct Prefill {
    pub tokens: usize,
    pub work: f64,
    /// Streams are running, so whole tiles are left to be spread between steps.
    is_beside_streams: bool,
}

impl Scheduler {
    /// `allowance` gives the prompt work that may run beside so much decoding.
    pub fn schedule(
        &mut self,
        store: &mut impl BlockStore,
        allowance: impl FnOnce(f64) -> f64,
    ) -> StepPlan {
        for sequence in &mut self.running {
            sequence.draft.clear();
        }
        self.update_shares();
        self.reserve_for_running(store);
        self.admit_waiting(store);
        self.receive_parcels(store);
        self.restore_from_disk(store);

        let mut ready = self.ready_sequences();
        if !self.shares.is_contested() {
            // Sequences that were resumed can make the batch wider than admission did.
            ready.truncate(self.limits.max_batch);
        }
        let decodes = ready.iter().filter(|scheduled| scheduled.len > 0);
        let decodes = decodes.take(self.limits.max_batch);
        let decode_work: f64 = decodes.map(|own| self.decode_work_of(*own)).sum();
        let is_beside_streams = decode_work > 0.0;
        let budget = Prefill {
            tokens: self.limits.chunk_tokens,
            work: match is_beside_streams {
                true => allowance(decode_work),
                false => f64::INFINITY,
            },
            is_beside_streams,
        };
        let portions = if self.shares.is_contested() {
            self.divide_step(ready, budget)
        } else {
            let (decodes, prompts) = ready.into_iter().partition(|scheduled| scheduled.len > 0);
            vec![Portion {
                decodes,
                prompts,
                prompt_work: budget.work,
            }]
        };
        let mut plan = self.fill_step(portions, budget);
        plan.sequences
            .sort_unstable_by_key(|scheduled| scheduled.index);
        self.announce_starts(&plan);

        let some_wait = self
            .ready_to_start()
            .any(|sequence| sequence.leader.is_none());
        plan.is_batch_full = some_wait && self.room_in_batch() == 0;
        plan.is_kv_full = some_wait && !plan.is_batch_full;
        plan
    }

    /// The first chunk that steps leave out while streams run, and its position.
    pub fn spread_chunk(&self) -> Option<(StepPlan, usize)> {
        self.running
            .iter()
            .enumerate()
            .find_map(|(index, sequence)| {
                let (id, len) = (sequence.id(), self.limits.tiles.spreadable(sequence)?);
                let is_ready = !sequence.is_paused
                    && !sequence.is_restoring
                    && sequence.computed + len <= self.cache.reserved_tokens(id);
                is_ready.then(|| {
                    (
                        StepPlan::of_one(ScheduledSeq { id, index, len }),
                        sequence.computed,
                    )
                })
            })
    }

    /// The plan's tokens, for the model to run.
    pub fn batch(&self, plan: &StepPlan) -> Batch<'_> {
        let mut batch = Batch::default();
        for &ScheduledSeq { id, index, len } in &plan.sequences {
            let sequence = &self.running[index];
            let tokens = &sequence.request.tokens[sequence.computed..];
            let own = [&tokens[..len], &sequence.draft].concat();
            let rows = batch.push(&own, sequence.computed, self.cache.tables(id));
            self.limits
                .tiles
                .add_to_batch(&sequence.request, rows.clone(), &mut batch);
            if let Some(start) = sequence.request.second_text {
                batch
                    .second_texts
                    .push(rows.start + start.saturating_sub(sequence.computed)..rows.end);
            }
            let plain = SampleRequest {
                params: sequence.request.params,
                ..SampleRequest::GREEDY
            };
            for (row, next) in rows
                .clone()
                .zip(&tokens[1..][..sequence.scored_tokens(len)])
            {
                batch.request(
                    row,
                    SampleRequest {
                        given: Some(Batch::vocabulary_id(*next)),
                        ..plain
                    },
                );
            }
            let logits = sequence.request.logits.as_ref();
            let processor = logits.map(|logits| logits.processor());
            for (row, position) in
                (rows.end - sequence.samples(len)..rows.end).zip(sequence.len()..)
            {
                batch.request(
                    row,
                    SampleRequest {
                        position,
                        processor,
                        ..plain
                    },
                );
            }
        }
        batch
    }

    /// The sequences that could run. Those that are still in their prompts have no tokens yet.
    fn ready_sequences(&self) -> Vec<ScheduledSeq> {
        let mut ready = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            let id = sequence.id();
            if sequence.is_paused || sequence.is_restoring {
                continue;
            } else if !sequence.is_decoding() {
                ready.push(ScheduledSeq { id, index, len: 0 });
            } else if self.cache.reserved_tokens(id) >= sequence.len() {
                let len = sequence.remaining();
                ready.push(ScheduledSeq { id, index, len });
            }
        }
        ready
    }

    fn decode_work_of(&self, scheduled: ScheduledSeq) -> f64 {
        let position = self.running[scheduled.index].computed;
        scheduled.len as f64 * self.limits.token_work(position)
    }

    fn fill_step(&self, portions: Vec<Portion>, mut budget: Prefill) -> StepPlan {
        let mut plan = StepPlan::default();
        for &scheduled in portions.iter().flat_map(|portion| &portion.decodes) {
            if plan.decode_tokens + scheduled.len <= self.limits.step_tokens {
                plan.sequences.push(scheduled);
                plan.decode_work += self.decode_work_of(scheduled);
                plan.decode_rows += 1;
                plan.decode_tokens += scheduled.len;
            }
        }
        budget.tokens = budget
            .tokens
            .min(self.limits.step_tokens - plan.decode_tokens);
        for mut portion in portions {
            if portion.prompt_work == 0.0 && self.shares.is_contested() {
                continue;
            }
            budget.work = portion.prompt_work;
            let prompts = &mut portion.prompts;
            prompts.sort_by_key(|prompt| self.running[prompt.index].urgency);
            prompts.truncate(self.limits.max_batch - plan.sequences.len());
            let spent = self.schedule_prompts(prompts, budget);
            budget.tokens -= spent.tokens;
            plan.prefill_work += spent.work;
            prompts.retain(|prompt| prompt.len > 0);
            plan.sequences.append(prompts);
        }
        plan
    }

    /// The shortest goes first, so that no prompt waits out a longer one. But the oldest has a
    /// quarter before that, so that none starves. Returns what was handed out.
    fn schedule_prompts(&self, prompts: &mut [ScheduledSeq], budget: Prefill) -> Prefill {
        let mut spent = Prefill::default();
        if let Some(oldest) = prompts.iter_mut().min_by_key(|prompt| prompt.id) {
            let (_, is_whole) = self.chunk_limit(oldest);
            let tokens = if is_whole {
                budget.tokens
            } else {
                budget.tokens.div_ceil(4)
            };
            self.extend_chunk(
                oldest,
                Prefill {
                    tokens,
                    work: budget.work / 4.0,
                    ..budget
                },
                1,
                &mut spent,
            );
        }
        for prompt in prompts {
            self.extend_chunk(prompt, budget, MIN_CHUNK, &mut spent);
        }
        spent
    }

    /// Where a prompt's chunk must end at the latest, and whether it must reach there.
    fn chunk_limit(&self, prompt: &ScheduledSeq) -> (usize, bool) {
        let (end, is_whole) = self.limits.tiles.chunk_limit(&self.running[prompt.index]);
        (end, is_whole || self.limits.whole_prompts)
    }

    /// How many of a prompt's tokens could be in this step, if it were long enough.
    pub(super) fn runnable_tokens(&self, prompt: &ScheduledSeq, budget: Prefill) -> usize {
        let sequence = &self.running[prompt.index];
        let (end, is_whole) = self.chunk_limit(prompt);
        let reserved = self.cache.reserved_tokens(prompt.id);
        let is_spread =
            budget.is_beside_streams && self.limits.tiles.spreadable(sequence).is_some();
        if is_spread || is_whole && end > reserved {
            return 0;
        }
        end.min(reserved).saturating_sub(sequence.computed)
    }

    /// Adds tokens while `spent` is within the budget. The step's first `least` may exceed its
    /// work.
    fn extend_chunk(
        &self,
        prompt: &mut ScheduledSeq,
        budget: Prefill,
        least: usize,
        spent: &mut Prefill,
    ) {
        let sequence = &self.running[prompt.index];
        let (_, is_whole) = self.chunk_limit(prompt);
        let runnable = self.runnable_tokens(prompt, budget);
        if is_whole && spent.tokens + runnable > budget.tokens + prompt.len {
            return;
        }
        let end = sequence.computed + runnable;
        while sequence.computed + prompt.len < end && spent.tokens < budget.tokens {
            let work = self.limits.token_work(sequence.computed + prompt.len);
            if spent.work + work > budget.work && spent.tokens >= least && !is_whole {
                break;
            }
            prompt.len += 1;
            spent.tokens += 1;
            spent.work += work;
        }
    }

    fn announce_starts(&mut self, plan: &StepPlan) {
        let running = self.running.iter().enumerate();
        let rules = self.limits.tiles;
        let is_at_tile = |own: &Sequence| {
            rules.awaited(own).is_some() || rules.spreadable(own).is_some() && !own.is_restoring
        };
        let encoding = running
            .filter(|(_, own)| is_at_tile(own))
            .map(|(index, _)| index);
        let scheduled = plan.sequences.iter().map(|scheduled| scheduled.index);
        for index in scheduled.chain(encoding).collect::<Vec<_>>() {
            let sequence = &mut self.running[index];
            if !std::mem::replace(&mut sequence.has_started, true) {
                if !sequence.was_handed_over {
                    self.totals.tokens_restored += sequence.computed as u64;
                }
                let kind = EventKind::Started {
                    restored: sequence.computed,
                    matched: sequence.matched,
                };
                self.emit(self.running[index].id(), kind);
            }
        }
    }
}
