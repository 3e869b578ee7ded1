//! Puts a diagnosis into words, for the terminal, the page and the alert alike.

use super::causes::Cause;
use super::report::{Diagnosis, NONE, Onset, TOO_FEW_REQUESTS};
use super::scope::Scope;

/// A longer list of keys is cut.
const MOST_KEYS: usize = 6;

impl Diagnosis {
    pub fn is_incident(&self) -> bool {
        ![NONE, TOO_FEW_REQUESTS].contains(&self.cause.as_str())
    }

    /// Whether it has a cause that neither a busy hour nor another model's trouble brings about.
    pub(crate) fn has_own_cause(&self) -> bool {
        let borrowed = [Cause::PrefillInterference, Cause::OtherModel];
        let mut others = Cause::OF_LOAD.into_iter().chain(borrowed);
        let is_borrowed = others.any(|cause| cause.name() == self.cause);
        self.is_incident() && (!is_borrowed || self.scope.key.is_some())
    }

    /// What follows the time at which it began.
    pub fn how_it_began(&self) -> String {
        if self.onset == Some(Onset::Gradual) {
            return "gradually".into();
        }
        let is_before = |change: &&crate::Change| Some(change.at) <= self.split;
        let before = || self.changes.iter().filter(is_before);
        // A restart says less than what came with it.
        let telling = before().rfind(|change| change.kind != "start");
        match telling.or(before().next_back()) {
            Some(change) => format!("at once, after {change}"),
            None => "at once".into(),
        }
    }

    pub fn for_whom(&self) -> String {
        let keys = &self.affected_keys;
        let groups = self.groups.iter();
        let all_keys = groups.filter(|one| one.by == "key" && one.requests[1] > 0);
        let model = &self.model;
        if keys.is_empty() || keys.len() >= all_keys.count() {
            return format!("all clients of model {model}");
        }
        let named = keys[..keys.len().min(MOST_KEYS)].join(", ");
        match keys.len() {
            1 => format!("key {named} of model {model}"),
            ..=MOST_KEYS => format!("keys {named} of model {model}"),
            count => format!(
                "keys {named} and {} more, of model {model}",
                count - MOST_KEYS
            ),
        }
    }

    /// It starts with the first cause's name.
    pub fn why(&self) -> String {
        let causes = self.causes.iter().map(|one| {
            let share = match self.causes.len() {
                1 => String::new(),
                _ => format!(" ({:.0}%)", 100.0 * one.share),
            };
            format!("{}{share} in {}", one.cause, one.scope)
        });
        match self.causes.is_empty() {
            true => self.cause.clone(),
            false => Vec::from_iter(causes).join("; "),
        }
    }

    /// Where only some clients were looked at, a cause that all of them have lies in just those.
    pub(crate) fn confine_to(&mut self, filter: &Scope) {
        let scopes = self.causes.iter_mut().map(|one| &mut one.scope);
        for scope in scopes.chain(self.onset.map(|_| &mut self.scope)) {
            scope.key = filter.key.clone().or(scope.key.take());
            scope.revision = filter.revision.clone().or(scope.revision.take());
            scope.route = filter.route.clone().or(scope.route.take());
            // A request may have two workers, and the cause lie in the other.
            scope.worker = scope.worker.take().or(filter.worker.clone());
        }
        self.write_verdict();
    }

    pub(super) fn write_verdict(&mut self) {
        self.verdict = match self.split.filter(|_| self.is_incident()) {
            Some(began) => format!(
                "{} rose for {}: {}. It began at {began:.0}, {}. Cause: {}. {}",
                self.symptom,
                self.for_whom(),
                self.rise,
                self.how_it_began(),
                self.why(),
                self.next
            ),
            None => self.next.clone(),
        };
    }
}
