//! Estimates the chance that a guess is accepted, from how similar guesses have fared.
//!
//! The worker keeps a rate for each class of evidence. Each sequence then corrects those by how
//! much better or worse its own guesses have done. No tokens are kept here.

/// Why a drafter believes in a guess.
#[derive(Clone, Copy)]
pub enum Evidence {
    /// It followed the sequence's last so many tokens before.
    Repeat(usize),
    /// The grammar allows no other text.
    Forced,
    /// A model gives it this probability.
    Confidence(f32),
    /// A model's guess that has not been made yet.
    Unseen,
}

/// The least length of each class of repeats, and a first estimate of its chance.
const REPEATS: [(usize, f64); 9] = [
    (1, 0.2),
    (2, 0.25),
    (3, 0.4),
    (4, 0.5),
    (5, 0.6),
    (7, 0.7),
    (10, 0.8),
    (16, 0.88),
    (32, 0.94),
];
/// The same for a model's probabilities.
const CONFIDENCES: [(f32, f64); 7] = [
    (0.0, 0.3),
    (0.2, 0.45),
    (0.35, 0.55),
    (0.5, 0.7),
    (0.7, 0.8),
    (0.85, 0.92),
    (0.96, 0.98),
];
const FORCED: f64 = 0.8;
const UNSEEN: f64 = 0.7;
const CLASSES: usize = REPEATS.len() + CONFIDENCES.len() + 2;

/// A first estimate counts as this many guesses.
const PRIOR_WEIGHT: f64 = 8.0;
/// How much of the past each new guess leaves, for the worker and for one sequence.
const WORKER_MEMORY: f64 = 0.995;
const SEQUENCE_MEMORY: f64 = 0.97;

struct Class {
    index: usize,
    /// Classes of one kind share a sequence's correction.
    kind: usize,
    prior: f64,
}

impl Evidence {
    fn class(self) -> Class {
        let (index, kind, prior) = match self {
            Self::Forced => (0, 0, FORCED),
            Self::Unseen => (1, 1, UNSEEN),
            Self::Repeat(len) => {
                let rank = REPEATS[1..].partition_point(|(least, _)| *least <= len);
                (2 + rank, 2, REPEATS[rank].1)
            }
            Self::Confidence(share) => {
                let rank = CONFIDENCES[1..].partition_point(|(least, _)| *least <= share);
                (2 + REPEATS.len() + rank, 3, CONFIDENCES[rank].1)
            }
        };
        Class { index, kind, prior }
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    hits: f64,
    misses: f64,
}

impl Tally {
    fn add(&mut self, hit: f64, memory: f64) {
        self.hits = self.hits * memory + hit;
        self.misses = self.misses * memory + 1.0 - hit;
    }

    /// With two of each added, so that a few guesses change little.
    fn odds(self) -> f64 {
        (self.hits + 2.0) / (self.misses + 2.0)
    }
}

/// For each kind of evidence: how a sequence's guesses did, and how they were expected to.
#[derive(Clone, Copy, Default)]
pub struct SequenceRecord([(Tally, Tally); 4]);

#[derive(Default)]
pub struct Acceptance([Tally; CLASSES]);

impl Acceptance {
    /// Given that the guesses before it are accepted.
    pub fn chance(&self, evidence: Evidence, record: &SequenceRecord) -> f64 {
        let class = evidence.class();
        let usual = self.usual_chance(&class);
        let (seen, expected) = record.0[class.kind];
        let odds = usual / (1.0 - usual) * seen.odds() / expected.odds();
        odds / (1.0 + odds)
    }

    pub fn learn(&mut self, evidence: Evidence, record: &mut SequenceRecord, was_right: bool) {
        let class = evidence.class();
        let hit = f64::from(was_right);
        let (seen, expected) = &mut record.0[class.kind];
        seen.add(hit, SEQUENCE_MEMORY);
        expected.add(self.usual_chance(&class), SEQUENCE_MEMORY);
        self.0[class.index].add(hit, WORKER_MEMORY);
        if let Evidence::Confidence(_) = evidence {
            self.learn(Evidence::Unseen, record, was_right);
        }
    }

    fn usual_chance(&self, class: &Class) -> f64 {
        let Tally { hits, misses } = self.0[class.index];
        (hits + PRIOR_WEIGHT * class.prior) / (hits + misses + PRIOR_WEIGHT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_sequences_side_by_side_each_get_their_own_chance() {
        let mut acceptance = Acceptance::default();
        let mut lucky = SequenceRecord::default();
        let mut unlucky = SequenceRecord::default();
        let evidence = Evidence::Repeat(8);
        for round in 0..60 {
            acceptance.learn(evidence, &mut lucky, round % 10 != 0);
            acceptance.learn(evidence, &mut unlucky, round % 10 == 0);
        }
        assert!(acceptance.chance(evidence, &lucky) > 0.8);
        assert!(acceptance.chance(evidence, &unlucky) < 0.2);
        let newcomer = acceptance.chance(evidence, &SequenceRecord::default());
        assert!((0.45..0.55).contains(&newcomer));
        assert_eq!(acceptance.chance(Evidence::Forced, &unlucky), FORCED);
    }
}
