//! Follows the leads in a timeline to the incident that they point to.

use std::ops::Range;

use super::causes::Cause;
use super::compare::MIN_REQUESTS;
use super::leads::{self, Lead, Subject};
use super::report::{Diagnosis, NONE, Onset};
use super::timeline::Timeline;

/// Of those that are only symptoms or are over, since each costs a comparison.
const MAX_LEADS: usize = 3;

impl Timeline<'_> {
    /// A lull before a burst would be a poor baseline for latency, so that goes further back.
    fn baseline_of(&self, lead: &Lead) -> Range<usize> {
        let Range { start, end } = lead.rise.baseline;
        match lead.cause() {
            Some(_) if start + MIN_REQUESTS <= end => start..end,
            _ => start.min(self.baseline_start(end))..end,
        }
    }

    /// The incident that one or more leads point to, if it is one. It began with the first of them.
    fn follow(&self, leads: &[&Lead]) -> Option<Diagnosis> {
        let first = leads.iter().min_by_key(|lead| lead.rise.began)?;
        let baseline = self.baseline_of(first);
        let began = first.rise.began;
        let raised = leads.iter().map(|lead| lead.rise.raised.start).max()?;
        let mut found = self.compare(baseline.clone(), began, raised..self.records.len());
        if !found.is_incident() {
            return None;
        }
        let main = leads
            .iter()
            .find(|lead| lead.cause().map(Cause::name) == Some(&found.cause));
        if main.unwrap_or(first).rise.is_gradual {
            found.onset = Some(Onset::Gradual);
        } else if let Some(&last) = self.splits().last().filter(|last| **last > raised)
            && let Some(since) = self.since_incident(baseline, began..last, last)
        {
            found.recovery = since.recovery;
            if since.cause == found.cause {
                found.next = since.next;
            }
        }
        Some(found)
    }

    /// An incident that lasts, or else one with a clear cause that is over.
    pub fn follow_leads(&self) -> Option<Diagnosis> {
        let leads = leads::find(self.records, &self.splits());
        let (lasting, over): (Vec<_>, Vec<_>) = leads
            .iter()
            .partition(|lead| lead.rise.raised.end == self.records.len());
        let (symptoms, mut reasons): (Vec<&Lead>, Vec<_>) = lasting
            .into_iter()
            .partition(|lead| lead.subject == Subject::Symptom);
        // Clients take turns through the day, so only a sudden rise in traffic is a lead.
        reasons.retain(|lead| lead.subject != Subject::Traffic || !lead.rise.is_gradual);
        let mut clearest: Vec<&Lead> = Vec::new();
        for lead in reasons {
            if clearest.iter().all(|known| known.subject != lead.subject) {
                clearest.push(lead);
            }
        }
        let suspects: Vec<_> = clearest.iter().filter_map(|lead| lead.cause()).collect();
        let follow = |lead| Some((lead, self.follow(&[lead])?));
        let mut borne_out: Vec<_> = clearest.into_iter().filter_map(follow).collect();
        borne_out.retain(|(lead, found)| bears_out(found, lead, &suspects));
        let leads: Vec<_> = borne_out.iter().map(|(lead, _)| *lead).collect();
        let together = Some(leads).filter(|leads| leads.len() > 1);
        let together = together.and_then(|leads| self.follow(&leads));
        let alone = borne_out.into_iter().next().map(|(_, found)| found);
        let by_symptom = || {
            let mut leads = symptoms.into_iter().take(MAX_LEADS);
            leads.find_map(|lead| self.follow(&[lead]))
        };
        together.or(alone).or_else(by_symptom).or_else(|| {
            let with_cause = over.into_iter().filter(|lead| lead.cause().is_some());
            with_cause.take(MAX_LEADS).find_map(|lead| {
                let period = lead.rise.raised.clone();
                let since = self.since_incident(self.baseline_of(lead), period.clone(), period.end);
                since.filter(|now| now.cause == NONE)
            })
        })
    }
}

/// A comparison at any point may find something. Only what a lead pointed to is dated by it. A rise
/// in traffic points to a client, with any cause but the `suspects` that have leads of their own.
fn bears_out(found: &Diagnosis, lead: &Lead, suspects: &[Cause]) -> bool {
    found.causes.iter().any(|one| match lead.cause() {
        Some(cause) => one.cause == cause.name(),
        None => !one.scope.is_whole() && suspects.iter().all(|cause| one.cause != cause.name()),
    })
}
