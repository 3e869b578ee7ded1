//! Measures how fast each worker computes, in a way that its traffic does not change.
//!
//! Routing keeps a client on the worker that has its cache, so workers get unlike work. A time is
//! therefore only ever compared with the times of work that was at least as large.

use std::collections::BTreeMap;

use super::signals::Window;
use super::statistics::Distribution;
use crate::record::{Outcome, Record};

/// Fewer times of one size are no standard.
const LEAST_ALIKE: usize = 3;
/// One long stall must not outweigh all other requests.
const MOST_RATIO: f64 = 8.0;
/// So many requests on either side of one stand for those that shared its steps.
const NEIGHBOURS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Step,
    Prompt,
}

/// What a decode step, or a token of a prompt, took in one request.
#[derive(Clone, Copy)]
pub struct Pace<'a> {
    pub record: &'a Record,
    ms: f64,
    /// The rows and the context, each in powers of the square root of two.
    size: [i32; 2],
}

impl<'a> Pace<'a> {
    fn new(record: &'a Record, ms: f64, rows: f64, context: f64) -> Option<Self> {
        let size = [rows, context].map(|amount| (2.0 * amount.max(1.0).log2()).round() as i32);
        (ms > 0.0 && ms.is_finite()).then_some(Self { record, ms, size })
    }
}

/// Each worker's, in order of arrival.
pub fn paces<'a>(window: Window<'a>) -> BTreeMap<(&'a str, Work), Vec<Pace<'a>>> {
    let mut records = BTreeMap::<_, Vec<_>>::new();
    for record in window.records().filter(|record| ran_through(record)) {
        let timings = &record.timings;
        let decodes = record.itl_ms().is_some();
        if let Some(worker) = timings.worker.as_deref().filter(|_| decodes) {
            let own = records.entry((worker, Work::Step));
            own.or_default().push(record);
        }
        // Beside streams, a prompt gets only what they leave of each step.
        let is_apart = timings.prefill_worker.is_some() || !decodes;
        if let Some(worker) = timings.first_worker().filter(|_| is_apart) {
            let own = records.entry((worker, Work::Prompt));
            own.or_default().push(record);
        }
    }
    let measure = |((worker, work), own): (_, Vec<_>)| match work {
        Work::Step => ((worker, work), of_steps(&own)),
        Work::Prompt => ((worker, work), of_prompts(own)),
    };
    records.into_iter().map(measure).collect()
}

fn ran_through(record: &Record) -> bool {
    let timings = &record.timings;
    record.outcome == Outcome::Completed && timings.preemptions == 0 && timings.worker_restarts == 0
}

fn context(record: &Record) -> f64 {
    record.prompt_tokens as f64 + record.generated_tokens as f64 / 2.0
}

fn of_steps<'a>(records: &[&'a Record]) -> Vec<Pace<'a>> {
    let pace = |(index, &record): (usize, &&'a Record)| {
        let timings = &record.timings;
        let own_ms = timings.decode_ms - record.interference_ms - timings.client_stall_ms;
        // Interference is an estimate, whose error would be most of a small rest.
        if own_ms < timings.decode_ms / 2.0 {
            return None;
        }
        let choices = record.choices.max(1) as f64;
        let rounds = record.generated_tokens as f64 - choices - timings.accepted_tokens as f64;
        let batch = record.batch_size.max(1.0);
        let rows = batch * (1.0 + timings.drafted_tokens as f64 / rounds);
        let end = (index + NEIGHBOURS + 1).min(records.len());
        let beside = Window(&records[index.saturating_sub(NEIGHBOURS)..end]).mean(context);
        let context = (context(record) + (batch - 1.0) * beside) / batch;
        Pace::new(record, own_ms * choices / rounds, rows, context)
    };
    records.iter().enumerate().filter_map(pace).collect()
}

/// A prompt's own time begins when the one before it is done, since until then it mostly waits.
fn of_prompts(mut records: Vec<&Record>) -> Vec<Pace<'_>> {
    let computing_ms = |record: &Record| record.timings.prefill_ms - record.timings.handover_ms;
    let done_ms = |record: &Record| {
        let timings = &record.timings;
        let arrived_ms = timings.received_at.as_microsecond() as f64 / 1e3;
        arrived_ms + timings.ttft_ms - timings.handover_ms
    };
    records.sort_by(|a, b| done_ms(a).total_cmp(&done_ms(b)));
    let mut free_ms = f64::MIN;
    let pace = |record| {
        let own_ms = computing_ms(record).min(done_ms(record) - free_ms);
        free_ms = done_ms(record);
        let tokens = Record::computed_tokens(record) as f64;
        Pace::new(record, own_ms / tokens, tokens, record.prompt_tokens as f64)
    };
    let mut paces: Vec<_> = records.into_iter().filter_map(pace).collect();
    paces.sort_by_key(|pace| pace.record.timings.received_at);
    paces
}

/// The median time for each size of work.
pub struct Standard {
    medians: Vec<([i32; 2], f64)>,
    work: Work,
}

impl Standard {
    pub fn of(paces: &[Pace], work: Work) -> Self {
        let mut by_size = BTreeMap::<_, Vec<_>>::new();
        for pace in paces {
            by_size.entry(pace.size).or_default().push(pace.ms);
        }
        by_size.retain(|_, times| times.len() >= LEAST_ALIKE);
        let median = |times: Vec<f64>| Distribution::of(times.into_iter()).percentile(50);
        let medians = by_size.into_iter().map(|(size, all)| (size, median(all)));
        Self {
            medians: medians.collect(),
            work,
        }
    }

    /// How many times as long it took as the nearest work that should be no faster.
    pub fn ratio(&self, pace: &Pace) -> Option<f64> {
        let [rows, context] = pace.size;
        let distance = |&([other_rows, other_context], ms): &([i32; 2], f64)| {
            // More rows make a step dearer, but each token of a prompt cheaper.
            let by_rows = match self.work {
                Work::Step => other_rows - rows,
                Work::Prompt => rows - other_rows,
            };
            let by_context = other_context - context;
            (by_rows >= 0 && by_context >= 0).then_some((by_rows + by_context, ms))
        };
        let no_faster = self.medians.iter().filter_map(distance);
        let (_, ms) = no_faster.min_by_key(|(distance, _)| *distance)?;
        Some((pace.ms / ms).min(MOST_RATIO))
    }

    pub fn ratios(&self, paces: &[Pace]) -> Vec<f64> {
        paces.iter().filter_map(|pace| self.ratio(pace)).collect()
    }
}
