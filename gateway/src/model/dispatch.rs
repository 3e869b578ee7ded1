//! Which held requests the worker runs: all, unless one is on trial for killing its predecessors.

use std::time::Instant;

use jitllm_proto::worker::{Sampling, Submit, command::Kind};

use super::crashes::PROVEN_AFTER;
use super::held::{Held, Stage};
use super::process::{Death, Reason};
use super::queue::Queue;
use super::{Event, Loaded, Outcome};
use crate::ApiError;

/// What the present worker has been told of a request.
#[derive(Clone, Copy, Default)]
pub enum Standing {
    #[default]
    Unsent,
    Running {
        since: Instant,
    },
    Paused,
}

/// The deaths at which a request was running.
#[derive(Default)]
pub struct Suspicion {
    /// Since its last token.
    pub barren: u32,
    /// Since it last ran undisturbed for a while. This catches one that gets a little further each time.
    quick: u32,
}

impl Suspicion {
    /// It is a suspect from the first of these on, and goes at the second.
    const BARREN: [u32; 2] = [2, 4];
    const QUICK: [u32; 2] = [6, 8];

    fn reaches(&self, level: usize) -> bool {
        self.barren >= Self::BARREN[level] || self.quick >= Self::QUICK[level]
    }
}

impl Held {
    fn is_suspect(&self) -> bool {
        self.suspicion.reaches(0) && !self.waits_for_reader()
    }

    /// Fails if the worker has less room than the one that the request was prepared for.
    fn submits(&self, loaded: &Loaded) -> Result<Vec<Kind>, ApiError> {
        let Some(job) = &self.job else {
            return Ok(Vec::new());
        };
        let submit = |(index, sequence): (usize, u64)| {
            let (prompt, asked) = &job.prompts[index / job.choices as usize];
            let generated = &self.generated[index];
            let room =
                generated.len() + loaded.room_after(prompt.len() + generated.len(), "prompt")?;
            let choice = index as u32 % job.choices;
            Ok(Kind::Submit(Submit {
                sequence,
                prompt: prompt.clone(),
                generated: generated.clone(),
                max_tokens: (*asked).min(room as u32),
                sampling: job
                    .submit
                    .sampling
                    .map(|sampling| Sampling { choice, ..sampling }),
                ..job.submit.clone()
            }))
        };
        self.sequences
            .iter()
            .enumerate()
            .filter_map(|(index, sequence)| Some((index, (*sequence)?)))
            .map(submit)
            .collect()
    }
}

impl Queue {
    /// Makes the commands after which the worker runs just what it should.
    pub fn dispatch(&mut self, loaded: &Loaded) {
        if let Some(key) = self.on_trial {
            let mut suspect = self.held.get_mut(&key);
            suspect.iter_mut().for_each(|held| forgive(held));
            self.is_dispatched &= suspect.is_some_and(|held| held.is_suspect());
        }
        if std::mem::replace(&mut self.is_dispatched, true) {
            return;
        }
        // One that had started is likelier to be the cause, so it is tried first.
        let suspects = self.held.iter().filter(|(_, held)| held.is_suspect());
        self.on_trial = suspects
            .min_by_key(|(key, held)| (Some(**key) != self.on_trial, !held.has_started()))
            .map(|(key, _)| *key);
        let running = Standing::Running {
            since: Instant::now(),
        };
        let mut too_long = Vec::new();
        for (key, held) in self.held.iter_mut().filter(|(_, held)| held.job.is_some()) {
            match (
                held.standing,
                !held.paused && self.on_trial.is_none_or(|suspect| suspect == *key),
            ) {
                (Standing::Unsent, true) => {
                    held.standing = running;
                    match held.submits(loaded) {
                        Ok(submits) => self.commands.extend(submits),
                        Err(error) => too_long.push((*key, error)),
                    }
                }
                (Standing::Paused, true) => {
                    held.standing = running;
                    self.commands.extend(held.running().map(Kind::Resume));
                }
                (Standing::Running { .. }, false) => {
                    held.standing = Standing::Paused;
                    self.commands.extend(held.running().map(Kind::Pause));
                }
                _ => {}
            }
        }
        too_long
            .into_iter()
            .for_each(|(key, error)| self.fail(key, Outcome::Refused, error));
    }

    /// The worker has gone, and its requests wait for the next.
    pub fn interrupt(&mut self) {
        self.end_worker();
        for held in self
            .held
            .values_mut()
            .filter(|held| held.job.is_some() && !held.is_complete())
        {
            forgive(held);
            held.stage = if held.has_started() {
                Stage::Resuming
            } else {
                held.stage
            };
            held.tell(Event::Interrupted);
        }
    }

    /// Call it once the cause of that is known.
    pub fn blame(&mut self, death: &Death) {
        for held in self.held.values_mut() {
            if matches!(std::mem::take(&mut held.standing), Standing::Running { .. })
                && death.reason != Reason::Pager
            {
                held.suspicion.barren += 1;
                held.suspicion.quick += 1;
            }
        }
        self.is_dispatched = false;
        if let Some((key, held)) = self
            .on_trial
            .and_then(|key| Some((key, self.held.get(&key)?)))
            && held.suspicion.reaches(1)
        {
            let id = &self.source.id;
            let how = &death.how;
            tracing::error!(
                "request {:?} keeps ending the workers of {id}, so it fails",
                held.arrival.id
            );
            let message = format!(
                "this request keeps ending the workers of {id}, even when it runs alone: the last {how}; \
                 change it, and see the server's log"
            );
            self.fail(key, Outcome::Failed, ApiError::engine(message));
        }
    }
}

fn forgive(held: &mut Held) {
    if matches!(held.standing, Standing::Running { since } if since.elapsed() > PROVEN_AFTER) {
        held.suspicion.quick = 0;
    }
}
