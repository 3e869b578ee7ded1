//! Speculative decoding: guesses at each sequence's next tokens, which ride along in its step.
//!
//! Each guess's row is sampled as if it were decoded alone, and the scheduler keeps guesses only
//! while they equal those samples. So nothing here can change a reply. It decides only the speed.

mod acceptance;
mod drafter;
mod lengths;
mod ngram;
mod prediction_head;
mod rounds;

use std::collections::HashMap;

use acceptance::{Acceptance, Evidence, SequenceRecord};
pub use drafter::{Draft, Drafter, Guess, Target, guess_request};
use lengths::{Offer, PlainStep};
use ngram::Ngrams;
pub use prediction_head::PredictionHead;
use rounds::Rounds;

use crate::Error;
use crate::pager::Frames;
use crate::runner::ModelRunner;
use crate::scheduler::{Request, Scheduler, StepPlan};
use crate::step_cost::StepCosts;
use crate::step_curve::StepCurve;

/// With the row before them, so many guesses are one product with the output matrix.
pub const USUAL_DRAFT_TOKENS: usize = jitllm_model::Activations::LOGIT_ROWS - 1;

#[derive(Clone, Copy)]
pub struct Settings {
    pub most_tokens: usize,
    /// Drafts are as long as they can be, whatever they cost.
    pub is_fixed: bool,
    pub uses_ngrams: bool,
    pub keeps_replies: bool,
}

pub struct Speculator {
    settings: Settings,
    ngrams: Option<Ngrams>,
    rounds: Rounds,
    acceptance: Acceptance,
    curve: StepCurve,
    sequences: HashMap<u64, Followed>,
}

/// What is kept of a sequence from one step to the next.
#[derive(Default)]
struct Followed {
    record: SequenceRecord,
    /// Every drafter's last guesses, and the position of their first.
    guesses: Vec<Vec<Guess>>,
    position: usize,
}

/// A sequence that decodes in this step, with the drafts that it can choose from.
struct Candidate<'a> {
    record: SequenceRecord,
    /// It has no guesses.
    terms: Offer,
    forced: Vec<Guess>,
    repeated: Draft<'a>,
    modelled: Draft<'a>,
}

impl Candidate<'_> {
    fn offer(&self, guesses: &[Guess], acceptance: &Acceptance) -> Offer {
        let mut offer = self.terms.clone();
        for guess in guesses {
            offer.push(acceptance.chance(guess.evidence, &self.record));
        }
        offer
    }

    fn best_offer(&self, acceptance: &Acceptance) -> (&[Guess], Offer) {
        [&self.forced, &self.repeated.guesses, &self.modelled.guesses]
            .map(|guesses| (&guesses[..], self.offer(guesses, acceptance)))
            .into_iter()
            .max_by(|a, b| a.1.expected_tokens().total_cmp(&b.1.expected_tokens()))
            .unwrap_or_default()
    }
}

impl Speculator {
    pub fn new(settings: Settings, costs: &StepCosts) -> Self {
        Self {
            ngrams: settings
                .uses_ngrams
                .then(|| Ngrams::new(settings.keeps_replies)),
            rounds: Rounds::default(),
            acceptance: Acceptance::default(),
            curve: costs.first_curve(),
            sequences: HashMap::new(),
            settings,
        }
    }

    pub fn most_tokens(&self) -> usize {
        self.settings.most_tokens
    }

    /// The layers have moved, so steps cost something else.
    pub fn start_over(&mut self, costs: &StepCosts) {
        self.curve = costs.first_curve();
    }

    /// Of a step that only decoded, without its drafting.
    pub fn record_step(&mut self, work: f64, seconds: f64) {
        self.curve.record(work, seconds);
    }

    /// Gives the sequences of a plan that only decodes their drafts. `model` is a draft model or a
    /// prediction head. Returns whether that was asked.
    pub fn draft(
        &mut self,
        plan: &StepPlan,
        scheduler: &mut Scheduler,
        runner: &mut ModelRunner<Frames>,
        model: Option<&mut dyn Drafter>,
        costs: &StepCosts,
    ) -> Result<bool, Error> {
        let spare_rows = scheduler.limits.step_tokens - plan.decode_tokens;
        let (slots, cache) = scheduler.draft_slots(plan, self.settings.most_tokens);
        let mut candidates = Vec::new();
        for slot in slots {
            let draft = || Draft {
                request: slot.request,
                guesses: Vec::new(),
                room: slot.room,
            };
            let forced = slot.request.logits.iter().flat_map(|logits| logits.ahead());
            let guess = |token: &u32| Guess {
                token: *token,
                evidence: Evidence::Forced,
            };
            candidates.push(Candidate {
                record: self.judge_last_guesses(slot.request),
                terms: Offer {
                    chances: Vec::new(),
                    row_work: slot.row_work,
                    known_rows: (!cache.can_cut_steps()).then_some(slot.known_rows),
                },
                forced: forced.take(slot.room).map(guess).collect(),
                repeated: draft(),
                modelled: draft(),
            });
        }
        let plain_seconds = self.curve.seconds(plan.decode_work);
        let mut step = PlainStep {
            curve: &self.curve,
            sequences: candidates.len(),
            work: plan.decode_work,
            drafting_seconds: 0.0,
            most_seconds: costs.longest_step(plain_seconds),
            spare_rows,
            takes_all: self.settings.is_fixed,
        };
        let mut target = Target {
            runner,
            cache,
            spare_seconds: match self.settings.is_fixed {
                true => f64::INFINITY,
                false => step.most_seconds - plain_seconds,
            },
        };
        if let Some(ngrams) = &mut self.ngrams {
            let drafts = candidates.iter_mut().map(|each| &mut each.repeated);
            ngrams.extend(&mut Vec::from_iter(drafts), &mut target)?;
        }
        if let Some(model) = model {
            self.rounds.run(
                model,
                &mut candidates,
                &self.acceptance,
                &mut step,
                &mut target,
            )?;
        }

        let best = candidates
            .iter()
            .map(|each| each.best_offer(&self.acceptance));
        let (guesses, offers): (Vec<_>, Vec<_>) = best.unzip();
        let chosen = guesses.into_iter().zip(step.choose(&offers).each);
        let tokens = |(guesses, len): (&[Guess], usize)| {
            guesses[..len].iter().map(|guess| guess.token).collect()
        };
        let drafts = chosen.map(tokens).collect();
        let has_asked_model = step.drafting_seconds > 0.0;
        for each in candidates {
            let request = each.repeated.request;
            let followed = Followed {
                record: each.record,
                guesses: vec![each.forced, each.repeated.guesses, each.modelled.guesses],
                position: request.tokens.len(),
            };
            self.sequences.insert(request.id, followed);
        }
        scheduler.set_drafts(plan, drafts);
        Ok(has_asked_model)
    }

    pub fn forget(&mut self, request: &Request) {
        self.judge_last_guesses(request);
        if let Some(ngrams) = &mut self.ngrams {
            ngrams.forget(request);
        }
    }

    /// The tokens that came tell of all guesses, verified or not. So drafts that have faded come
    /// back when the text starts to repeat.
    fn judge_last_guesses(&mut self, request: &Request) -> SequenceRecord {
        let mut followed = self.sequences.remove(&request.id).unwrap_or_default();
        for guesses in followed.guesses {
            for (guess, token) in guesses.iter().zip(&request.tokens[followed.position..]) {
                let was_right = guess.token == *token;
                self.acceptance
                    .learn(guess.evidence, &mut followed.record, was_right);
                if !was_right {
                    break;
                }
            }
        }
        followed.record
    }
}
