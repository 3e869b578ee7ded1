//! Replays a request log's arrivals, lengths and shared prefixes, with made-up tokens.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jitllm_journal::{REQUESTS, Record};

use super::prompts::{IDS, PromptFormat};
use super::target::Plan;

/// Longer pauses are cut to this, since they would only be a night or a restart.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Returns the last `limit` requests that had been tokenized, and only the model's if it has any.
/// `path` is a state folder or one file of its log.
pub fn read(path: &Path, model: Option<&str>, limit: usize) -> anyhow::Result<Vec<Record>> {
    let is_wanted = |record: &Record| {
        record.prompt_tokens > 0 && model.is_none_or(|model| record.model == model)
    };
    let parse = |text: String| {
        text.lines()
            .filter_map(|line| serde_json::from_str(line.trim_start_matches('\u{feff}')).ok())
            .filter(is_wanted)
            .collect()
    };
    let read = if path.is_dir() {
        REQUESTS.read(path, limit, "", is_wanted)
    } else {
        std::fs::read_to_string(path).map(parse)
    };
    let mut records = read.map_err(|error| {
        anyhow!(
            "-replay {}: {error}; name a -state folder or its requests.jsonl",
            path.display()
        )
    })?;
    if records.is_empty() && model.is_some() {
        return self::read(path, None, limit);
    } else if records.is_empty() {
        bail!(
            "-replay {} holds no request to replay; name a -state folder or its requests.jsonl",
            path.display()
        );
    }
    records.sort_by_key(|record| record.timings.received_at);
    Ok(records.split_off(records.len().saturating_sub(limit)))
}

pub fn plan(records: &[Record], speed: f64, format: PromptFormat, seed: u64) -> Plan {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut prompts = HashMap::<&str, Rc<[u32]>>::new();
    let mut due = Duration::ZERO;
    let mut last = None;
    let mut plan = Vec::new();
    for record in records {
        let Record {
            timings,
            prompt_tokens,
            generated_tokens,
            choices,
            shares_prefix,
            ..
        } = record;
        due += last
            .replace(timings.received_at)
            .map_or(Duration::ZERO, |last| {
                timings.received_at.duration_since(last).unsigned_abs()
            })
            .min(LONGEST_PAUSE)
            .div_f64(speed);
        let (earlier, shared) = shares_prefix
            .as_ref()
            .and_then(|(id, shared)| Some((&prompts.get(id.as_str())?[..], format.units(*shared))))
            .unwrap_or_default();
        let start = earlier.iter().copied().take(shared);
        let own = std::iter::repeat_with(|| rng.u32(IDS))
            .skip_while(|id| earlier.get(shared) == Some(id));
        let prompt: Rc<[u32]> = start
            .chain(own)
            .take(format.units(*prompt_tokens))
            .collect();
        prompts.insert(&timings.request_id, prompt.clone());
        plan.push((due, prompt, (generated_tokens / choices.max(&1)).max(1)));
    }
    let spell = move |(at, prompt, tokens): (_, Rc<[u32]>, _)| (at, format.spell(&prompt), tokens);
    Box::new(plan.into_iter().map(spell))
}
