//! The forward pass over a ragged batch.

mod attention;
mod ends;
mod feed_forward;
mod on_devices;
mod profile;
mod rope;
mod routing;
mod scratch;
mod weights;

use std::ops::Range;

use jitllm_container::{ModelFile, ModelSpec, WeightType};
use jitllm_cpu::attention::Chunk;
use jitllm_cpu::matmul::Input;
use jitllm_cpu::{Cpu, Rows};
use jitllm_proto::worker::Token;
use jitllm_sys::pool::Pool;
use profile::{Op, Profile};
use rope::Rotation;
use routing::Routing;
pub use scratch::{Capacity, Scratch, chunk_tokens, kv_shape};
use weights::{Matrix, Norm, Task, Weights};

use crate::Error;
use crate::pager::Frames;
use crate::sampler::Pick;
use crate::site::Site;

/// One step's work: prompt chunks and decode rows alike.
#[derive(Default)]
pub struct Batch<'a> {
    pub chunks: Vec<Chunk<'a>>,
    /// The chunks' tokens, end to end.
    pub tokens: Vec<u32>,
    /// The rising indexes of the tokens whose logits are wanted, and what to do with those.
    outputs: Vec<usize>,
    picks: Vec<Pick<'a>>,
}

impl<'a> Batch<'a> {
    pub fn push(
        &mut self,
        tokens: &[u32],
        position: usize,
        pages: &'a [u32],
        last: Option<Pick<'a>>,
    ) {
        self.chunks.push(Chunk {
            position,
            len: tokens.len(),
            pages,
        });
        self.tokens.extend(tokens);
        last.into_iter()
            .for_each(|pick| self.pick(self.tokens.len() - 1, pick));
    }

    pub fn pick(&mut self, token: usize, pick: Pick<'a>) {
        self.outputs.push(token);
        self.picks.push(pick);
    }
}

pub struct Model {
    weights: Weights,
    pass: Pass,
    /// Whether the context chose LongRoPE's long factors.
    pub has_long_rope: bool,
}

/// What the blocks of a forward pass share.
struct Pass {
    spec: ModelSpec,
    cpu: Cpu,
    pool: Pool,
    rotation: Rotation,
    scratch: Scratch,
    profile: Profile,
    /// The layers in a page of the host's KV.
    host_layers: usize,
    /// Rows of the residual stream in use.
    tokens: usize,
    /// What the previous block left in `delta`. The next norm adds it, while the row is in cache.
    pending: Pending,
}

#[derive(Clone, Copy)]
enum Pending {
    Nothing,
    RowPerToken,
    RowPerRoute,
}

impl Pending {
    fn add_to(
        self,
        x: &mut [f32],
        token: usize,
        (cpu, spec): (Cpu, &ModelSpec),
        delta: &Rows,
        routing: &Routing,
    ) {
        match self {
            Self::Nothing => {}
            Self::RowPerToken => cpu.add_scaled(x, delta.row(token), spec.scales.residual),
            // In the token's own order of experts, whatever the batch.
            Self::RowPerRoute => routing.of_token(token).iter().for_each(|route| {
                cpu.add_scaled(x, delta.row(route.row), route.weight * spec.scales.residual);
            }),
        }
    }
}

impl Model {
    pub fn new(file: &ModelFile, frames: Frames, capacity: Capacity) -> Result<Self, Error> {
        let spec = file.spec().clone();
        let cpu = Cpu::select().map_err(Error::Setting)?;
        let pass = Pass {
            cpu,
            pool: Pool::new(capacity.threads)
                .map_err(|error| Error::System("cannot start -threads threads", error))?,
            rotation: Rotation::new(&spec, capacity.context),
            scratch: Scratch::new(cpu, &spec, capacity),
            profile: Profile::new(),
            host_layers: spec.layers,
            tokens: 0,
            pending: Pending::Nothing,
            spec,
        };
        let has_long_rope = pass.spec.rope.long_for(capacity.context).is_some();
        Ok(Self {
            weights: Weights::new(file, frames)?,
            pass,
            has_long_rope,
        })
    }

    pub fn cpu(&self) -> Cpu {
        self.pass.cpu
    }

    pub fn frames(&self) -> &Frames {
        &self.weights.frames
    }

    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pass.pool
    }

    pub fn source(&self) -> &dyn jitllm_gpu::Source {
        &self.weights
    }

    /// The time spent in each operation since the previous call.
    pub fn take_profile(&mut self) -> Vec<(&'static str, std::time::Duration)> {
        self.pass.profile.take()
    }

    /// Writes the batch's keys and values, and returns a token for each pick, or `None` for logits that are not finite.
    /// An embedding model's tokens carry embeddings.
    pub fn forward(&mut self, batch: &Batch, site: &mut Site) -> Result<Vec<Option<Token>>, Error> {
        let Self { weights, pass, .. } = self;
        pass.host_layers = site.host_layers();
        site.busy.clear();
        if pass.host_layers > 0 {
            weights.frames.take_turn();
        }
        pass.embed(weights, batch)?;
        for (index, layer) in weights.layers[..pass.host_layers].iter().enumerate() {
            pass.project_and_store(&weights.frames, layer, index, batch, &mut site.memory)?;
            // Past the last layer's keys and values, only the tokens that sample matter.
            let only = (index + 1 == weights.layers.len() && weights.output.is_some())
                .then_some(&batch.outputs[..]);
            if only.is_some_and(<[_]>::is_empty) {
                return Ok(Vec::new());
            }
            pass.attend(&weights.frames, layer, index, batch, &site.memory, only)?;
            pass.feed_forward(&weights.frames, layer)?;
            weights.frames.take_turn();
        }
        match (&weights.output, site.stages.is_empty()) {
            (Some(output), true) => pass.pick_tokens(weights, output, batch),
            (Some(_), false) => pass.finish_on_devices(&weights.frames, batch, site),
            (None, _) => {
                pass.run_stages(&weights.frames, batch, (&[], &[]), site)?;
                Ok(pass.pool_chunks(weights, batch))
            }
        }
    }
}

impl Pass {
    /// Adds the pending output to some rows of the residual stream, and makes their norms the input.
    fn normalise(
        &mut self,
        rows: Range<usize>,
        norm: &Norm,
        types: impl Iterator<Item = WeightType>,
    ) {
        let Self {
            cpu,
            pending,
            ref spec,
            ..
        } = *self;
        let Scratch {
            x,
            input,
            delta,
            routing,
            ..
        } = &mut self.scratch;
        let items = x.first_mut(rows.end).enumerate().skip(rows.start);
        input.fill(
            (cpu, &mut self.pool),
            spec.width,
            types,
            items,
            |(token, x), out| {
                let x = &mut x[..spec.width];
                pending.add_to(x, token, (cpu, spec), delta, routing);
                norm.apply(cpu, spec.norm_epsilon, x, out);
            },
        );
        self.profile.charge(Op::Norm);
    }
}

/// Applies the biases and norms of matrices, each with its column, to the first rows of their results.
fn adjust<'a>(
    (cpu, pool): (Cpu, &mut Pool),
    spec: &ModelSpec,
    matrices: impl Iterator<Item = (&'a Matrix, usize)>,
    (out, rows): (&mut Rows, usize),
) {
    for (matrix, column) in matrices.filter(|(matrix, _)| matrix.is_adjusted()) {
        pool.for_each(out.first_mut(rows), |row, _| {
            matrix.adjust(cpu, spec.norm_epsilon, &mut row[column..])
        });
    }
}

/// Carries out the tasks in waves of those whose pages are at hand, which is one wave if all are resident.
fn multiply<'a>(
    (cpu, pool): (Cpu, &mut Pool),
    frames: &Frames,
    input: &Input,
    tasks: impl Iterator<Item = Task<'a>>,
    out: &mut Rows,
) -> Result<(), Error> {
    let mut tasks = tasks.peekable();
    while let Some(first) = tasks.next() {
        let mut wave = vec![(frames.advance_to(first.piece.page())?, first)];
        while let Some(page) = tasks.peek().map(|task| task.piece.page())
            && !wave[wave.len() - 1].0.should_end_before(page)
            && let lease = frames.request(page)
            && lease.is_ready()
        {
            wave.extend(tasks.next().map(|task| (lease, task)));
        }
        let products: Vec<_> = wave
            .iter()
            .map(|(lease, task)| task.product(lease))
            .collect();
        cpu.multiply(pool, input, &products, out);
    }
    Ok(())
}
