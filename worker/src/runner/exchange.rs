//! The file in memory through which a model's workers hand KV blocks to each other.
//!
//! Each worker writes to a part of its own. A sender may die, and its part be freed, while a piece
//! is being read, so each piece has a checksum.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use jitllm_cpu::PagedWeights;
use jitllm_model::GroupBlock;
use jitllm_sys::mapping::{HUGE_PAGE, punch_hole};
use xxhash_rust::xxh3::xxh3_64;

use super::ModelRunner;
use crate::cache::{Piece, Restored};
use crate::progress;

pub struct Exchange {
    file: File,
    /// No offset is used twice, since the file is sparse and each part is vast.
    next_offset: u64,
    /// How much longer this step may read, so that running streams go on.
    pub read_time_left: Duration,
    /// Where a decode worker prepares the memory of its KV blocks. Other workers have none.
    pub spare_cpus: Vec<usize>,
    /// A block on its way. It is empty until the first.
    buffer: Vec<u8>,
}

impl Exchange {
    pub fn new(file: File, offset: u64, spare_cpus: Vec<usize>) -> Self {
        Self {
            file,
            next_offset: offset,
            read_time_left: Duration::ZERO,
            spare_cpus,
            buffer: Vec::new(),
        }
    }

    /// Returns room for so many bytes, which shares no page with other room.
    pub fn allocate(&mut self, bytes: u64) -> Range<u64> {
        let start = self.next_offset;
        self.next_offset += bytes.next_multiple_of(HUGE_PAGE as u64);
        start..self.next_offset
    }

    pub fn free(&self, room: Range<u64>) {
        let _ = punch_hole(&self.file, room);
    }
}

impl<W: PagedWeights> ModelRunner<W> {
    fn with_exchange<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Exchange) -> Option<T>,
    ) -> Option<T> {
        let mut exchange = self.exchange.take()?;
        exchange
            .buffer
            .resize(self.program.kv.whole_block().block_bytes(), 0);
        let result = work(self, &mut exchange);
        self.exchange = Some(exchange);
        progress::mark();
        result
    }

    /// `None` if a device or the memory fails.
    pub fn send_block(&mut self, index: usize, block: GroupBlock, offset: u64) -> Option<Piece> {
        self.with_exchange(|runner, Exchange { file, buffer, .. }| {
            runner.read_blocks(&[block], buffer).ok()?;
            file.write_all_at(buffer, offset).ok()?;
            Some(Piece {
                group: block.group,
                index,
                offset,
                checksum: xxh3_64(buffer),
            })
        })
    }

    pub(super) fn receive_block(&mut self, piece: &Piece, block: GroupBlock) -> Restored {
        let received = self.with_exchange(|runner, exchange| {
            if exchange.read_time_left.is_zero() || runner.cpu.is_preparing_block(block.block) {
                return Some(Restored::Later);
            }
            let began = Instant::now();
            let buffer = &mut exchange.buffer;
            exchange.file.read_exact_at(buffer, piece.offset).ok()?;
            if xxh3_64(buffer) != piece.checksum {
                return None;
            }
            runner.write_blocks(&[block], buffer).ok()?;
            exchange.read_time_left = exchange.read_time_left.saturating_sub(began.elapsed());
            Some(Restored::UpTo(0))
        });
        received.unwrap_or(Restored::Miss)
    }
}
