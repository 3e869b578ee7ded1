//! A vision tower's backends and buffers. A GPU may run its layers, and the CPU runs the rest.

use std::ops::Range;

use jitllm_container::Tensor;
use jitllm_cpu::{CpuTower, PagedWeights};
use jitllm_gpu::GpuBackend;
use jitllm_model::{Activations, Backend, Batch, BlockTable, Output, Tile, TowerSpec};
use jitllm_planner::TowerPlan;

use super::encoding::Stage;
use crate::Error;
use crate::runner::{HostWeights, ModelRunner, gpu_error};

pub struct Tower {
    pub plan: TowerPlan,
    pub gpu: Option<GpuBackend>,
    cpu: CpuTower,
    activations: Activations,
    tables: [BlockTable; 1],
    /// For each patch of the tile, what one stage hands to the next.
    rows: Vec<f32>,
}

impl Drop for Tower {
    fn drop(&mut self) {
        if let Some(gpu) = self.gpu.take() {
            gpu.close();
        }
    }
}

impl Tower {
    /// `tensors` are the tower's, in its program's order.
    pub fn open<W: PagedWeights>(
        runner: &ModelRunner<W>,
        plan: TowerPlan,
        tensors: &[Tensor],
        adapter: Option<usize>,
    ) -> Result<Self, Error> {
        let program = plan.program.clone();
        let patches = program.context;
        let cpu =
            runner
                .cpu
                .open_tower(program.clone(), tensors.to_vec(), plan.rows, plan.kv_blocks)?;
        let mut tower = Self {
            gpu: None,
            cpu,
            activations: Activations::new(&program, plan.rows),
            tables: [(0..plan.kv_blocks as u32).collect()],
            rows: vec![0.0; patches * (program.width + program.buffer_widths().token_inputs)],
            plan,
        };
        if let Some(adapter) = adapter {
            let gpu = runner.open_gpu(adapter, program, tower.plan.limits())?;
            let gpu = tower.gpu.insert(gpu);
            let pages = runner.pages();
            gpu.load(&HostWeights { tensors, pages }, tower.plan.stage(adapter))
                .and_then(|()| gpu.grow_pool(tower.plan.kv_blocks))
                .map_err(|error| gpu_error(gpu, error))?;
        }
        Ok(tower)
    }

    /// Takes these patches through one stage. A merger returns their tokens' embeddings.
    pub(super) fn run<W: PagedWeights>(
        &mut self,
        runner: &mut ModelRunner<W>,
        (spec, tile): (&TowerSpec, &Tile),
        stage: Stage,
        patches: Range<usize>,
    ) -> Result<Option<Vec<f32>>, Error> {
        let program = &*self.plan.program;
        let batch = batch_of(spec, tile, patches.clone(), &self.tables);
        let activations = &mut self.activations;
        let ends = [program.width, self.rows.len() / program.context];
        let rows = &mut self.rows[patches.start * ends[1]..patches.end * ends[1]];
        activations.load(rows, ends);
        activations.begin(&batch);
        match (stage, &mut self.gpu) {
            (Stage::Segment(index @ 1..), Some(gpu)) => {
                let run = || gpu.run(index..index + 1, &batch, activations);
                runner
                    .pages()
                    .lend_cores(run)
                    .map_err(|error| gpu_error(gpu, error))?;
            }
            (Stage::Segment(index), _) => {
                runner.cpu.run_tower(
                    &mut self.cpu,
                    &program.segments[index].ops,
                    &batch,
                    activations,
                )?;
            }
            (Stage::Merger(index), _) => {
                runner.cpu.run_tower(
                    &mut self.cpu,
                    &program.mergers[index].ops,
                    &batch,
                    activations,
                )?;
            }
        }
        if let Some(Output::Embedding(embeddings)) = activations.outputs.pop() {
            return Ok(Some(embeddings));
        }
        activations.save(rows, ends);
        Ok(None)
    }
}

/// The patches of one token are consecutive, so that any piece has whole tokens.
fn batch_of<'a>(
    spec: &TowerSpec,
    tile: &'a Tile,
    patches: Range<usize>,
    tables: &'a [BlockTable],
) -> Batch<'a> {
    let side = spec.merge_size;
    let [rows, columns] = tile.grid(spec.token_side());
    let place = |patch: usize| {
        let (token, within) = (patch / (side * side), patch % (side * side));
        [
            0,
            token / columns * side + within / side,
            token % columns * side + within % side,
        ]
    };
    let mut batch = Batch {
        tile: Some(tile),
        places: patches.clone().map(place).enumerate().collect(),
        ..Batch::default()
    };
    batch.push(&vec![0; patches.len()], patches.start, tables);
    batch.chunks[0].tile_end = rows * columns * side * side;
    batch
}
