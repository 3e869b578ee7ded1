//! Asks a drafter that is itself a model for one guess after another, while that pays.

use std::time::{Duration, Instant};

use super::Candidate;
use super::acceptance::{Acceptance, Evidence};
use super::drafter::{Drafter, Target};
use super::lengths::{Offer, PlainStep};
use crate::Error;

/// A free guess stands if its chance is at least this share of that of the model's.
const GOOD_ENOUGH: f64 = 0.9;
/// A drafter that does not pay is tried again after this many times what the last try took.
const PATIENCE: u32 = 100;

#[derive(Default)]
pub struct Rounds {
    next_try: Option<Instant>,
    /// The last try gave no guess. A prediction head needs a step to start again.
    is_retry: bool,
}

impl Rounds {
    /// Fills in the candidates' `modelled` drafts, and adds their cost to `step`.
    pub fn run(
        &mut self,
        drafter: &mut dyn Drafter,
        candidates: &mut [Candidate],
        acceptance: &Acceptance,
        step: &mut PlainStep,
        target: &mut Target,
    ) -> Result<(), Error> {
        let next_chance = |each: &Candidate| acceptance.chance(Evidence::Unseen, &each.record);
        let mut offers = Vec::new();
        let mut growing = Vec::new();
        for (index, each) in candidates.iter().enumerate() {
            let mut offer = each.best_offer(acceptance).1;
            let first = offer.chances.first().copied().unwrap_or(0.0);
            if each.modelled.room > 0 && first < GOOD_ENOUGH * next_chance(each) {
                offer.chances.clear();
                growing.push(index);
            }
            offers.push(offer);
        }
        let mut is_first = true;
        while let Some(&any) = growing.first() {
            let mut hoped = offers.clone();
            for &index in &growing {
                hoped[index].push(next_chance(&candidates[index]));
            }
            growing = worth_a_round(drafter, step, &offers, &hoped, &growing);
            let is_try = is_first && growing.is_empty() && self.is_due();
            if is_try {
                growing.push(any);
            }
            if growing.is_empty() {
                break;
            }
            let began = Instant::now();
            let all = candidates.iter_mut().enumerate();
            let chosen = all.filter(|(index, _)| growing.binary_search(index).is_ok());
            drafter.extend(
                &mut Vec::from_iter(chosen.map(|(_, each)| &mut each.modelled)),
                target,
            )?;
            let seconds = drafter.round_seconds(growing.len());
            step.drafting_seconds += seconds;
            let took = began.elapsed().max(Duration::from_secs_f64(seconds));
            // Catching up with a prompt is no part of a round's cost, but it is of the gap.
            step.most_seconds -= took.as_secs_f64() - seconds;
            if is_try {
                self.is_retry = !self.is_retry && candidates[any].modelled.guesses.is_empty();
                self.next_try = (!self.is_retry).then(|| began + PATIENCE * took);
            }
            growing.retain(|&index| {
                let draft = &candidates[index].modelled;
                let has_grown = draft.guesses.len() > offers[index].chances.len();
                offers[index] = candidates[index].offer(&draft.guesses, acceptance);
                has_grown && draft.guesses.len() < draft.room
            });
            is_first = false;
        }
        Ok(())
    }

    fn is_due(&self) -> bool {
        self.next_try.is_none_or(|at| at <= Instant::now())
    }
}

/// Those of `growing` whose next guess would be verified, if the step would then be the faster.
fn worth_a_round(
    drafter: &dyn Drafter,
    step: &PlainStep,
    offers: &[Offer],
    hoped: &[Offer],
    growing: &[usize],
) -> Vec<usize> {
    let lengths = step.choose(hoped).each;
    let is_verified = |index: &usize| lengths[*index] == hoped[*index].chances.len();
    let wanted: Vec<_> = growing.iter().copied().filter(is_verified).collect();
    let longer = PlainStep {
        drafting_seconds: step.drafting_seconds + drafter.round_seconds(wanted.len()),
        ..*step
    };
    let pays = longer.choose(hoped).tokens_per_second > step.choose(offers).tokens_per_second;
    if pays || step.takes_all {
        wanted
    } else {
        Vec::new()
    }
}
