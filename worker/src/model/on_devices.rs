//! The part of a forward pass that GPUs run.

use jitllm_gpu::{Pick, Picked, Step};
use jitllm_proto::worker::Token;

use super::{Batch, Pass, Pending, Scratch};
use crate::Error;
use crate::pager::Frames;
use crate::sampler::from_device;
use crate::site::{Site, blame};

impl Pass {
    /// Without an output head, this leaves the stream in `x`.
    pub(super) fn run_stages(
        &mut self,
        frames: &Frames,
        batch: &Batch,
        (outputs, picks): (&[usize], &[Pick]),
        site: &mut Site,
    ) -> Result<Vec<Picked>, Error> {
        let Scratch {
            x,
            rope,
            delta,
            routing,
            logits,
            ..
        } = &mut self.scratch;
        let pending = std::mem::replace(&mut self.pending, Pending::Nothing);
        for (token, x) in x.first_mut(self.tokens).enumerate() {
            pending.add_to(
                &mut x[..self.spec.width],
                token,
                (self.cpu, &self.spec),
                delta,
                routing,
            );
        }
        let step = Step {
            chunks: &batch.chunks,
            rope,
            outputs,
            picks,
        };
        let mut picked = Vec::new();
        for stage in &mut site.stages {
            let began = std::time::Instant::now();
            picked = frames
                .lend_cores(|| stage.run(&step, x, logits))
                .map_err(|error| blame(stage, error))?;
            site.busy.push((stage.adapter().index, began.elapsed()));
        }
        Ok(picked)
    }

    pub(super) fn finish_on_devices(
        &mut self,
        frames: &Frames,
        batch: &Batch,
        site: &mut Site,
    ) -> Result<Vec<Option<Token>>, Error> {
        let mut tokens = vec![None; batch.picks.len()];
        let rows = batch
            .outputs
            .iter()
            .zip(batch.picks.iter().zip(&mut tokens));
        let (plain, steered): (Vec<_>, Vec<_>) =
            rows.partition(|(_, (pick, _))| pick.steer.is_none());
        let outputs: Vec<_> = plain
            .iter()
            .chain(&steered)
            .map(|(token, _)| **token)
            .collect();
        let picks: Vec<_> = plain
            .iter()
            .map(|(_, (pick, _))| pick.on_device())
            .collect();
        let picked = self.run_stages(frames, batch, (&outputs, &picks), site)?;
        plain
            .into_iter()
            .zip(picked)
            .for_each(|((_, (_, token)), picked)| *token = from_device(picked));

        let mut steered = steered.into_iter().map(|(_, row)| row);
        while let Some(stage) = site.stages.last_mut().filter(|_| steered.len() > 0) {
            self.profile.resume();
            self.sample(steered.by_ref().take(jitllm_gpu::RAW_ROWS));
            stage
                .next_logits(&mut self.scratch.logits)
                .map_err(|error| blame(stage, error))?;
        }
        Ok(tokens)
    }
}
