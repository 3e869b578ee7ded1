//! The causes that `diagnose` can name, with the signals of each and what to do about it.

use std::collections::BTreeMap;

use super::signals::Signal::{self, *};
use super::signals::{Window, is_invalid};
use crate::code::{CACHE_OFF, MODEL_ADDED, NO_CHECKPOINT, TEMPLATE_CHANGE};
use crate::record::{Change, Outcome, Record};

const DRAFT_FLAGS: [&str; 3] = ["-speculate", "-draft", "-draft-tokens"];

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    EngineFailures,
    ColdLoad,
    SlowUpload,
    SlowClient,
    HostPlacement,
    Paging,
    OtherModel,
    CpuStarved,
    PrefixCacheBroken,
    LongerPrompts,
    PrefillInterference,
    LongerOutputs,
    DraftsRejected,
    KvPressure,
    Queueing,
    DecodeContention,
    SlowWorker,
    Unknown,
}

/// In the order of the enum.
pub const CAUSE_NAMES: [&str; 18] = [
    "engine_failures",
    "cold_load",
    "slow_upload",
    "slow_client",
    "host_placement",
    "paging",
    "other_model",
    "cpu_starved",
    "prefix_cache_broken",
    "longer_prompts",
    "prefill_interference",
    "longer_outputs",
    "drafts_rejected",
    "kv_pressure",
    "queueing",
    "decode_contention",
    "slow_worker",
    "unknown",
];

impl Cause {
    /// More traffic alone can bring these about.
    pub const OF_LOAD: [Self; 4] = [
        Self::KvPressure,
        Self::Queueing,
        Self::DecodeContention,
        Self::Unknown,
    ];

    pub fn name(self) -> &'static str {
        CAUSE_NAMES[self as usize]
    }

    pub fn comes_with_load(self) -> bool {
        Self::OF_LOAD.contains(&self)
    }

    /// The first is the one that defines it.
    pub fn signals(self) -> &'static [Signal] {
        match self {
            Self::EngineFailures => &[Failures, Restarts],
            Self::ColdLoad => &[Load],
            Self::SlowUpload => &[Upload],
            Self::SlowClient => &[SlowClient],
            Self::HostPlacement => &[HostLayers],
            Self::Paging => &[Paging],
            Self::OtherModel => &[OtherModel],
            Self::CpuStarved => &[CpuWait],
            Self::PrefixCacheBroken => &[Recomputed, HitRate],
            Self::LongerPrompts => &[PromptTokens, RefusedAsInvalid],
            Self::PrefillInterference => &[Interference],
            Self::LongerOutputs => &[OutputTokens],
            Self::DraftsRejected => &[FromDrafts, Rejected],
            Self::KvPressure => &[KvUsage, KvWait, Preemptions, Evicted],
            Self::Queueing => &[Queued, Arrivals],
            Self::DecodeContention => &[BatchSize, Arrivals],
            Self::SlowWorker => &[Prefill],
            Self::Unknown => &[RefusedAsInvalid],
        }
    }

    /// The windows have only the requests in which it lies.
    pub fn advice(self, before: Window, after: Window, changes: &[Change]) -> String {
        let worse = |signal| after.is_worse_than(before, signal);
        let advice = match self {
            Self::EngineFailures if worse(Failures) => {
                let code = commonest_code(after, |record| record.outcome == Outcome::Failed);
                let code = code.unwrap_or("no code");
                return format!(
                    "Requests fail, most with `{code}`. The server's log has each cause."
                );
            }
            Self::EngineFailures => {
                "Workers keep ending, and requests pause while each is replaced. The changes and \
                 the server's log have each cause."
            }
            Self::ColdLoad => {
                "Requests wait for the model to load. Use -pin, a longer -idle-unload, or a larger \
                 -host-mem."
            }
            Self::SlowUpload => {
                "Requests' bodies arrive slowly. Check the clients' network, the size of what they \
                 send, and any proxy."
            }
            Self::SlowClient => {
                "Clients read slowly, and the server waits for them. Check them, and the buffering \
                 of any proxy."
            }
            Self::HostPlacement => {
                "Blocks have left the GPU, or their experts have. `jitllm-cli models` says why, \
                 and what to do."
            }
            Self::Paging => {
                "Weights are read from the disk. See `jitllm-cli place`, and raise the model's \
                 -maxmem or -host-mem."
            }
            Self::OtherModel => {
                "Another model takes turns on the same cores. Give each fewer -threads, or move \
                 one to a GPU or another machine."
            }
            Self::CpuStarved => {
                "Another program or a CPU quota takes the cores. Look at `top`, and lower -threads \
                 to the cores that are free."
            }
            Self::PrefixCacheBroken => {
                return prefix_cache_advice(after, changes).unwrap_or_default();
            }
            Self::LongerPrompts if worse(RefusedAsInvalid) => {
                "Prompts no longer fit in the context, and are refused. Look at what changed then, \
                 shorten them, or raise -max-seq."
            }
            Self::LongerPrompts => {
                "Prompts have grown. Shorten them, or put their fixed part first so that it is \
                 reused."
            }
            Self::PrefillInterference => {
                "Some long prompts are computed between other requests' tokens. Lower -itl-target, \
                 or send them to another model."
            }
            Self::LongerOutputs => {
                "Replies have grown. Check `max_tokens`, stop strings and the prompt."
            }
            Self::DraftsRejected => return drafts_advice(changes),
            Self::KvPressure => "The KV pool is too small for this traffic. Raise -kv-mem.",
            Self::Queueing => {
                "Requests arrive faster than they can start. Raise -max-batch or -max-queue if one \
                 was lowered, or add a server."
            }
            Self::DecodeContention => {
                "More streams share each step. Lower -max-batch to trade that for waiting, or add \
                 a server."
            }
            Self::SlowWorker => {
                "Look for what stops its process, shares its cores or throttles its device, or \
                 leave it out with `jitllm-cli place -workers`."
            }
            Self::Unknown if worse(RefusedAsInvalid) => {
                let code = commonest_code(after, is_invalid).unwrap_or_default();
                return format!(
                    "Requests are refused, most with `{code}`. Each reply names the cause; look at \
                     what changed then."
                );
            }
            Self::Unknown => {
                "No signal accounts for it. Look at what changed then, here and on the machine, or \
                 try another -split."
            }
        };
        advice.into()
    }
}

pub fn commonest_code<'a>(window: Window<'a>, include: fn(&Record) -> bool) -> Option<&'a str> {
    let records = window.records().filter(|record| include(record));
    commonest(records.filter_map(|record| record.code.as_deref()))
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

fn drafts_advice(changes: &[Change]) -> String {
    let is_about_drafts = |change: &&Change| DRAFT_FLAGS.contains(&change.setting.as_str());
    match changes.iter().rfind(is_about_drafts) {
        Some(change) => {
            format!("Fewer drafted tokens are accepted since {change}. Roll that back.")
        }
        None => "Fewer drafted tokens are accepted, so replies take more steps. They repeat less \
                 of their prompts, or their temperature has risen. For new text, give the model a \
                 -draft."
            .into(),
    }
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
    let last = |kind| changes.iter().rfind(|change| change.kind == kind);
    let shows_it = "move what varies to the prompt's end; `jitllm template check` shows it.";
    Some(match (last(TEMPLATE_CHANGE), last(MODEL_ADDED)) {
        (Some(change), _) => {
            format!("{place} That began with the new {change}. Roll it back, or {shows_it}")
        }
        (None, Some(added)) => format!(
            "{place} That began with the reload that added {}. Remove it, or in its template \
             {shows_it}",
            added.model
        ),
        (None, None) => format!(
            "{place} Find what now varies there, such as a time or an id, and move it to the \
             prompt's end."
        ),
    })
}
