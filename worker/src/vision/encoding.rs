//! One tile on its way through the tower, in pieces that fit between steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_cpu::PagedWeights;
use jitllm_model::{Program, Tile, TowerSpec};

use super::{TileKey, Tower};
use crate::Error;
use crate::runner::ModelRunner;

/// Fewer patches would take hardly less time, since the weights must be read.
const LEAST_PATCHES: usize = 16;

/// An index into the program's segments or mergers. All patches pass it before any passes the next.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Segment(usize),
    Merger(usize),
}

/// The seconds that a patch lately took in each kind of stage.
#[derive(Default)]
pub struct PieceCosts {
    /// The size of the tile that they were measured on.
    patches: usize,
    seconds: [Option<f64>; 4],
}

impl PieceCosts {
    fn of(&mut self, stage: Stage, patches: usize) -> &mut Option<f64> {
        if self.patches != patches {
            *self = Self {
                patches,
                ..Self::default()
            };
        }
        &mut self.seconds[match stage {
            Stage::Segment(0) => 0,
            Stage::Segment(index) => 1 + index % 2,
            Stage::Merger(_) => 3,
        }]
    }
}

pub struct Encoding {
    pub key: TileKey,
    pub began: Instant,
    pub embeddings: Vec<f32>,
    tile: Arc<Tile>,
    patches: usize,
    /// Those still to come, with the next one last.
    stages: Vec<Stage>,
    /// The patches that have passed the next stage.
    done: usize,
}

fn stages_of(program: &Program) -> Vec<Stage> {
    let mut stages = vec![Stage::Segment(0)];
    for layer in 0..program.layers() {
        stages.extend(program.segments_of(layer..layer + 1).map(Stage::Segment));
        let mergers =
            (0..program.mergers.len()).filter(|index| program.mergers[*index].layer == layer);
        stages.extend(mergers.map(Stage::Merger));
    }
    stages.reverse();
    stages
}

impl Encoding {
    /// Its `embeddings` will have `len` values.
    pub fn new(key: TileKey, tile: Arc<Tile>, spec: &TowerSpec, tower: &Tower, len: usize) -> Self {
        Self {
            key,
            began: Instant::now(),
            embeddings: vec![0.0; len],
            patches: tile.grid(spec.patch_size).iter().product(),
            tile,
            stages: stages_of(&tower.plan.program),
            done: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.stages.is_empty()
    }

    /// Runs at least one piece, and more while there is `time`. Unless that `is_strict`, pieces
    /// keep their most efficient size.
    pub fn advance<W: PagedWeights>(
        &mut self,
        runner: &mut ModelRunner<W>,
        (spec, tower, costs): (&TowerSpec, &mut Tower, &mut PieceCosts),
        time: Duration,
        is_strict: bool,
    ) -> Result<(), Error> {
        let per_token = spec.patches_per_token();
        let least = LEAST_PATCHES
            .next_multiple_of(per_token)
            .min(tower.plan.rows);
        let began = Instant::now();
        let mut is_first = true;
        while let Some(&stage) = self.stages.last() {
            let cost = costs.of(stage, self.patches);
            let left = time.saturating_sub(began.elapsed()).as_secs_f64();
            let affordable = match *cost {
                _ if left == 0.0 => 0,
                _ if !is_strict => usize::MAX,
                Some(seconds) => (left / seconds) as usize / per_token * per_token,
                None => least,
            };
            if affordable < least && !is_first {
                break;
            }
            is_first = false;
            let len = affordable.clamp(least, tower.plan.rows);
            let patches = self.done..self.patches.min(self.done + len);
            let piece_began = Instant::now();
            let merged = tower.run(runner, (spec, &self.tile), stage, patches.clone())?;
            // The last few patches of a stage say little about a full piece.
            if patches.len() == len || cost.is_none() {
                *cost = Some(piece_began.elapsed().as_secs_f64() / patches.len() as f64);
            }
            if let (Stage::Merger(index), Some(merged)) = (stage, merged) {
                let mergers = &tower.plan.program.mergers;
                let width = merged.len() / (patches.len() / per_token);
                let slots = self.embeddings.chunks_exact_mut(width);
                let own =
                    slots.skip(patches.start / per_token * mergers.len() + mergers[index].index);
                for (slot, embedding) in own.step_by(mergers.len()).zip(merged.chunks_exact(width))
                {
                    slot.copy_from_slice(embedding);
                }
            }
            self.done = patches.end % self.patches;
            self.stages.pop_if(|_| self.done == 0);
        }
        Ok(())
    }
}
