//! Puts the KV pool in memory that the pager owns, and takes over what a dead worker left there.

use std::fs::File;
use std::sync::Arc;

use jitllm_sys::mapping::Mapping;
use jitllm_sys::shared_atomics::SharedAtomics;
use xxhash_rust::xxh3::xxh3_64;

use super::Engine;
use crate::Error;
use crate::cache::Catalog;
use crate::pager::StateFiles;

impl Engine {
    /// Call it after the first placement, whose trial steps overwrite blocks.
    pub(super) fn inherit(&mut self, files: StateFiles) -> Result<(), Error> {
        let most_blocks = self.growth.most_blocks;
        let whole_bytes = most_blocks * self.runner.program.kv.whole_block().block_bytes();
        let map = || {
            let catalog = File::from(files.catalog);
            catalog.set_len(8 * Catalog::words_for(most_blocks) as u64)?;
            let words = SharedAtomics::open(catalog.into())?;
            Ok((words, Mapping::of_file(files.blocks, whole_bytes)?))
        };
        let (words, memory) =
            map().map_err(|error| Error::System("cannot map the KV pool", error))?;
        self.runner.cpu.set_kv_memory(memory);
        let catalog = Catalog::new(Arc::new(words), most_blocks);

        let mut blocks = self
            .surviving_arithmetic()
            .and_then(|arithmetic| catalog.blocks_of(arithmetic))
            .unwrap_or(0);
        catalog.set_arithmetic(0);
        self.growth.reserved_bytes += files.inherited_bytes;
        if !self.reserve_for_blocks(blocks)? {
            blocks = 0;
        }
        self.runner.cpu.free_blocks_after(blocks);
        self.reserve_for_blocks(blocks)?;
        self.scheduler.cache.keep_catalog(catalog.clone(), blocks);
        self.catalog = Some(catalog);
        self.sign_catalog();
        Ok(())
    }

    /// Tells a successor how the blocks were computed. Call it after each move of layers.
    pub(super) fn sign_catalog(&self) {
        if let Some(catalog) = &self.catalog {
            catalog.set_arithmetic(self.surviving_arithmetic().unwrap_or(0));
        }
    }

    /// `None` if part of each block is on a GPU, and so ends with the process.
    fn surviving_arithmetic(&self) -> Option<u64> {
        let id = format!("{} {}", self.arithmetic_id(), self.growth.most_blocks);
        self.runner.gpus.is_empty().then(|| xxh3_64(id.as_bytes()))
    }
}
