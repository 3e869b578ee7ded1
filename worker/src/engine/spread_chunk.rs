//! Takes a tile whose tokens all see each other through the language model between steps, a
//! segment at a time. As a part of one step, it would hold up running streams.

use std::time::{Duration, Instant};

use super::Engine;
use crate::Error;
use crate::scheduler::StepPlan;

/// Its keys and values go to blocks that are reserved and not yet valid, so it can be dropped.
pub(super) struct SpreadChunk {
    /// The sequence, its position, and the count of preemptions, after which its blocks may differ.
    identity: (u64, usize, u64),
    next_segment: usize,
    /// What one segment hands to the next.
    rows: Vec<f32>,
    reserved_bytes: u64,
}

impl Engine {
    /// Runs at least one segment, and more while time is `spare`. False if no chunk waits for it.
    pub(super) fn spread_chunk(&mut self, spare: Option<Duration>) -> Result<bool, Error> {
        let (Some(spare), Some((plan, position))) = (spare, self.scheduler.spread_chunk()) else {
            self.drop_spread_chunk()?;
            return Ok(false);
        };
        let began = Instant::now();
        let identity = (
            plan.sequences[0].id,
            position,
            self.scheduler.totals.preemptions,
        );
        let outcome = match self.begin_spreading(identity, &plan)? {
            true => self.run_segments(&plan, spare),
            false => self.run_and_commit(&plan),
        };
        self.record_encoding(began.elapsed(), None, true);
        if let Err(error) = outcome {
            self.drop_spread_chunk()?;
            self.recover(&plan, error)?;
        }
        Ok(true)
    }

    /// Goes on with this chunk if it is under way. False if there is no memory to spread it.
    fn begin_spreading(
        &mut self,
        identity: (u64, usize, u64),
        plan: &StepPlan,
    ) -> Result<bool, Error> {
        if self
            .spread
            .as_ref()
            .is_some_and(|own| own.identity == identity)
        {
            return Ok(true);
        }
        self.drop_spread_chunk()?;
        let len = self.scheduler.batch(plan).tokens.len() * self.runner.handed_width();
        let mut reserved_bytes = 0;
        if self.pager.resize(&mut reserved_bytes, 4 * len as u64)? {
            self.spread = Some(SpreadChunk {
                identity,
                next_segment: 0,
                rows: vec![0.0; len],
                reserved_bytes,
            });
        }
        Ok(self.spread.is_some())
    }

    fn run_segments(&mut self, plan: &StepPlan, spare: Duration) -> Result<(), Error> {
        let Some(chunk) = &mut self.spread else {
            return Ok(());
        };
        let batch = self.scheduler.batch(plan);
        let began = Instant::now();
        // No row has an output, so the head has nothing to do.
        while chunk.next_segment < self.runner.program.head() {
            let before = began.elapsed();
            self.runner
                .run_segment(chunk.next_segment, &batch, &mut chunk.rows)?;
            chunk.next_segment += 1;
            if 2 * began.elapsed() - before > spare {
                return Ok(());
            }
        }
        self.scheduler.commit(plan, Vec::new(), &mut self.runner);
        self.drop_spread_chunk()
    }

    pub(super) fn drop_spread_chunk(&mut self) -> Result<(), Error> {
        if let Some(mut bytes) = self.spread.take().map(|chunk| chunk.reserved_bytes) {
            self.pager.resize(&mut bytes, 0)?;
        }
        Ok(())
    }
}
