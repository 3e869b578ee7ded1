//! A mark is one override of one model, with the time at which it was set. So what several servers
//! know can be merged: of two marks, the later holds.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::overrides::{OverrideChange, Overrides};

/// An override that was taken back keeps its time, or an earlier mark would return.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    #[serde(flatten)]
    pub overrides: Overrides,
    #[serde(default)]
    set_at: Times,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Times {
    disabled: Option<Timestamp>,
    budget: Option<Timestamp>,
    place: Option<Timestamp>,
}

impl Marks {
    /// Returns the change that takes this one back.
    pub fn set(&mut self, change: OverrideChange) -> OverrideChange {
        let times = [
            (change.disabled.is_some(), &mut self.set_at.disabled),
            (change.budget.is_some(), &mut self.set_at.budget),
            (change.place.is_some(), &mut self.set_at.place),
        ];
        for (_, time) in times.into_iter().filter(|(is_set, _)| *is_set) {
            // The clock may have been put back.
            let just_after = time.and_then(|last| last.checked_add(SignedDuration::new(0, 1)).ok());
            *time = just_after.max(Some(Timestamp::now()));
        }
        change.apply(&mut self.overrides)
    }

    /// Gives a time to marks that were written by hand, or by a version that stored none.
    pub fn date(&mut self, written_at: Timestamp) {
        let times = [
            (self.overrides.disabled, &mut self.set_at.disabled),
            (self.overrides.budget.is_some(), &mut self.set_at.budget),
            (self.overrides.place.is_some(), &mut self.set_at.place),
        ];
        for (_, time) in times.into_iter().filter(|(is_set, _)| *is_set) {
            time.get_or_insert(written_at);
        }
    }

    /// Takes those of `other` that are later, and says whether there were any.
    pub fn merge(&mut self, other: &Self) -> bool {
        let before = self.set_at.clone();
        if other.set_at.disabled > before.disabled {
            self.set_at.disabled = other.set_at.disabled;
            self.overrides.disabled = other.overrides.disabled;
        }
        if other.set_at.budget > before.budget {
            self.set_at.budget = other.set_at.budget;
            self.overrides.budget = other.overrides.budget;
        }
        if other.set_at.place > before.place {
            self.set_at.place = other.set_at.place;
            self.overrides.place.clone_from(&other.overrides.place);
        }
        self.set_at != before
    }
}
