//! Tells a cause from its symptoms. Causes are tried from upstream down, since most make the later ones look bad too.

use super::signals::Signal::{self, *};
use super::signals::{Window, is_invalid, waited_ms};
use crate::{Change, Record};

pub struct Verdict {
    pub cause: &'static str,
    /// Those of its signals that have changed.
    pub signals: Vec<Signal>,
    pub next: String,
}

/// Whether it applies, the cause, its signals, and what to do.
type Rule<'a> = (bool, &'static str, &'a [Signal], &'a dyn Fn() -> String);

/// The latencies that have risen, each with its factor, the largest first. Errors come before all.
pub fn symptoms(before: Window, after: Window) -> Vec<(&'static str, f64)> {
    let rises = [
        ("ttft", after.ttft().rise_from(&before.ttft(), 2.0)),
        ("itl", after.itl().rise_from(&before.itl(), 0.2)),
    ];
    let mut found: Vec<_> = rises
        .into_iter()
        .filter_map(|(name, rise)| Some((name, rise?)))
        .collect();
    found.sort_by(|a, b| b.1.total_cmp(&a.1));
    found.extend(
        after
            .e2e()
            .rise_from(&before.e2e(), 5.0)
            .map(|rise| ("e2e", rise)),
    );
    let worse = |signal| after.is_worse_than(before, signal);
    if [Failures, Refusals, Rejections].into_iter().any(worse)
        || (worse(Abandoned) || worse(Restarts)) && found.is_empty()
    {
        found.insert(0, ("errors", f64::INFINITY));
    }
    found
}

fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = std::collections::BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts
        .into_iter()
        .max_by_key(|(_, count)| *count)
        .map(|(value, _)| value)
}

fn mend_prefix(after: Window, changes: &[Change]) -> String {
    let caches = after
        .served()
        .filter_map(|record| record.timings.prefix_cache.as_ref());
    // Only where it costs something, since some requests may be well.
    let usual = caches
        .clone()
        .map(|cache| cache.repeated_tokens)
        .sum::<usize>()
        / caches.clone().count().max(1);
    let caches = caches.filter(|cache| 2 * cache.repeated_tokens >= usual);
    let Some((ended, part, token)) =
        commonest(caches.map(|cache| (&cache.ended, &cache.part, cache.at_token)))
    else {
        return String::new();
    };
    let place = format!(
        "Prompts stop matching at token {token}, in {part}, and what follows is computed again."
    );
    match changes.iter().rfind(|change| change.kind == "template") {
        _ if ended == "off" => "The prefix cache is off. Remove -no-prefix-cache.".into(),
        Some(change) => format!(
            "{place} That began with the new {change}. Roll it back, or move what varies to the prompt's end; `jitllm template check` shows it."
        ),
        None => format!(
            "{place} Find what now varies there, such as a time or an id, and move it to the prompt's end."
        ),
    }
}

/// There must be a symptom.
pub fn judge(
    before: Window,
    after: Window,
    symptoms: &[(&str, f64)],
    changes: &[Change],
) -> Verdict {
    let worse = |signal| after.is_worse_than(before, signal);
    let added = |value: &dyn Fn(&Record) -> f64| after.mean(value) - before.mean(value);
    let rise = |signal| after.measure(signal) - before.measure(signal);
    let has = |name: &str| symptoms.iter().any(|(symptom, _)| *symptom == name);
    let slower = added(&Record::end_ms);
    let decoding = added(&|record| record.timings.decode_ms);
    // Long prompts among the usual ones slow those down. If the usual ones have grown, that is the cause instead.
    let prompts_grew = added(&|record| record.prompt_tokens as f64)
        > 0.4 * before.mean(|record| record.prompt_tokens as f64);
    let code = commonest(
        after
            .0
            .iter()
            .filter(|record| record.outcome == crate::Outcome::Failed)
            .filter_map(|record| record.code.as_deref()),
    );
    // A wait is no cause if the work itself grew far more, as when prompts are ten times as long on a busy machine.
    let work =
        |window: Window| window.mean(|record| record.timings.prefill_ms + record.timings.decode_ms);
    let has_grown = worse(PromptTokens) || worse(OutputTokens) || worse(Recomputed) || prompts_grew;
    let explains = |wait| {
        let slowdown = (1.0 - before.measure(wait)) / (1.0 - after.measure(wait)).max(1e-3);
        worse(wait) && (!has_grown || slowdown.powi(2) >= work(after) / work(before))
    };
    let refusal = commonest(
        after
            .0
            .iter()
            .filter(|record| is_invalid(record))
            .filter_map(|record| record.code.as_deref()),
    )
    .unwrap_or_default();
    let rules: [Rule; 18] = [
        (
            worse(Failures),
            "engine_failures",
            &[Failures, Restarts],
            &|| {
                format!(
                    "Requests fail, most with `{}`. The server's log has each cause.",
                    code.unwrap_or("no code")
                )
            },
        ),
        (worse(Restarts), "engine_failures", &[Restarts], &|| {
            "Workers keep ending, and requests pause while each is replaced. The changes and the server's log have each cause.".into()
        }),
        (
            worse(Rejections) && refusal == "context_length_exceeded",
            "longer_prompts",
            &[Rejections],
            &|| {
                "Prompts no longer fit in the context, and are refused. Look at what changed then, shorten them, or raise -max-seq.".into()
            },
        ),
        (worse(Rejections), "unknown", &[Rejections], &|| {
            format!(
                "Requests are refused, most with `{refusal}`. Each reply names the cause; look at what changed then."
            )
        }),
        (
            worse(Load) && rise(Load) > 0.3 * added(&waited_ms),
            "cold_load",
            &[Load],
            &|| {
                "Requests wait for the model to load. Use -pin, a longer -idle-unload, or a larger -host-mem."
                .into()
            },
        ),
        (
            worse(Client) && rise(Client) > 0.4 * slower,
            "slow_client",
            &[Client],
            &|| {
                "Clients read slowly, and the server waits for them. Check them, and the buffering of any proxy."
                .into()
            },
        ),
        (worse(HostBlocks), "host_placement", &[HostBlocks], &|| {
            "Blocks have left the GPU. `jitllm-cli models` says why, and what to do.".into()
        }),
        (explains(Paging), "paging", &[Paging], &|| {
            "Weights are read from the disk. See `jitllm-cli place`, and raise the model's -maxmem or -host-mem.".into()
        }),
        (explains(OtherModel), "other_model", &[OtherModel], &|| {
            "Another model takes turns on the same cores. Give each fewer -threads, or move one to a GPU or another machine.".into()
        }),
        (explains(CpuWait), "cpu_starved", &[CpuWait], &|| {
            "Another program or a CPU quota takes the cores. Look at `top`, and lower -threads to the cores that are free.".into()
        }),
        (
            worse(HitRate) && worse(Recomputed),
            "prefix_cache_broken",
            &[HitRate, Recomputed],
            &|| mend_prefix(after, changes),
        ),
        (
            worse(PromptTokens) && worse(Prefill),
            "longer_prompts",
            &[PromptTokens],
            &|| {
                "Prompts have grown. Shorten them, or put their fixed part first so that it is reused.".into()
            },
        ),
        (
            prompts_grew && worse(Interference) && has("itl"),
            "prefill_interference",
            &[Interference],
            &|| {
                "Some long prompts are computed between other requests' tokens. Lower -itl-target, or send them to another model.".into()
            },
        ),
        (
            worse(OutputTokens),
            "longer_outputs",
            &[OutputTokens],
            &|| "Replies have grown. Check `max_tokens`, stop strings and the prompt.".into(),
        ),
        (
            worse(KvWait) || worse(Preemptions) || worse(Evicted),
            "kv_pressure",
            &[KvUsage, KvWait, Preemptions, Evicted],
            &|| "The KV pool is too small for this traffic. Raise -kv-mem.".into(),
        ),
        (
            worse(Refusals) || worse(Queued) && rise(Queued) > decoding,
            "queueing",
            &[Arrivals, Queued],
            &|| {
                "Requests arrive faster than they can start. Raise -max-batch or -max-queue if one was lowered, or add a server.".into()
            },
        ),
        (
            worse(BatchSize) && has("itl"),
            "decode_contention",
            &[Arrivals, BatchSize],
            &|| {
                "More streams share each step. Lower -max-batch to trade that for waiting, or add a server."
                .into()
            },
        ),
        (
            prompts_grew && worse(Prefill),
            "longer_prompts",
            &[Prefill],
            &|| {
                "Some prompts are much longer than before. The split by prompt length shows how many.".into()
            },
        ),
    ];
    match rules.into_iter().find(|(applies, ..)| *applies) {
        Some((_, cause, signals, next)) => Verdict { cause, signals: signals.iter().copied().filter(|signal| worse(*signal)).collect(), next: next() },
        None => Verdict { cause: "unknown", signals: Vec::new(), next: "No signal accounts for it. Look at what changed then, here and on the machine, or try another -split.".into() },
    }
}
