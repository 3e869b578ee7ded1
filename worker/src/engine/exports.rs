//! Writes what a prefill worker has computed to the exchange file, within the budget.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use super::Engine;
use crate::Error;
use crate::cache::Parcel;
use crate::scheduler::{Outgoing, StepPlan};

/// By sequence. An export outlasts its sequence, until the gateway says that it has been read.
pub type Exports = HashMap<u64, Export>;

#[derive(Default)]
pub struct Export {
    rooms: Vec<Range<u64>>,
    reserved_bytes: u64,
}

impl Engine {
    /// Call it when the plan has run, before it is committed. Returns the sequences whose state
    /// found no room, and which their receivers will compute instead.
    pub(super) fn export(&mut self, plan: &StepPlan) -> Result<Vec<u64>, Error> {
        let mut failed = Vec::new();
        for outgoing in self.scheduler.outgoing(plan) {
            let began = Instant::now();
            let id = outgoing.id;
            let parcel = self.write_parcel(outgoing)?;
            if parcel.is_none() {
                failed.push(id);
            }
            let seconds = began.elapsed().as_secs_f64();
            self.scheduler
                .note_exported(id, parcel.unwrap_or(Parcel::NO_MORE), seconds);
        }
        Ok(failed)
    }

    fn write_parcel(&mut self, outgoing: Outgoing) -> Result<Option<Parcel>, Error> {
        let block_bytes = self.runner.program.kv.whole_block().block_bytes() as u64;
        let bytes = outgoing.blocks.len() as u64 * block_bytes;
        let export = self.exports.entry(outgoing.id).or_default();
        let total = export.reserved_bytes + bytes;
        let is_reserved = self.pager.resize(&mut export.reserved_bytes, total)?;
        let Some(exchange) = self.runner.exchange.as_mut().filter(|_| is_reserved) else {
            return Ok(None);
        };
        let room = exchange.allocate(bytes);
        let offsets = (room.start..).step_by(block_bytes as usize);
        export.rooms.push(room);
        let blocks = outgoing.blocks.into_iter().zip(offsets);
        let pieces =
            blocks.map(|((index, block), offset)| self.runner.send_block(index, block, offset));
        Ok(pieces.collect::<Option<_>>().map(|pieces| Parcel {
            pieces,
            ..outgoing.parcel
        }))
    }

    pub(super) fn drop_export(&mut self, id: u64) -> Result<(), Error> {
        if let Some(mut export) = self.exports.remove(&id)
            && let Some(exchange) = &self.runner.exchange
        {
            for room in export.rooms {
                exchange.free(room);
            }
            self.pager.resize(&mut export.reserved_bytes, 0)?;
        }
        Ok(())
    }
}
