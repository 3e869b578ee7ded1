//! Drafts with a smaller model, which is an engine of its own within this process.
//!
//! So it is paged, budgeted, placed and cached like any other. Each sequence has a twin there, which
//! commits only the real tokens and is paused in between. Guesses are computed and never committed.

use std::collections::HashMap;
use std::time::Instant;

use jitllm_model::{Batch, Output};

use super::Engine;
use crate::scheduler::{Event, EventKind, Failure, Request};
use crate::speculation::{Draft, Drafter, Guess, Target, guess_request};
use crate::step_curve::StepCurve;
use crate::{Error, faults};

/// However tight the target, a twin catches up by this many tokens a step.
const MIN_CHUNK: usize = 16;

pub struct DraftModel {
    pub engine: Engine,
    /// For each twin, how many real tokens it has.
    twins: HashMap<u64, usize>,
    curve: StepCurve,
    chunk_tokens: usize,
    /// Its weights could not be read, so the model goes on without it.
    has_failed: bool,
}

impl DraftModel {
    pub fn new(engine: Engine) -> Self {
        Self {
            twins: HashMap::new(),
            curve: engine.costs.first_curve(),
            chunk_tokens: engine.scheduler.limits.chunk_tokens,
            has_failed: false,
            engine,
        }
    }

    pub fn attempt(&mut self, work: impl FnOnce(&mut Engine) -> Result<(), Error>) {
        if !self.has_failed
            && let Err(error) = work(&mut self.engine)
        {
            self.give_up(&error.to_string());
        }
    }

    /// Gives a twin the tokens that it lacks.
    fn update_twin(&mut self, request: &Request) {
        let scheduler = &mut self.engine.scheduler;
        // The two vocabularies may differ in their padding.
        let vocab_size = self.engine.runner.program.vocab_size as u32;
        let known = self.twins.insert(request.id, request.tokens.len());
        let new = request.tokens[known.unwrap_or(0)..].iter();
        let new = new.map(|token| if *token < vocab_size { *token } else { 0 });
        match known {
            None => scheduler.submit(Request {
                owner: request.owner,
                params: guess_request(request.params, 0).params,
                ..Request::new(request.id, new.collect())
            }),
            Some(known) if new.len() > 0 => scheduler.replace_tokens(request.id, known, new),
            Some(_) => {}
        }
    }

    /// Runs the twins until each has made a guess, or the time is up.
    fn first_round(&mut self, drafts: &mut [&mut Draft], spare_seconds: f64) -> Result<(), Error> {
        let began = Instant::now();
        let context = self.engine.runner.program.context;
        for draft in drafts.iter() {
            if draft.request.tokens.len() + draft.room < context {
                self.update_twin(draft.request);
            }
        }
        let longest = drafts.iter().map(|draft| draft.request.tokens.len()).max();
        let token_work = self
            .engine
            .scheduler
            .limits
            .token_work(longest.unwrap_or(0));
        while self.engine.scheduler.has_work() {
            let seconds = spare_seconds - began.elapsed().as_secs_f64();
            let tokens =
                (seconds / self.engine.costs.prefill_token_seconds() / token_work) as usize;
            self.engine.scheduler.limits.chunk_tokens =
                tokens.max(MIN_CHUNK).min(self.chunk_tokens);
            self.engine.step()?;
            let events = self.engine.scheduler.take_events();
            let is_stuck = events.is_empty();
            for event in events {
                self.take_event(event, drafts);
            }
            if is_stuck || began.elapsed().as_secs_f64() > 0.5 * spare_seconds {
                break;
            }
        }
        for draft in drafts {
            self.engine.scheduler.set_paused(draft.request.id, true);
        }
        Ok(())
    }

    fn take_event(&mut self, Event { sequence, kind }: Event, drafts: &mut [&mut Draft]) {
        match kind {
            EventKind::Token { token, .. } => {
                self.engine.scheduler.set_paused(sequence, true);
                let mut own = drafts
                    .iter_mut()
                    .filter(|draft| draft.request.id == sequence);
                if let Some(draft) = own.next() {
                    draft.guesses.push(Guess::of_model(&token));
                }
            }
            EventKind::Failed(Failure::Unreadable(why)) => self.give_up(&why),
            // A failed twin stays in `twins`, so that its sequence gets no other.
            _ => {}
        }
    }

    fn later_round(&mut self, drafts: &mut [&mut Draft]) -> Result<(), Error> {
        let Engine {
            runner, scheduler, ..
        } = &mut self.engine;
        let mut rows_left = scheduler.limits.step_tokens;
        let mut going_on = Vec::new();
        for draft in drafts {
            let Request { id, tokens, .. } = draft.request;
            let guessed = draft.guesses.len();
            // A recurrent state is that after the real tokens, so it needs all guesses again.
            let skipped = if scheduler.cache.can_cut_steps() {
                guessed - 1
            } else {
                0
            };
            let rows = guessed - skipped;
            if rows <= rows_left.min(self.chunk_tokens)
                && scheduler.cache.reserve(*id, tokens.len() + guessed)
                && scheduler.cache.reserved_tokens(*id) >= tokens.len() + guessed
            {
                rows_left -= rows;
                going_on.push((draft, skipped));
            }
        }
        let mut batch = Batch::default();
        for (draft, skipped) in &going_on {
            let Request {
                id, tokens, params, ..
            } = draft.request;
            let guessed = Vec::from_iter(draft.guesses[*skipped..].iter().map(|guess| guess.token));
            let rows = batch.push(
                &guessed,
                tokens.len() + skipped,
                scheduler.cache.tables(*id),
            );
            batch.request(
                rows.end - 1,
                guess_request(*params, tokens.len() + draft.guesses.len()),
            );
        }
        if going_on.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        let outputs = match runner.forward(&batch) {
            Ok(outputs) => outputs,
            Err(error) => return self.engine.fall_back(error),
        };
        self.curve
            .record(going_on.len() as f64, began.elapsed().as_secs_f64());
        for ((draft, _), output) in going_on.into_iter().zip(outputs) {
            if let Output::Token(token) = output {
                draft.guesses.push(Guess::of_model(&token));
            }
        }
        Ok(())
    }

    fn give_up(&mut self, why: &str) {
        self.has_failed = true;
        let why = format!("-draft is out of use until the model is loaded again: {why}");
        tracing::warn!("{why}");
        faults::set_draft(why);
    }
}

impl Drafter for DraftModel {
    fn extend(&mut self, drafts: &mut [&mut Draft], target: &mut Target) -> Result<(), Error> {
        if self.has_failed {
            return Ok(());
        }
        let result = if drafts.iter().all(|draft| draft.guesses.is_empty()) {
            let began = Instant::now();
            let before = self.engine.scheduler.totals.tokens_prefilled;
            let result = self.first_round(drafts, target.spare_seconds);
            // Catching up with a prompt would hide what a round costs.
            let tokens = self.engine.scheduler.totals.tokens_prefilled - before;
            if (1..=2 * drafts.len() as u64).contains(&tokens) {
                self.curve
                    .record(drafts.len() as f64, began.elapsed().as_secs_f64());
            }
            result
        } else {
            self.later_round(drafts)
        };
        if let Err(error) = result {
            self.give_up(&error.to_string());
        }
        let vocab_size = target.runner.program.vocab_size as u32;
        for draft in drafts {
            draft.guesses.pop_if(|guess| guess.token >= vocab_size);
        }
        Ok(())
    }

    fn round_seconds(&self, sequences: usize) -> f64 {
        self.curve.seconds(sequences as f64)
    }

    fn forget(&mut self, request: &Request) {
        if self.twins.remove(&request.id).is_some() {
            let Engine {
                runner, scheduler, ..
            } = &mut self.engine;
            scheduler.cancel(request.id, runner);
            scheduler.take_ended();
        }
    }
}
