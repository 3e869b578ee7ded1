//! Drafts with a model's own prediction head.
//!
//! The head's keys and values lie in the model's KV blocks, so they are cached, moved and saved
//! with the rest. They must be there before a commit, so the head sees every step's accepted rows.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use jitllm_model::{Batch, Output, Part};

use super::drafter::{Draft, Drafter, Guess, Target, guess_request};

use crate::Error;
use crate::pager::Frames;
use crate::runner::ModelRunner;
use crate::scheduler::{AcceptedRows, Request};
use crate::step_curve::StepCurve;

/// A first estimate of a round, as a share of the model's step.
const USUAL_COST: f64 = 0.1;

pub struct PredictionHead {
    /// For each sequence, the head's last guess and its own final state there.
    latest: HashMap<u64, (Guess, Vec<f32>)>,
    /// The sequences for which a guess was wanted in this step, and so will be in the next.
    wanted: HashSet<u64>,
    curve: StepCurve,
}

impl PredictionHead {
    pub fn new(step_seconds: f64, row_seconds: f64) -> Self {
        Self {
            latest: HashMap::new(),
            wanted: HashSet::new(),
            curve: StepCurve::new(USUAL_COST * step_seconds, USUAL_COST * row_seconds),
        }
    }

    /// Call it right after the model's pass. It also makes the first guess of each next draft.
    pub fn follow(
        &mut self,
        accepted: &[AcceptedRows],
        runner: &mut ModelRunner<Frames>,
    ) -> Result<(), Error> {
        let mut batch = Batch::default();
        let mut guessed = Vec::new();
        for each in accepted {
            let request = each.request;
            self.latest.remove(&request.id);
            let rows = batch.push(&each.next_tokens, each.position, each.tables);
            for (from, to) in (each.first_row..).zip(rows.clone()) {
                runner.states().copy_row(from, to);
            }
            let position = each.position + rows.len() + 1;
            let ends_prompt = position == request.prompt_len + 1;
            if self.wanted.remove(&request.id) || ends_prompt {
                batch.request(rows.end - 1, guess_request(request.params, position));
                guessed.push(request.id);
            }
        }
        self.run(batch, &guessed, runner)
    }

    /// `ids` has the sequence of each of the batch's requests.
    fn run(
        &mut self,
        mut batch: Batch,
        ids: &[u64],
        runner: &mut ModelRunner<Frames>,
    ) -> Result<(), Error> {
        if batch.tokens.is_empty() {
            return Ok(());
        }
        batch.part = Part::Prediction;
        let began = Instant::now();
        let outputs = runner.forward(&batch)?;
        // A prompt's rows would hide what a round costs.
        if batch.tokens.len() <= 4 * ids.len() {
            self.curve
                .record(ids.len() as f64, began.elapsed().as_secs_f64());
        }
        for ((id, row), output) in ids.iter().zip(&batch.output_rows).zip(outputs) {
            if let Output::Token(token) = output {
                let state = runner.states().row(*row).to_vec();
                self.latest.insert(*id, (Guess::of_model(&token), state));
            }
        }
        Ok(())
    }
}

impl Drafter for PredictionHead {
    fn extend(&mut self, drafts: &mut [&mut Draft], target: &mut Target) -> Result<(), Error> {
        let mut batch = Batch::default();
        let mut ids = Vec::new();
        for draft in drafts.iter().filter(|draft| !draft.guesses.is_empty()) {
            let Request { id, params, .. } = *draft.request;
            let Some((last, state)) = self.latest.remove(&id) else {
                continue;
            };
            // A row lies one position before its token, where the draft has room reserved.
            let next = draft.request.tokens.len() + draft.guesses.len();
            let row = batch
                .push(&[last.token], next - 2, target.cache.tables(id))
                .start;
            target.runner.states().row_mut(row).copy_from_slice(&state);
            batch.request(row, guess_request(params, next));
            ids.push(id);
        }
        self.run(batch, &ids, target.runner)?;
        for draft in drafts {
            let id = draft.request.id;
            self.wanted.insert(id);
            draft
                .guesses
                .extend(self.latest.get(&id).map(|(guess, _)| *guess));
        }
        Ok(())
    }

    fn round_seconds(&self, sequences: usize) -> f64 {
        self.curve.seconds(sequences as f64)
    }

    fn forget(&mut self, request: &Request) {
        self.latest.remove(&request.id);
        self.wanted.remove(&request.id);
    }
}
