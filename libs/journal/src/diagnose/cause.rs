//! Tells the cause of a slowdown from its symptoms.
//!
//! One cause usually makes several signals worse. Longer prompts also fill the KV cache and the
//! queue, for example. So the causes are tried in a fixed order, each before those that it can
//! bring about, and the first that fits is the answer.

use std::collections::BTreeMap;

use super::signals::Signal::{self, *};
use super::signals::{Window, is_invalid, waited_ms};
use crate::code::{CACHE_OFF, CONTEXT_LENGTH_EXCEEDED, NO_CHECKPOINT, TEMPLATE_CHANGE};
use crate::record::{Change, Outcome, Record};

const DRAFT_FLAGS: [&str; 3] = ["-speculate", "-draft", "-draft-tokens"];

/// A latency that has risen, or `errors`.
pub struct Symptom {
    pub name: &'static str,
    /// How many times as high it is as in the baseline.
    pub factor: f64,
}

pub struct Verdict {
    pub cause: &'static str,
    /// The signals of that cause which have become worse.
    pub signals: Vec<Signal>,
    pub advice: String,
}

/// Errors come first, then TTFT and ITL by how much they rose, and end-to-end latency last.
pub fn symptoms(before: Window, after: Window) -> Vec<Symptom> {
    let symptom = |name, rise: Option<f64>| rise.map(|factor| Symptom { name, factor });
    let mut found = Vec::new();
    found.extend(symptom("ttft", after.ttft().rise_from(&before.ttft(), 2.0)));
    found.extend(symptom("itl", after.itl().rise_from(&before.itl(), 0.2)));
    found.sort_by(|a, b| b.factor.total_cmp(&a.factor));
    found.extend(symptom("e2e", after.e2e().rise_from(&before.e2e(), 5.0)));

    let worse = |signal| after.is_worse_than(before, signal);
    let has_errors = worse(Failures) || worse(RefusedAsBusy) || worse(RefusedAsInvalid);
    if has_errors || found.is_empty() && (worse(Abandoned) || worse(Restarts)) {
        found.insert(
            0,
            Symptom {
                name: "errors",
                factor: f64::INFINITY,
            },
        );
    }
    found
}

/// Finds the cause of `symptoms`, of which there must be at least one.
pub fn find(before: Window, after: Window, symptoms: &[Symptom], changes: &[Change]) -> Verdict {
    let comparison = Comparison { before, after };
    let itl_rose = symptoms.iter().any(|symptom| symptom.name == "itl");
    comparison
        .errors()
        .or_else(|| comparison.waits())
        .or_else(|| comparison.more_work(itl_rose, changes))
        .or_else(|| comparison.fewer_drafts(itl_rose, changes))
        .or_else(|| comparison.overload(itl_rose))
        .unwrap_or_else(|| Verdict {
            cause: "unknown",
            signals: Vec::new(),
            advice: "No signal accounts for it. Look at what changed then, here and on the \
                     machine, or try another -split."
                .into(),
        })
}

struct Comparison<'a> {
    before: Window<'a>,
    after: Window<'a>,
}

impl Comparison<'_> {
    /// Requests fail, or are refused as invalid.
    fn errors(&self) -> Option<Verdict> {
        if self.worse(Failures) {
            let code = self
                .commonest_code(|record| record.outcome == Outcome::Failed)
                .unwrap_or("no code");
            let advice =
                format!("Requests fail, most with `{code}`. The server's log has each cause.");
            return self.verdict("engine_failures", &[Failures, Restarts], &advice);
        }
        if self.worse(Restarts) {
            let advice = "Workers keep ending, and requests pause while each is replaced. The \
                          changes and the server's log have each cause.";
            return self.verdict("engine_failures", &[Restarts], advice);
        }
        if self.worse(RefusedAsInvalid) {
            let code = self.commonest_code(is_invalid).unwrap_or_default();
            if code == CONTEXT_LENGTH_EXCEEDED {
                let advice = "Prompts no longer fit in the context, and are refused. Look at what \
                              changed then, shorten them, or raise -max-seq.";
                return self.verdict("longer_prompts", &[RefusedAsInvalid], advice);
            }
            let advice = format!(
                "Requests are refused, most with `{code}`. Each reply names the cause; look at \
                 what changed then."
            );
            return self.verdict("unknown", &[RefusedAsInvalid], &advice);
        }
        None
    }

    /// The same work takes longer, because it waits for something or runs somewhere slower.
    fn waits(&self) -> Option<Verdict> {
        if self.worse(Load) && self.rise(Load) > 0.3 * self.mean_rise(waited_ms) {
            let advice = "Requests wait for the model to load. Use -pin, a longer -idle-unload, \
                          or a larger -host-mem.";
            return self.verdict("cold_load", &[Load], advice);
        }
        if self.worse(SlowClient) && self.rise(SlowClient) > 0.4 * self.mean_rise(Record::end_ms) {
            let advice = "Clients read slowly, and the server waits for them. Check them, and the \
                          buffering of any proxy.";
            return self.verdict("slow_client", &[SlowClient], advice);
        }
        if self.worse(HostLayers) {
            let advice = "Blocks have left the GPU, or their experts have. `jitllm-cli models` says why, \
                          and what to do.";
            return self.verdict("host_placement", &[HostLayers], advice);
        }
        if self.wait_is_the_cause(Paging) {
            let advice = "Weights are read from the disk. See `jitllm-cli place`, and raise the \
                          model's -maxmem or -host-mem.";
            return self.verdict("paging", &[Paging], advice);
        }
        if self.wait_is_the_cause(OtherModel) {
            let advice = "Another model takes turns on the same cores. Give each fewer -threads, \
                          or move one to a GPU or another machine.";
            return self.verdict("other_model", &[OtherModel], advice);
        }
        if self.wait_is_the_cause(CpuWait) {
            let advice = "Another program or a CPU quota takes the cores. Look at `top`, and \
                          lower -threads to the cores that are free.";
            return self.verdict("cpu_starved", &[CpuWait], advice);
        }
        None
    }

    /// Each request needs more computing than before.
    fn more_work(&self, itl_rose: bool, changes: &[Change]) -> Option<Verdict> {
        if self.worse(HitRate) && self.worse(Recomputed) {
            let advice = prefix_cache_advice(self.after, changes).unwrap_or_default();
            return self.verdict("prefix_cache_broken", &[HitRate, Recomputed], &advice);
        }
        if self.worse(PromptTokens) && self.worse(Prefill) {
            let advice = "Prompts have grown. Shorten them, or put their fixed part first so that \
                          it is reused.";
            return self.verdict("longer_prompts", &[PromptTokens], advice);
        }
        // The median prompt does not explain it, so a few long ones may be slowing down the rest.
        if self.mean_prompt_grew() && self.worse(Interference) && itl_rose {
            let advice = "Some long prompts are computed between other requests' tokens. Lower \
                          -itl-target, or send them to another model.";
            return self.verdict("prefill_interference", &[Interference], advice);
        }
        if self.worse(OutputTokens) {
            let advice = "Replies have grown. Check `max_tokens`, stop strings and the prompt.";
            return self.verdict("longer_outputs", &[OutputTokens], advice);
        }
        None
    }

    /// Each step yields fewer tokens. Drafts also fade in a fuller batch, and stop beside prompts,
    /// and then that is the cause.
    fn fewer_drafts(&self, itl_rose: bool, changes: &[Change]) -> Option<Verdict> {
        let arrivals_rose = self.worse(BatchSize) || self.worse(Interference);
        if !itl_rose || !self.worse(FromDrafts) || arrivals_rose {
            return None;
        }
        let is_about_drafts = |change: &&Change| DRAFT_FLAGS.contains(&change.setting.as_str());
        let advice = match changes.iter().rfind(is_about_drafts) {
            Some(change) => {
                format!("Fewer drafted tokens are accepted since {change}. Roll that back.")
            }
            None => {
                "Fewer drafted tokens are accepted, so replies take more steps. They repeat less \
                     of their prompts, or their temperature has risen. For new text, give the \
                     model a -draft."
                    .into()
            }
        };
        self.verdict("drafts_rejected", &[FromDrafts, Rejected], &advice)
    }

    /// There is more traffic than the KV cache, the queue or the batch has room for.
    fn overload(&self, itl_rose: bool) -> Option<Verdict> {
        if self.worse(KvWait) || self.worse(Preemptions) || self.worse(Evicted) {
            let advice = "The KV pool is too small for this traffic. Raise -kv-mem.";
            return self.verdict(
                "kv_pressure",
                &[KvUsage, KvWait, Preemptions, Evicted],
                advice,
            );
        }
        let decode_rise = self.mean_rise(|record| record.timings.decode_ms);
        if self.worse(RefusedAsBusy) || self.worse(Queued) && self.rise(Queued) > decode_rise {
            let advice = "Requests arrive faster than they can start. Raise -max-batch or \
                          -max-queue if one was lowered, or add a server.";
            return self.verdict("queueing", &[Arrivals, Queued], advice);
        }
        if self.worse(BatchSize) && itl_rose {
            let advice = "More streams share each step. Lower -max-batch to trade that for \
                          waiting, or add a server.";
            return self.verdict("decode_contention", &[Arrivals, BatchSize], advice);
        }
        if self.mean_prompt_grew() && self.worse(Prefill) {
            let advice = "Some prompts are much longer than before. The split by prompt length \
                          shows how many.";
            return self.verdict("longer_prompts", &[Prefill], advice);
        }
        None
    }

    fn verdict(&self, cause: &'static str, signals: &[Signal], advice: &str) -> Option<Verdict> {
        Some(Verdict {
            cause,
            signals: signals
                .iter()
                .copied()
                .filter(|signal| self.worse(*signal))
                .collect(),
            advice: advice.into(),
        })
    }

    fn worse(&self, signal: Signal) -> bool {
        self.after.is_worse_than(self.before, signal)
    }

    fn rise(&self, signal: Signal) -> f64 {
        self.after.measure(signal) - self.before.measure(signal)
    }

    fn mean_rise(&self, value: fn(&Record) -> f64) -> f64 {
        self.after.mean(value) - self.before.mean(value)
    }

    fn mean_prompt_grew(&self) -> bool {
        let tokens = |record: &Record| record.prompt_tokens as f64;
        self.mean_rise(tokens) > 0.4 * self.before.mean(tokens)
    }

    /// Larger requests also wait longer for the disk or the cores. So if requests have grown, a
    /// wait is the cause only if it explains at least as much of the slowdown as their growth does.
    fn wait_is_the_cause(&self, wait: Signal) -> bool {
        let requests_grew = self.worse(PromptTokens)
            || self.worse(OutputTokens)
            || self.worse(Recomputed)
            || self.mean_prompt_grew();
        let work_ms = |record: &Record| record.timings.prefill_ms + record.timings.decode_ms;
        let slowdown = self.after.mean(work_ms) / self.before.mean(work_ms);
        let from_wait =
            (1.0 - self.before.measure(wait)) / (1.0 - self.after.measure(wait)).max(1e-3);
        // The two factors multiply, so the wait is the larger one if its square reaches the whole.
        self.worse(wait) && (!requests_grew || from_wait.powi(2) >= slowdown)
    }

    fn commonest_code(&self, include: fn(&Record) -> bool) -> Option<&str> {
        let records = self.after.0.iter().filter(|record| include(record));
        commonest(records.filter_map(|record| record.code.as_deref()))
    }
}

fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0) += 1;
    }
    counts
        .into_iter()
        .max_by_key(|(_, count)| *count)
        .map(|(value, _)| value)
}

fn prefix_cache_advice(after: Window, changes: &[Change]) -> Option<String> {
    let lookups: Vec<_> = after
        .served()
        .filter_map(|record| record.timings.prefix_cache.as_ref())
        .collect();
    let repeated: usize = lookups.iter().map(|lookup| lookup.repeated_tokens).sum();
    let mean_repeated = repeated / lookups.len().max(1);
    // Some requests may still hit the cache, so only those that compute much again are counted.
    let costly = lookups
        .iter()
        .filter(|lookup| 2 * lookup.repeated_tokens >= mean_repeated);
    let (ended, part, token) =
        commonest(costly.map(|lookup| (&lookup.ended, &lookup.part, lookup.at_token)))?;
    if ended == CACHE_OFF {
        return Some("The prefix cache is off. Remove -no-prefix-cache.".into());
    }
    if ended == NO_CHECKPOINT {
        let advice = "Prompts part from earlier ones where the model's sliding windows \
                      kept no checkpoint. Move what varies to the prompt's end, or set \
                      -kv-cache, which restores any prefix.";
        return Some(advice.into());
    }
    let place = format!(
        "Prompts stop matching at token {token}, in {part}, and what follows is computed again."
    );
    Some(
        match changes
            .iter()
            .rfind(|change| change.kind == TEMPLATE_CHANGE)
        {
            Some(change) => format!(
                "{place} That began with the new {change}. Roll it back, or move what varies to \
                 the prompt's end; `jitllm template check` shows it."
            ),
            None => format!(
                "{place} Find what now varies there, such as a time or an id, and move it to the \
                 prompt's end."
            ),
        },
    )
}
