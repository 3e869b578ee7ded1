//! Consecutive blocks on one device, with their KV.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::time::Duration;

use jitllm_container::ModelSpec;
use jitllm_cpu::Rows;
use jitllm_cpu::attention::Chunk;
use jitllm_devices::Adapter;
use wgpu::{Buffer, BufferUsages as Usage};

use crate::block::{Block, Head, Loader, Norm, Pass, Pending};
use crate::cache::{Cache, layer_bytes, layout_pairs};
use crate::device::{Counts, Device};
use crate::plan::{Plan, RESULT_BYTES};
use crate::product::WIDTHS;
use crate::recorder::{Recorder, Timer};
use crate::scratch::{RAW_ROWS, Scratch, Sizes, panels, stream_width};
use crate::{Capacity, Error, Pick, Picked, Source, Step};

const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

/// What is sized by the pool.
struct Pool {
    /// One for each block, in order.
    caches: Vec<Cache>,
    tables: Buffer,
    /// Mapped between steps. The queue's own writes would allocate a buffer each time.
    upload: Buffer,
}

/// After an error that is not the [`Source`]'s, a stage only returns that error, and is to be closed.
pub struct Stage {
    spec: ModelSpec,
    capacity: Capacity,
    scratch: Scratch,
    read_back: Buffer,
    settle: Norm,
    blocks: BTreeMap<usize, Block>,
    head: Option<Head>,
    pool: Option<Pool>,
    /// Pages to copy at the start of the next submission.
    copies: Vec<(u32, u32)>,
    layout: Vec<(u32, u32)>,
    words: Vec<u32>,
    /// The last step's plan, and its outputs whose logits the host has yet to get.
    unread: (Plan, Range<usize>),
    timer: Option<Timer>,
    device: Device,
}

/// From rows of `stride` floats, of which `width` matter.
fn copy_rows(bytes: &[u8], stride: usize, rows: &mut Rows, width: usize) {
    for (row, bytes) in rows
        .first_mut(bytes.len() / (4 * stride))
        .zip(bytes.chunks_exact(4 * stride))
    {
        bytemuck::cast_slice_mut(&mut row[..width]).copy_from_slice(&bytes[..4 * width]);
    }
}

fn no_pool() -> Error {
    Error::Failed("it has no KV pool".into())
}

impl Stage {
    /// Opens the adapter with this index, for no blocks yet.
    pub fn open(index: usize, spec: &ModelSpec, capacity: Capacity) -> Result<Self, Error> {
        Self::on(Device::open(index)?, spec, capacity)
    }

    pub(crate) fn on(device: Device, spec: &ModelSpec, capacity: Capacity) -> Result<Self, Error> {
        let sizes = Sizes::of(spec, capacity);
        let scratch = Scratch::new(&device, &sizes)?;
        let (blocks, head, pool, copies, words, unread, timer) = Default::default();
        Ok(Self {
            read_back: device.allocate(sizes.read_back, Usage::MAP_READ | Usage::COPY_DST)?,
            settle: Loader {
                device: &device,
                scratch: &scratch,
                spec,
            }
            .settle()?,
            layout: layout_pairs(spec),
            spec: spec.clone(),
            capacity,
            scratch,
            blocks,
            head,
            pool,
            copies,
            words,
            unread,
            timer,
            device,
        })
    }

    pub fn adapter(&self) -> &Adapter {
        &self.device.adapter
    }

    pub fn layers(&self) -> Range<usize> {
        let first = self.blocks.keys().next().copied().unwrap_or(0);
        first..first + self.blocks.len()
    }

    pub fn counts(&self) -> Counts {
        self.device.counts()
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.device.allocated_bytes()
    }

    pub fn check(&self) -> Result<(), Error> {
        self.device.check()
    }

    /// Drops it on another thread, because that waits for a device which may never answer.
    pub fn close(self) {
        let (done, closed) = std::sync::mpsc::sync_channel(1);
        let _ = std::thread::Builder::new()
            .spawn(move || done.send(jitllm_sys::panics::contain(|| drop(self))));
        let _ = closed.recv_timeout(CLOSE_DEADLINE);
    }

    /// Frees the pool, and the weights of all blocks but these.
    pub fn keep(&mut self, layers: Range<usize>) -> Result<(), Error> {
        let device = &self.device;
        device.check()?;
        for (_, block) in self
            .blocks
            .extract_if(.., |layer, _| !layers.contains(layer))
        {
            block.buffers().for_each(|buffer| device.free(buffer));
        }
        let head = self.head.take_if(|_| layers.end < self.spec.layers);
        head.iter()
            .flat_map(Head::buffers)
            .for_each(|buffer| device.free(buffer));
        if let Some(Pool {
            caches,
            tables,
            upload,
        }) = self.pool.take()
        {
            caches
                .iter()
                .map(|cache| &cache.buffer)
                .chain([&tables, &upload])
                .for_each(|buffer| device.free(buffer));
        }
        self.copies.clear();
        device.submit(device.encoder(), &[])
    }

    /// Uploads those of these blocks that it lacks. The model's last block brings the output head, if it has one.
    pub fn load(&mut self, source: &dyn Source, layers: Range<usize>) -> Result<(), Error> {
        let loader = Loader {
            device: &self.device,
            scratch: &self.scratch,
            spec: &self.spec,
        };
        for layer in layers.clone() {
            if let Entry::Vacant(place) = self.blocks.entry(layer) {
                place.insert(loader.block(source, layer)?);
            }
        }
        if layers.end == self.spec.layers
            && self.head.is_none()
            && self.spec.traits.pooling.is_none()
        {
            self.head = Some(loader.head(source)?);
        }
        Ok(())
    }

    /// Makes or enlarges the pool. Pages keep their contents.
    pub fn grow_pool(&mut self, pages: usize) -> Result<(), Error> {
        let device = &self.device;
        let mut old = Vec::new().into_iter();
        if let Some(Pool {
            caches,
            tables,
            upload,
        }) = self.pool.take()
        {
            [tables, upload]
                .iter()
                .for_each(|buffer| device.free(buffer));
            old = caches.into_iter();
        }
        let table_bytes = self.capacity.table_bytes(pages);
        let tables = device.storage(table_bytes)?;
        let mut caches = Vec::new();
        for layer in self.layers() {
            let cache = Cache::new((device, &self.scratch), (&self.spec, layer), &tables, pages)?;
            if let Some(Cache { buffer, .. }) = old.next() {
                let mut encoder = device.encoder();
                encoder.copy_buffer_to_buffer(&buffer, 0, &cache.buffer, 0, buffer.size());
                device.submit(encoder, &[])?;
                device.free(&buffer);
            }
            caches.push(cache);
        }
        let upload_bytes = Sizes::of(&self.spec, self.capacity).upload + table_bytes;
        let upload = device.allocate(upload_bytes, Usage::MAP_WRITE | Usage::COPY_SRC)?;
        device.submit(device.encoder(), &[(&upload, upload.size() as usize)])?;
        self.pool = Some(Pool {
            caches,
            tables,
            upload,
        });
        Ok(())
    }

    /// Runs every kernel once, since some drivers compile on first use. This overwrites page 0.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        let mut x = Rows::new(2, self.spec.width);
        let rope = Rows::new(2, self.spec.rope_floats());
        self.copy_page(0, 0);
        for kernel in 0..WIDTHS.len() {
            let chunks = &[Chunk {
                position: 0,
                len: if kernel == 1 {
                    self.capacity.tokens.min(2)
                } else {
                    1
                },
                pages: &[0],
            }];
            self.run_with(
                &Step {
                    chunks,
                    rope: &rope,
                    outputs: &[0],
                    picks: &[Pick::GREEDY],
                },
                &mut x,
                &mut Rows::new(0, 0),
                Some(kernel),
            )?;
        }
        Ok(())
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        self.copies.push((from, to));
    }

    fn record_copies(
        copies: &mut Vec<(u32, u32)>,
        recorder: &mut Recorder,
        spec: &ModelSpec,
        pool: &Pool,
    ) {
        for copy in copies.drain(..) {
            pool.caches
                .iter()
                .for_each(|cache| cache.record_copy(recorder, spec, copy));
        }
    }

    /// Fills `layers` with this stage's part of a page, as the host lays it out.
    pub fn read_page(&mut self, page: u32, layers: &mut [u8]) -> Result<(), Error> {
        let pool = self.pool.as_ref().ok_or_else(no_pool)?;
        let size = layer_bytes(&self.spec);
        let mut encoder = self.device.encoder();
        Self::record_copies(
            &mut self.copies,
            &mut Recorder::new(&mut encoder, None),
            &self.spec,
            pool,
        );
        for (at, cache) in (0..).step_by(size).zip(&pool.caches) {
            encoder.copy_buffer_to_buffer(
                &cache.buffer,
                u64::from(page) * size as u64,
                &self.read_back,
                at,
                size as u64,
            );
        }
        let bytes = pool.caches.len() * size;
        let host_size = layers.len() / pool.caches.len();
        self.device.submit(encoder, &[(&self.read_back, bytes)])?;
        self.device.read(&self.read_back, bytes, |bytes| {
            for (from, to) in bytes
                .chunks_exact(size)
                .zip(layers.chunks_exact_mut(host_size))
            {
                let from = from.as_chunks::<2>().0;
                let to = to.as_chunks_mut().0;
                self.layout
                    .iter()
                    .for_each(|(host, device)| to[*host as usize] = from[*device as usize]);
            }
        })
    }

    pub fn write_page(&mut self, page: u32, layers: &[u8]) -> Result<(), Error> {
        let pool = self.pool.as_ref().ok_or_else(no_pool)?;
        let size = layer_bytes(&self.spec);
        if !self.copies.is_empty() {
            let mut encoder = self.device.encoder();
            Self::record_copies(
                &mut self.copies,
                &mut Recorder::new(&mut encoder, None),
                &self.spec,
                pool,
            );
            self.device.submit(encoder, &[])?;
        }
        let mut to = vec![[0; 2]; size / 2];
        for (from, cache) in layers
            .chunks_exact(layers.len() / pool.caches.len())
            .zip(&pool.caches)
        {
            let from = from.as_chunks().0;
            self.layout
                .iter()
                .for_each(|(host, device)| to[*device as usize] = from[*host as usize]);
            self.device
                .write(&cache.buffer, page as usize * size, to.as_flattened())?;
        }
        Ok(())
    }

    /// Takes the residual stream `x` through the blocks. With the output head, it returns a token for each
    /// pick, and the first [`RAW_ROWS`] of the further outputs in `logits`, unscaled. Otherwise it leaves the stream
    /// in `x` for the next stage.
    pub fn run(
        &mut self,
        step: &Step,
        x: &mut Rows,
        logits: &mut Rows,
    ) -> Result<Vec<Picked>, Error> {
        self.device.count_step();
        self.run_with(step, x, logits, None)
    }

    pub(crate) fn run_with(
        &mut self,
        step: &Step,
        x: &mut Rows,
        logits: &mut Rows,
        forced: Option<usize>,
    ) -> Result<Vec<Picked>, Error> {
        self.device.check()?;
        let Self {
            spec,
            device,
            scratch,
            words,
            read_back,
            ..
        } = self;
        let pool = self.pool.as_ref().ok_or_else(no_pool)?;
        let stride = stream_width(spec);
        let tokens: usize = step.chunks.iter().map(|chunk| chunk.len).sum();
        words.clear();
        for token in 0..tokens {
            words.extend(bytemuck::cast_slice::<_, u32>(&x.row(token)[..spec.width]));
            words.resize((token + 1) * stride, 0);
        }
        let plan = Plan::write(spec, step, words);
        device.fill(&pool.upload, bytemuck::cast_slice(words))?;

        let mut encoder = device.encoder();
        let parts = [
            (0..plan.words.start, scratch.get("x")),
            (plan.words.clone(), scratch.get("plan")),
            (plan.tables.clone(), &pool.tables),
        ];
        for (words, buffer) in parts {
            encoder.copy_buffer_to_buffer(
                &pool.upload,
                4 * words.start as u64,
                buffer,
                0,
                4 * words.len() as u64,
            );
        }
        let mut pass = Pass {
            recorder: Recorder::new(&mut encoder, self.timer.as_mut()),
            spec,
            plan: &plan,
            forced,
        };
        Self::record_copies(&mut self.copies, &mut pass.recorder, spec, pool);
        for (index, (block, cache)) in self.blocks.values().zip(&pool.caches).enumerate() {
            block.record(
                &mut pass,
                cache,
                if index == 0 {
                    Pending::Nothing
                } else {
                    Pending::FeedForward
                },
            );
        }
        let mut raw = step.picks.len()..step.picks.len();
        let (result, bytes) = if let Some(head) = &self.head {
            head.record(&mut pass, step.picks.len());
            raw.end = step.outputs.len().min(raw.start + RAW_ROWS);
            if !raw.is_empty() {
                head.record_logits(&mut pass, raw.clone());
            }
            ("results", step.picks.len().max(1) * RESULT_BYTES)
        } else {
            self.settle
                .record(&mut pass, Pending::FeedForward, 0, tokens);
            ("x", 4 * tokens * stride)
        };
        drop(pass);
        encoder.copy_buffer_to_buffer(scratch.get(result), 0, read_back, 0, bytes as u64);
        let raw_bytes = 4 * raw.len() * panels(spec.vocab_size);
        if raw_bytes > 0 {
            encoder.copy_buffer_to_buffer(
                scratch.get("logits"),
                0,
                read_back,
                bytes as u64,
                raw_bytes as u64,
            );
        }
        device.submit(
            encoder,
            &[
                (read_back, bytes + raw_bytes),
                (&pool.upload, pool.upload.size() as usize),
            ],
        )?;
        self.unread = (plan, raw.end..step.outputs.len());

        let picked = device.read(read_back, bytes + raw_bytes, |all| {
            let (bytes, raw) = all.split_at(bytes);
            copy_rows(raw, panels(spec.vocab_size), logits, spec.vocab_size);
            if self.head.is_some() {
                return step
                    .picks
                    .iter()
                    .zip(bytes.chunks_exact(RESULT_BYTES))
                    .map(|(pick, result)| pick.read(spec, result))
                    .collect();
            }
            copy_rows(bytes, stride, x, spec.width);
            Vec::new()
        })?;
        self.timer
            .iter_mut()
            .try_for_each(|timer| timer.collect(device))?;
        Ok(picked)
    }

    /// Fills `logits` with the next [`RAW_ROWS`] of the last step's, if there are more. That takes a submission.
    pub fn next_logits(&mut self, logits: &mut Rows) -> Result<(), Error> {
        let Self {
            spec,
            device,
            read_back,
            unread: (plan, unread),
            ..
        } = self;
        let rows = unread.start..unread.end.min(unread.start + RAW_ROWS);
        let Some(head) = self.head.as_ref().filter(|_| !rows.is_empty()) else {
            return Ok(());
        };
        let mut encoder = device.encoder();
        let bytes = 4 * rows.len() * panels(spec.vocab_size);
        unread.start = rows.end;
        head.record_logits(
            &mut Pass {
                recorder: Recorder::new(&mut encoder, None),
                spec,
                plan,
                forced: None,
            },
            rows,
        );
        encoder.copy_buffer_to_buffer(self.scratch.get("logits"), 0, read_back, 0, bytes as u64);
        device.submit(encoder, &[(read_back, bytes)])?;
        device.read(read_back, bytes, |bytes| {
            copy_rows(bytes, panels(spec.vocab_size), logits, spec.vocab_size)
        })
    }

    /// Times each kernel from now on, if the device can. That slows steps down.
    pub fn start_profile(&mut self) -> Result<(), Error> {
        Timer::new(&self.device).map(|timer| self.timer = timer)
    }

    pub fn end_profile(&mut self) -> Vec<(&'static str, Duration)> {
        self.timer
            .take()
            .map(|timer| timer.totals)
            .unwrap_or_default()
    }
}
