//! The device's memory for KV blocks: a buffer for each slot, which holds that slot of all blocks.

use std::ops::Range;

use jitllm_model::{BLOCK_TOKENS, BlockPart, KvShape, KvSlots, KvType, Program, StateSpec};
use jitllm_planner::gpu::{BufferSizes, VECTOR_VALUES, kv_layer_bytes};
use wgpu::{Buffer, BufferUsages as Usage};

use crate::Error;

use crate::device::Device;
use crate::kernel::BoundKernel;
use crate::recorder::Recorder;

/// Where a layer is in the pool.
pub struct Slot<'a> {
    pub buffer: &'a Buffer,
    pub block_bytes: usize,
    /// Within each block.
    pub offset: usize,
}

pub struct KvPool {
    slots: KvSlots,
    /// For each slot, its buffer and the kernel that copies a block within it.
    buffers: Vec<(Buffer, BoundKernel)>,

    /// Blocks to copy at the start of the next submission.
    copies: Vec<[u32; 2]>,
    /// For each shape of layer: where each value of a block is on the host, and where on the device.
    index_pairs: Vec<(KvShape, Vec<[u32; 2]>)>,
    pub tables: Buffer,
    /// Mapped between steps. The queue's own writes would allocate a buffer each time.
    pub upload: Buffer,
}

impl KvPool {
    /// Makes a pool of `blocks`. It takes over the contents of `old`, which is for the same layers.
    pub fn new(
        device: &Device,
        program: &Program,
        sizes: &BufferSizes,
        layers: Range<usize>,
        blocks: usize,
        old: Option<Self>,
    ) -> Result<Self, Error> {
        let mut old_buffers = Vec::new().into_iter();
        let mut copies = Vec::new();
        if let Some(old) = old {
            device.free(&old.tables);
            device.free(&old.upload);
            old_buffers = old.buffers.into_iter();
            copies = old.copies;
        }
        let slots = program.kv.slots(layers, kv_layer_bytes);
        let mut buffers = Vec::new();
        for bytes in &slots.bytes {
            let buffer = device.storage(blocks * bytes)?;
            if let Some((old, _)) = old_buffers.next() {
                let mut encoder = device.encoder();
                encoder.copy_buffer_to_buffer(&old, 0, &buffer, 0, old.size());
                device.submit(encoder, &[])?;
                device.free(&old);
            }
            let copy = device.bind("copy", Vec::new(), &[("cache", &buffer)])?;
            buffers.push((buffer, copy));
        }
        let table_bytes = sizes.table_bytes(blocks);
        let tables = device.storage(table_bytes)?;
        let upload = device.allocate(
            sizes.upload + table_bytes,
            Usage::MAP_WRITE | Usage::COPY_SRC,
        )?;
        device.submit(device.encoder(), &[(&upload, upload.size() as usize)])?;
        Ok(Self {
            slots,
            buffers,

            copies,
            index_pairs: Vec::new(),
            tables,
            upload,
        })
    }

    pub fn slot_of(&self, layer: usize) -> Slot<'_> {
        let (index, offset) = self.slots.place_of(layer);
        Slot {
            buffer: &self.buffers[index].0,
            block_bytes: self.slots.bytes[index],
            offset,
        }
    }

    pub fn free(self, device: &Device) {
        for (buffer, _) in &self.buffers {
            device.free(buffer);
        }
        device.free(&self.tables);
        device.free(&self.upload);
    }

    pub fn queue_copy(&mut self, from: u32, to: u32) {
        self.copies.push([from, to]);
    }

    pub fn record_copies(&mut self, recorder: &mut Recorder) {
        for [from, to] in self.copies.drain(..) {
            for ((_, kernel), bytes) in self.buffers.iter().zip(&self.slots.bytes) {
                let vectors = bytes / 16;
                recorder.run(
                    "kv_copy",
                    kernel,
                    &[from as usize, to as usize, vectors],
                    [vectors.div_ceil(64), 1],
                );
            }
        }
    }

    /// Brings these parts to their places in `out`.
    pub fn read(
        &mut self,
        device: &Device,
        read_back: &Buffer,
        parts: &[BlockPart],
        out: &mut [u8],
    ) -> Result<(), Error> {
        let mut encoder = device.encoder();
        let mut recorder = Recorder::default();
        self.record_copies(&mut recorder);
        recorder.encode(device, &mut encoder, None)?;
        let mut total = 0;
        for part in parts {
            let (buffer, offset) = self.locate(part);
            let bytes = kv_layer_bytes(part.state);
            encoder.copy_buffer_to_buffer(
                buffer,
                offset as u64,
                read_back,
                total as u64,
                bytes as u64,
            );
            total += bytes;
        }
        device.submit(encoder, &[(read_back, total)])?;
        device.read(read_back, total, |mut bytes| {
            for part in parts {
                let (on_device, rest) = bytes.split_at(kv_layer_bytes(part.state));
                bytes = rest;
                let on_host = &mut out[part.bytes.clone()];
                let Some(shape) = part.state.kv_shape() else {
                    on_host.copy_from_slice(on_device);
                    continue;
                };
                let pairs = self.index_pairs(shape).iter();
                let pairs = pairs.map(|&[host, device]| [device, host]);
                rearrange(shape.kv_type, pairs, on_device, on_host);
            }
        })
    }

    pub fn write(
        &mut self,
        device: &Device,
        parts: &[BlockPart],
        contents: &[u8],
    ) -> Result<(), Error> {
        // A write takes effect before the next submission, and so would overtake these copies.
        if !self.copies.is_empty() {
            let mut recorder = Recorder::default();
            self.record_copies(&mut recorder);
            recorder.submit(device)?;
        }
        for part in parts {
            let on_host = &contents[part.bytes.clone()];
            let mut on_device = vec![0; kv_layer_bytes(part.state)];
            match part.state.kv_shape() {
                None => on_device.copy_from_slice(on_host),
                Some(shape) => {
                    let pairs = self.index_pairs(shape).iter().copied();
                    rearrange(shape.kv_type, pairs, on_host, &mut on_device);
                }
            }
            let (buffer, offset) = self.locate(part);
            device.write(buffer, offset, &on_device)?;
        }
        Ok(())
    }

    fn locate(&self, part: &BlockPart) -> (&Buffer, usize) {
        let slot = self.slot_of(part.layer);
        (
            slot.buffer,
            part.block as usize * slot.block_bytes + slot.offset,
        )
    }

    fn index_pairs(&mut self, shape: KvShape) -> &[[u32; 2]] {
        let known = self
            .index_pairs
            .iter()
            .position(|(known, _)| *known == shape);
        let index = known.unwrap_or_else(|| {
            self.index_pairs.push((shape, pair_indexes(shape)));
            self.index_pairs.len() - 1
        });
        &self.index_pairs[index].1
    }
}

/// `shaders/cache.wgsl` describes the device's form.
fn pair_indexes(shape: KvShape) -> Vec<[u32; 2]> {
    let padded = shape.head_size.next_multiple_of(VECTOR_VALUES);
    let is_latent = shape.latent_size.is_some();
    let key_rows = if is_latent { 0 } else { BLOCK_TOKENS };
    let value_bytes = shape.kv_type.value_bytes();
    let head_bytes = kv_layer_bytes(StateSpec::Full(shape)) / shape.kv_heads;
    let scales = (key_rows + BLOCK_TOKENS) * padded * value_bytes;
    let mut pairs = Vec::new();
    for head in 0..shape.kv_heads {
        let mut pair = |host: usize, within_head: usize| {
            let device = head * head_bytes + within_head;
            pairs.push([host, device].map(|offset| (offset / value_bytes) as u32));
        };
        for token in 0..BLOCK_TOKENS {
            for dim in 0..shape.head_size {
                let key_vector = dim / VECTOR_VALUES * BLOCK_TOKENS + token;
                let key = key_vector * VECTOR_VALUES + dim % VECTOR_VALUES;
                let value = (key_rows + token) * padded + dim;
                if !is_latent {
                    pair(shape.key_offset(head, token, dim), key * value_bytes);
                }
                pair(shape.value_offset(head, token, dim), value * value_bytes);
            }
            for slab in 0..shape.scaled_slabs() {
                let (word, half) = match is_latent {
                    true => (slab / 2, slab % 2),
                    false => (slab % shape.key_slabs(), slab / shape.key_slabs()),
                };
                let device = scales + 4 * (word * BLOCK_TOKENS + token) + 2 * half;
                for byte in 0..2 {
                    pair(shape.scale_offset(head, token, slab) + byte, device + byte);
                }
            }
        }
    }
    pairs
}

/// For each pair, moves the value at its first index in `from` to its second index in `to`.
fn rearrange(kv_type: KvType, pairs: impl Iterator<Item = [u32; 2]>, from: &[u8], to: &mut [u8]) {
    fn each<T: Copy>(pairs: impl Iterator<Item = [u32; 2]>, from: &[T], to: &mut [T]) {
        for [source, target] in pairs {
            to[target as usize] = from[source as usize];
        }
    }
    match kv_type {
        KvType::F16 => each(pairs, from.as_chunks::<2>().0, to.as_chunks_mut().0),
        KvType::Q8_0 => each(pairs, from, to),
    }
}
