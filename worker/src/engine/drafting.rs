//! Sets up an engine's drafters, and brings them into its steps.

use jitllm_container::ModelFile;

use jitllm_proto::worker::{Load, Speculate};
use tokio::runtime::Handle;

use super::draft_model::DraftModel;

use super::{Engine, Reporter};
use crate::Error;
use crate::scheduler::StepPlan;
use crate::speculation::{Drafter, PredictionHead, Settings, Speculator, USUAL_DRAFT_TOKENS};

#[derive(Default)]
pub struct Drafting {
    /// `None` with `-speculate off`.
    pub speculator: Option<Speculator>,
    pub model: Option<Box<DraftModel>>,
    pub head: Option<PredictionHead>,
}

/// The drafter that is a model, of which there is one at most.
fn modelled<'a>(
    model: &'a mut Option<Box<DraftModel>>,
    head: &'a mut Option<PredictionHead>,
) -> Option<&'a mut dyn Drafter> {
    match (model, head) {
        (Some(model), _) => Some(&mut **model),
        (None, head) => Some(head.as_mut()?),
    }
}

impl Engine {
    pub(super) fn start_drafting(
        &mut self,
        runtime: Handle,
        load: &Load,
        file: &ModelFile,
        drafts_others_bytes: u64,
    ) -> Result<(), Error> {
        let mode = load.speculate();
        if mode == Speculate::Off || file.spec().pooling().is_some() {
            return Ok(());
        }
        let settings = Settings {
            most_tokens: load
                .draft_tokens
                .map_or(USUAL_DRAFT_TOKENS, |most| most as usize),
            is_fixed: mode != Speculate::Auto && load.draft_tokens.is_some(),
            uses_ngrams: matches!(mode, Speculate::Auto | Speculate::Ngram),
            keeps_replies: load.prefix_cache,
        };
        self.drafting.speculator = Some(Speculator::new(settings, &self.costs));
        if self.runner.program.predicts() {
            let step = self.costs.decode_step_seconds();
            let row = self.costs.prefill_token_seconds();
            self.drafting.head = Some(PredictionHead::new(step, row));
        }
        if let Some(draft) = &load.draft {
            let (engine, _) = Self::load_beside(
                runtime,
                (**draft).clone(),
                Reporter::none(),
                drafts_others_bytes,
            )?;
            self.drafting.model = Some(Box::new(DraftModel::new(engine)));
        }
        Ok(())
    }

    /// Whether it is another engine's draft model.
    pub(super) fn is_drafter(&self) -> bool {
        self.reporter.is_none()
    }

    pub fn draft_engine(&mut self) -> Option<&mut Self> {
        self.drafting.model.as_mut().map(|model| &mut model.engine)
    }

    /// The model goes on if its draft model fails.
    pub(super) fn on_draft(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if let Some(model) = &mut self.drafting.model {
            model.attempt(work);
        }
    }

    /// Beside a prompt no row is free, and streams must stay smooth, so such a step has no drafts.
    pub(super) fn most_draft_tokens(&self, plan: &StepPlan) -> usize {
        let speculator = self.drafting.speculator.as_ref();
        speculator
            .filter(|_| plan.prefill_work == 0.0)
            .map_or(0, Speculator::most_tokens)
    }

    /// Returns whether a model was asked for guesses.
    pub(super) fn draft(&mut self, plan: &StepPlan) -> Result<bool, Error> {
        let Drafting {
            speculator: Some(speculator),
            model,
            head,
        } = &mut self.drafting
        else {
            return Ok(false);
        };
        let model = modelled(model, head);
        speculator.draft(
            plan,
            &mut self.scheduler,
            &mut self.runner,
            model,
            &self.costs,
        )
    }

    pub(super) fn forget_ended(&mut self) {
        let Drafting {
            speculator,
            model,
            head,
        } = &mut self.drafting;
        for request in self.scheduler.take_ended() {
            if let Some(speculator) = speculator {
                speculator.forget(&request);
            }
            if let Some(model) = modelled(model, head) {
                model.forget(&request);
            }
        }
    }
}
