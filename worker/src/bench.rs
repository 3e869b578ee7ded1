//! The forward pass alone, without scheduler or sampling: for measuring its speed and its quality.

use std::time::{Duration, Instant};

use jitllm_container::ModelFile;
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::pager::Terms;
use jitllm_sys::mapping::Mapping;
use tokio::runtime::Handle;

use crate::Error;
use crate::model::{Batch, Capacity, Model, Scratch, chunk_tokens, kv_shape};
use crate::pager::{Application, PagerSession};

pub struct Timing {
    pub elapsed: Duration,
    pub operations: Vec<(&'static str, Duration)>,
}

/// A model with KV room for some streams, each with pages of its own.
pub struct Bench {
    model: Model,
    kv: Mapping,
    streams: Vec<Vec<u32>>,
    chunk: usize,
    vocab_size: usize,
    _lease: PagerSession,
}

impl Bench {
    /// Blocks, while another thread drives `runtime`.
    pub fn open(
        runtime: Handle,
        pager: &str,
        file: &ModelFile,
        threads: usize,
        maxmem_bytes: Option<u64>,
        streams: usize,
        context: usize,
    ) -> Result<Self, Error> {
        let (spec, pages) = (file.spec(), context.div_ceil(PAGE_TOKENS));
        let (chunk, kv_bytes) = (chunk_tokens(spec), streams * pages * kv_shape(spec).page_bytes());
        let capacity = Capacity { tokens: chunk.max(streams), context, threads };
        let mut session = PagerSession::connect(runtime, pager)?;
        let (terms, reserve_bytes) =
            (Terms { maxmem_bytes, pin: false }, (Scratch::bytes(spec, capacity) + kv_bytes) as u64);
        let (frames, _) =
            session.open(file, Application { terms, reserve_bytes, threads, patience: Duration::ZERO })?;
        Ok(Self {
            model: Model::new(file, frames, capacity)?,
            kv: Mapping::anonymous(kv_bytes)
                .map_err(|error| Error::System("cannot map the KV pool", error))?,
            streams: (0..streams * pages)
                .step_by(pages)
                .map(|first| (first as u32..).take(pages).collect())
                .collect(),
            chunk,
            vocab_size: spec.vocab_size,
            _lease: session,
        })
    }

    pub fn cpu_tier(&self) -> &'static str {
        self.model.cpu().name()
    }

    /// Feeds a stream `count` tokens from `position` on, with logits for the last.
    pub fn prefill(&mut self, stream: usize, position: usize, count: usize) -> Result<Timing, Error> {
        let tokens: Vec<_> =
            (position..position + count).map(|position| self.token(stream, position)).collect();
        self.timed(|bench| {
            for (start, tokens) in (0..).step_by(bench.chunk).zip(tokens.chunks(bench.chunk)) {
                let mut batch = Batch::default();
                batch.push(tokens, position + start, &bench.streams[stream], start + tokens.len() == count);
                bench.model.forward(&batch, &mut bench.kv, |_, _, _| {})?;
            }
            Ok(())
        })
    }

    /// Takes `steps` steps of all streams from `position` on.
    pub fn decode(&mut self, position: usize, steps: usize) -> Result<Timing, Error> {
        self.timed(|bench| {
            for position in position..position + steps {
                let mut batch = Batch::default();
                for (stream, pages) in bench.streams.iter().enumerate() {
                    batch.push(&[bench.token(stream, position)], position, pages, true);
                }
                bench.model.forward(&batch, &mut bench.kv, |_, _, _| {})?;
            }
            Ok(())
        })
    }

    /// The log-probability of each token after the one at `first`, given all before it.
    pub fn score(&mut self, tokens: &[u32], first: usize) -> Result<Vec<f32>, Error> {
        let (cpu, mut weights, mut scores) = (self.model.cpu(), vec![0.0; self.vocab_size], Vec::new());
        for (start, chunk) in (0..).step_by(self.chunk).zip(tokens[..tokens.len() - 1].chunks(self.chunk)) {
            let mut batch = Batch::default();
            batch.push(chunk, start, &self.streams[0], false);
            batch.outputs.extend(first.saturating_sub(start)..chunk.len());
            self.model.forward(&batch, &mut self.kv, |_, rows, logits| {
                for logits in (0..rows.len()).map(|row| &logits.row(row)[..self.vocab_size]) {
                    let (top, next) = (cpu.max_finite(logits), tokens[first + 1 + scores.len()]);
                    scores
                        .push(logits[next as usize] - top - cpu.exp_sum(logits, top, 1.0, &mut weights).ln());
                }
            })?;
        }
        Ok(scores)
    }

    /// Scattered over the vocabulary, so that experts are routed as variously as for text.
    fn token(&self, stream: usize, position: usize) -> u32 {
        (xxhash_rust::xxh3::xxh3_64([stream, position].map(usize::to_le_bytes).as_flattened())
            % self.vocab_size as u64) as u32
    }

    fn timed(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<Timing, Error> {
        self.model.take_profile();
        let began = Instant::now();
        work(self)?;
        Ok(Timing { elapsed: began.elapsed(), operations: self.model.take_profile() })
    }
}
