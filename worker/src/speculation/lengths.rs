//! Chooses how many guesses of each draft a step verifies: as many as give most tokens a second.

use crate::step_curve::StepCurve;

/// Estimates err, so a guess counts for a little less than its chance.
const CAUTION: f64 = 0.92;

/// One sequence's guesses, as far as their worth goes.
#[derive(Clone, Default)]
pub struct Offer {
    /// For each, the chance that it and all before it are accepted.
    pub chances: Vec<f64>,
    /// The work of one row, which grows with the context.
    pub row_work: f64,
    /// With a recurrent state: the known tokens in this step, which a rejection has computed again.
    pub known_rows: Option<usize>,
}

impl Offer {
    pub fn expected_tokens(&self) -> f64 {
        self.chances.iter().sum()
    }

    pub fn push(&mut self, chance: f64) {
        self.chances
            .push(chance * self.chances.last().unwrap_or(&1.0));
    }

    fn work_of(&self, index: usize) -> f64 {
        let before = index.checked_sub(1).map_or(1.0, |last| self.chances[last]);
        let lost_rows = self.known_rows.map_or(0, |known| known + index);
        self.row_work * (1.0 + (before - self.chances[index]) * lost_rows as f64)
    }
}

/// A step without any guesses, and its limits.
#[derive(Clone, Copy)]
pub struct PlainStep<'a> {
    pub curve: &'a StepCurve,
    pub sequences: usize,
    pub work: f64,
    /// What drafting has taken, or would take.
    pub drafting_seconds: f64,
    pub most_seconds: f64,
    pub spare_rows: usize,
    /// Every guess that fits is verified, whatever it costs.
    pub takes_all: bool,
}

pub struct Lengths {
    /// One for each offer.
    pub each: Vec<usize>,
    pub tokens_per_second: f64,
}

impl PlainStep<'_> {
    pub fn choose(&self, offers: &[Offer]) -> Lengths {
        let mut rows = Vec::new();
        for (owner, offer) in offers.iter().enumerate() {
            let own = offer.chances.iter().enumerate();
            rows.extend(own.map(|(index, chance)| (*chance, offer.work_of(index), owner)));
        }
        // The sort is stable, so a draft's guesses stay in their order.
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        rows.truncate(self.spare_rows);

        let mut tokens = self.sequences as f64;
        let mut work = self.work;
        let mut best_rate = tokens / self.seconds(work);
        let mut best_count = 0;
        for (index, (chance, row_work, _)) in rows.iter().enumerate() {
            tokens += CAUTION * chance;
            work += row_work;
            let seconds = self.seconds(work);
            if self.takes_all || seconds <= self.most_seconds && tokens / seconds > best_rate {
                best_rate = tokens / seconds;
                best_count = index + 1;
            }
        }
        let mut each = vec![0; offers.len()];
        for (.., owner) in &rows[..best_count] {
            each[*owner] += 1;
        }
        Lengths {
            each,
            tokens_per_second: best_rate,
        }
    }

    pub fn seconds(&self, work: f64) -> f64 {
        self.curve.seconds(work) + self.drafting_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(chance: f64) -> Offer {
        let mut offer = Offer {
            row_work: 1.0,
            ..Offer::default()
        };
        (0..31).for_each(|_| offer.push(chance));
        offer
    }

    fn lengths(curve: &StepCurve, offers: &[Offer], stretch: f64) -> Vec<usize> {
        let work = offers.len() as f64;
        let step = PlainStep {
            curve,
            sequences: offers.len(),
            work,
            drafting_seconds: 0.0,
            most_seconds: stretch * curve.seconds(work),
            spare_rows: 256,
            takes_all: false,
        };
        step.choose(offers).each
    }

    #[test]
    fn drafts_follow_acceptance_fade_in_a_full_batch_and_grow_with_paging() {
        let resident = StepCurve::new(0.04, 0.006);
        let paged = StepCurve::new(0.2, 0.006);
        let [poor, good] = lengths(&resident, &[offer(0.3), offer(0.9)], 3.0)[..] else {
            unreachable!()
        };
        assert!(poor <= 1 && good >= 4, "{poor} and {good}");
        assert_eq!(lengths(&resident, &vec![offer(0.9); 32], 3.0), [0; 32]);
        let alone = |curve| lengths(curve, &[offer(0.9)], 3.0)[0];
        assert!(alone(&paged) > 3 * alone(&resident) / 2);
    }

    #[test]
    fn the_gap_between_tokens_and_a_recurrent_state_each_shorten_a_draft() {
        let curve = StepCurve::new(0.04, 0.006);
        let [rows] = lengths(&curve, &[offer(1.0)], 1.5)[..] else {
            unreachable!()
        };
        assert!(
            curve.seconds(1.0 + rows as f64) <= 0.06 && curve.seconds(2.0 + rows as f64) > 0.06
        );
        let recurrent = Offer {
            known_rows: Some(12),
            ..offer(0.8)
        };
        assert!(lengths(&curve, &[recurrent], 3.0) < lengths(&curve, &[offer(0.8)], 3.0));
    }
}
