//! The forward pass over a ragged batch.

mod attention;
mod feed_forward;
mod on_devices;
mod profile;
mod rope;
mod routing;
mod scratch;
mod weights;

use std::iter::once;
use std::ops::Range;
use std::sync::PoisonError;

use jitllm_container::{ModelFile, ModelSpec, WeightType};
use jitllm_cpu::attention::Chunk;
use jitllm_cpu::matmul::Input;
use jitllm_cpu::{Cpu, Rows};
use jitllm_proto::worker::Token;
use jitllm_sys::pool::Pool;
use profile::{Op, Profile};
use rope::Rotation;
use routing::Routing;
use scratch::LOGIT_ROWS;
pub use scratch::{Capacity, Scratch, chunk_tokens, kv_shape};
use weights::{Task, Weights};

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
    pub fn push(&mut self, tokens: &[u32], position: usize, pages: &'a [u32], last: Option<Pick<'a>>) {
        self.chunks.push(Chunk { position, len: tokens.len(), pages });
        self.tokens.extend(tokens);
        last.into_iter().for_each(|pick| self.pick(self.tokens.len() - 1, pick));
    }

    pub fn pick(&mut self, token: usize, pick: Pick<'a>) {
        self.outputs.push(token);
        self.picks.push(pick);
    }
}

pub struct Model {
    weights: Weights,
    pass: Pass,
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
        let (spec, cpu) = (file.spec().clone(), Cpu::select().map_err(Error::Setting)?);
        let pass = Pass {
            cpu,
            pool: Pool::new(capacity.threads)
                .map_err(|error| Error::System("cannot start -threads threads", error))?,
            rotation: Rotation::new(&spec.rope, spec.head_size),
            scratch: Scratch::new(cpu, &spec, capacity),
            profile: Profile::new(),
            host_layers: spec.layers,
            tokens: 0,
            pending: Pending::Nothing,
            spec,
        };
        Ok(Self { weights: Weights::new(file, frames)?, pass })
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
    pub fn forward(&mut self, batch: &Batch, site: &mut Site) -> Result<Vec<Option<Token>>, Error> {
        let Self { weights, pass } = self;
        pass.host_layers = site.host_layers();
        site.busy.clear();
        if pass.host_layers > 0 {
            weights.frames.take_turn();
        }
        pass.embed(weights, batch)?;
        for (index, layer) in weights.layers[..pass.host_layers].iter().enumerate() {
            pass.project_and_store(&weights.frames, layer, index, batch, &mut site.memory)?;
            // Past the last layer's keys and values, only the tokens that sample matter.
            let only = (index + 1 == weights.layers.len()).then_some(&batch.outputs[..]);
            if only.is_some_and(<[_]>::is_empty) {
                return Ok(Vec::new());
            }
            pass.attend(&weights.frames, layer, index, batch, &site.memory, only)?;
            pass.feed_forward(&weights.frames, layer)?;
            weights.frames.take_turn();
        }
        if !site.stages.is_empty() {
            return pass.finish_on_devices(&weights.frames, batch, site);
        }
        let mut tokens = vec![None; batch.picks.len()];
        for start in (0..pass.tokens).step_by(LOGIT_ROWS) {
            let rows = start..pass.tokens.min(start + LOGIT_ROWS);
            pass.logits(weights, rows.clone())?;
            pass.sample(batch.picks[rows.clone()].iter().zip(&mut tokens[rows]));
        }
        Ok(tokens)
    }
}

impl Pass {
    fn embed(&mut self, weights: &Weights, batch: &Batch) -> Result<(), Error> {
        self.profile.resume();
        (self.tokens, self.pending) = (batch.tokens.len(), Pending::Nothing);
        let Scratch { x, rope, attention, .. } = &mut self.scratch;
        let positions: Vec<_> =
            batch.chunks.iter().flat_map(|chunk| chunk.position..chunk.position + chunk.len).collect();
        for piece in weights.embedding.pieces() {
            let rows = x.first_mut(self.tokens).zip(rope.first_mut(self.tokens));
            let tokens = batch.tokens.iter().map(|token| *token as usize).zip(&positions).zip(rows);
            let tokens: Vec<_> = tokens.filter(|((token, _), _)| piece.has_row(*token)).collect();
            if tokens.is_empty() {
                continue;
            }
            let lease = weights.frames.lease(piece.page())?;
            let bytes = piece.bytes(&lease);
            self.pool.for_each(tokens.into_iter(), |((token, position), (x, table)), _| {
                piece.read_row(bytes, token, x);
                x[..self.spec.width].iter_mut().for_each(|value| *value *= self.spec.scales.embedding);
                self.rotation.fill(*position, table);
            });
        }
        attention.set_layers(self.host_layers);
        if self.host_layers > 0 {
            attention.plan(&batch.chunks);
        }
        self.profile.charge(Op::Embed);
        Ok(())
    }

    /// Adds the pending output to some rows of the residual stream, and makes their norms the input.
    fn normalise(&mut self, rows: Range<usize>, norm: &[f32], types: impl Iterator<Item = WeightType>) {
        let Self { cpu, pending, ref spec, .. } = *self;
        let Scratch { x, input, delta, routing, .. } = &mut self.scratch;
        let items = x.first_mut(rows.end).enumerate().skip(rows.start);
        input.fill((cpu, &mut self.pool), spec.width, types, items, |(token, x), out| {
            let x = &mut x[..spec.width];
            pending.add_to(x, token, (cpu, spec), delta, routing);
            cpu.rms_norm(x, norm, spec.norm_epsilon, out);
        });
        self.profile.charge(Op::Norm);
    }

    fn logits(&mut self, weights: &Weights, rows: Range<usize>) -> Result<(), Error> {
        self.normalise(rows.clone(), &weights.output_norm, once(weights.output.ty()));
        let Scratch { input, logits, .. } = &mut self.scratch;
        multiply(
            (self.cpu, &mut self.pool),
            &weights.frames,
            input,
            weights.output.times(0..rows.len(), 0, 0),
            logits,
        )?;
        self.profile.charge(Op::Logits);
        Ok(())
    }

    /// Takes a row of `logits` for each pick.
    fn sample<'a>(
        &mut self,
        picks: impl ExactSizeIterator<Item = (&'a Pick<'a>, &'a mut Option<Token>)> + Send,
    ) {
        let (Scratch { logits, samplers, .. }, scale) = (&mut self.scratch, self.spec.scales.logits);
        self.pool.for_each(logits.first_mut(picks.len()).zip(picks), |(logits, (pick, token)), thread| {
            let logits = &mut logits[..self.spec.vocab_size];
            if scale != 1.0 {
                logits.iter_mut().for_each(|logit| *logit *= scale);
            }
            *token = samplers[thread]
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .sample(self.cpu, logits, pick);
        });
        self.profile.charge(Op::Sample);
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
        let products: Vec<_> = wave.iter().map(|(lease, task)| task.product(lease)).collect();
        cpu.multiply(pool, input, &products, out);
    }
    Ok(())
}
