//! The forward pass alone, without the scheduler: for measuring its speed and its quality.

use std::time::{Duration, Instant};

use jitllm_container::ModelFile;
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::pager::WeightLimits;
use jitllm_proto::worker::{LayerPlacement, Place, Sampling};
use jitllm_sys::units::size;
use tokio::runtime::Handle;

use crate::Error;
use crate::model::{Batch, Capacity, Model, Scratch, chunk_tokens, kv_shape};
use crate::pager::{Application, PagerSession};
use crate::placement::{Placer, Wish};
use crate::sampler::Pick;
use crate::site::{Site, blame};

pub struct Setup {
    pub threads: usize,
    pub maxmem_bytes: Option<u64>,
    pub place: Place,
    pub streams: usize,
    pub context: usize,
}

pub struct Timing {
    pub elapsed: Duration,
    /// On the host.
    pub operations: Vec<(&'static str, Duration)>,
}

/// A model with KV room for some streams, each with pages of its own.
pub struct Bench {
    model: Model,
    site: Site,
    pub blocks: LayerPlacement,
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
        setup: Setup,
    ) -> Result<Self, Error> {
        let Setup {
            threads,
            maxmem_bytes,
            place,
            streams,
            context,
        } = setup;
        if file.spec().traits.pooling.is_some() {
            return Err(Error::Setting(format!(
                "{} makes embeddings and no text; name another model",
                file.path().display()
            )));
        }
        let spec = file.spec();
        let each = context.div_ceil(PAGE_TOKENS);
        let wish = Wish::surveyed(place)?;
        let chunk = chunk_tokens(spec);
        let pages = streams * each;
        let capacity = Capacity {
            tokens: chunk.max(streams),
            context,
            threads,
        };
        let mut pager = PagerSession::connect(runtime, pager)?;
        let mut kv_bytes = if wish.views().is_empty() {
            (pages * kv_shape(spec).page_bytes()) as u64
        } else {
            0
        };
        let terms = WeightLimits {
            maxmem_bytes,
            pin: false,
        };
        let reserve_bytes = Scratch::bytes(spec, capacity) as u64 + kv_bytes;
        let (frames, _) = pager.open(
            file,
            Application {
                terms,
                reserve_bytes,
                threads,
                patience: Duration::ZERO,
            },
        )?;

        let model = Model::new(file, frames, capacity)?;
        let mut site = Site::new(spec, capacity.on_device(), pages)?;
        let mut placer = Placer::new(
            jitllm_gpu::Footprint::of(file, capacity.on_device()),
            wish,
            pages,
        );
        while let Err(error) = site.arrange(
            placer.reserve_layout(&mut pager, site.layout(), pages)?,
            model.source(),
        ) {
            placer.learn_from(error, site.layout())?;
        }
        placer.settle(&mut pager, site.layout())?;
        let blocks = placer.blocks(site.layout(), pages);
        let on_host = (pages * site.host_page_bytes()) as u64;
        if placer.forbids(site.layout()) {
            return Err(Error::NoDevice(blocks.note.unwrap_or_default()));
        } else if !pager.resize(&mut kv_bytes, on_host)? {
            return Err(Error::Setting(format!(
                "there is no room for {} of KV; raise -host-mem",
                size(on_host)
            )));
        }
        let streams = (0..pages)
            .step_by(each)
            .map(|first| (first as u32..).take(each).collect())
            .collect();
        Ok(Self {
            model,
            site,
            blocks,
            streams,
            chunk,
            vocab_size: spec.vocab_size,
            _lease: pager,
        })
    }

    /// The time that `work` spends in each kernel of the devices. Timing them slows it down.
    pub fn profile_kernels(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<Timing, Error>,
    ) -> Result<Vec<(&'static str, Duration)>, Error> {
        let mut totals: Vec<(&str, Duration)> = Vec::new();
        if self.site.stages.is_empty() {
            return Ok(totals);
        }
        self.site
            .stages
            .iter_mut()
            .try_for_each(|stage| stage.start_profile().map_err(|error| blame(stage, error)))?;
        work(self)?;
        for (name, time) in self
            .site
            .stages
            .iter_mut()
            .flat_map(jitllm_gpu::Stage::end_profile)
        {
            match totals.iter_mut().find(|(known, _)| *known == name) {
                Some((_, total)) => *total += time,
                None => totals.push((name, time)),
            }
        }
        Ok(totals)
    }

    pub fn cpu_tier(&self) -> &'static str {
        self.model.cpu().name()
    }

    /// Feeds a stream `count` tokens from `position` on, with logits for the last.
    pub fn prefill(
        &mut self,
        stream: usize,
        position: usize,
        count: usize,
    ) -> Result<Timing, Error> {
        let tokens: Vec<_> = (position..position + count)
            .map(|position| self.token(stream, position))
            .collect();
        self.timed(|bench| {
            for (start, tokens) in (0..).step_by(bench.chunk).zip(tokens.chunks(bench.chunk)) {
                let mut batch = Batch::default();
                batch.push(
                    tokens,
                    position + start,
                    &bench.streams[stream],
                    (start + tokens.len() == count).then_some(Pick::GREEDY),
                );
                bench.model.forward(&batch, &mut bench.site)?;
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
                    batch.push(
                        &[bench.token(stream, position)],
                        position,
                        pages,
                        Some(Pick::GREEDY),
                    );
                }
                bench.model.forward(&batch, &mut bench.site)?;
            }
            Ok(())
        })
    }

    /// The log-probability of each token after the one at `first`, given all before it.
    pub fn score(&mut self, tokens: &[u32], first: usize) -> Result<Vec<f32>, Error> {
        let settings = Sampling {
            logprobs: Some(0),
            ..Sampling::default()
        };
        let mut scores = Vec::new();
        for (start, chunk) in (0..)
            .step_by(self.chunk)
            .zip(tokens[..tokens.len() - 1].chunks(self.chunk))
        {
            let mut batch = Batch::default();
            batch.push(chunk, start, &self.streams[0], None);
            for token in first.saturating_sub(start)..chunk.len() {
                batch.pick(
                    token,
                    Pick {
                        settings,
                        given: Some(tokens[start + token + 1]),
                        ..Pick::GREEDY
                    },
                );
            }
            let picked = self.model.forward(&batch, &mut self.site)?;
            scores.extend(
                picked
                    .into_iter()
                    .map(|token| token.map_or(f32::NAN, |token| token.logprob)),
            );
        }
        Ok(scores)
    }

    /// Scattered over the vocabulary, so that experts are routed as variously as for text.
    fn token(&self, stream: usize, position: usize) -> u32 {
        (xxhash_rust::xxh3::xxh3_64([stream, position].map(usize::to_le_bytes).as_flattened())
            % self.vocab_size as u64) as u32
    }

    fn timed(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<Timing, Error> {
        self.model.take_profile();
        let began = Instant::now();
        work(self)?;
        Ok(Timing {
            elapsed: began.elapsed(),
            operations: self.model.take_profile(),
        })
    }
}
