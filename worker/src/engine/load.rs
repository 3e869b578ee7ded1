//! Sizes an engine, reserves its memory and warms it up.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use jitllm_container::ModelFile;
use jitllm_cpu::KERNEL_VERSION;
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::worker::{Load, Ready};
use jitllm_sys::mapping::Mapping;
use jitllm_sys::units::size;
use tokio::runtime::Handle;

use super::Engine;
use crate::Error;
use crate::disk_cache::DiskCache;
use crate::kv_store::KvStore;
use crate::model::{Batch, Capacity, Model, Scratch, chunk_tokens, kv_shape};
use crate::pace::{Pace, position_work};
use crate::pager::PagerSession;
use crate::sampler::Sampler;
use crate::scheduler::{Limits, Scheduler};

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A third of what the model leaves of the budget. More than 32 contexts would only hoard old prompts,
/// and less than one would refuse prompts for which there is memory.
fn default_pool_pages(spare_bytes: u64, page_bytes: usize, context: usize) -> usize {
    let (spare, one_context) = (spare_bytes as usize / page_bytes + 1, context.div_ceil(PAGE_TOKENS));
    (spare / 3).clamp(one_context, 32 * one_context.max(64)).min(spare)
}

impl Engine {
    pub fn load(runtime: Handle, load: Load) -> Result<(Self, Ready), Error> {
        let file = ModelFile::open(path(&load.path))?;
        if file.digest().to_string() != load.digest {
            return Err(Error::Setting(format!(
                "{} changed while it was being loaded; try again",
                file.path().display()
            )));
        }
        let (spec, page_bytes) = (file.spec(), kv_shape(file.spec()).page_bytes());
        if load.kv_bytes.is_some_and(|bytes| bytes < page_bytes as u64) {
            let least = size((page_bytes as u64).next_multiple_of(1 << 10));
            return Err(Error::Setting(format!(
                "-kv-mem is less than this model's KV page of {least}; raise it"
            )));
        }
        let (context, threads, max_batch) =
            (load.context as usize, load.threads as usize, load.max_batch as usize);
        let chunk_tokens = chunk_tokens(spec);
        let step_tokens =
            (max_batch + chunk_tokens).min(load.max_batch_tokens.map_or(usize::MAX, |most| most as usize));
        let capacity = Capacity { tokens: step_tokens, context, threads };
        let fixed_bytes = (Scratch::bytes(spec, capacity)
            + threads * Sampler::bytes(spec.vocab_size)
            + load.disk_cache.as_ref().map_or(0, |_| DiskCache::bytes(page_bytes, context))
            + page_bytes) as u64;

        let mut pager = PagerSession::connect(runtime, &load.pager)?;
        let (frames, budget) = pager.open(&file, fixed_bytes)?;
        let spare_bytes = budget - file.weight_bytes() - fixed_bytes;
        let most_pages = match load.kv_bytes {
            Some(bytes) => bytes.min(spare_bytes + page_bytes as u64) as usize / page_bytes,
            None => default_pool_pages(spare_bytes, page_bytes, context),
        };
        if load.kv_bytes.is_some_and(|bytes| bytes as usize / page_bytes > most_pages) {
            tracing::warn!(
                "-host-mem leaves {} for KV, so that is the limit in spite of -kv-mem",
                size(spare_bytes)
            );
        }
        let mut model = Model::new(&file, frames, capacity)?;
        let mut memory = Mapping::anonymous(most_pages * page_bytes)
            .map_err(|e| Error::System("cannot map the KV pool", e))?;

        let arithmetic_id = format!("{KERNEL_VERSION} {} host {}", model.cpu().name(), file.digest());
        let open = |root: &Vec<u8>| {
            DiskCache::open(path(root), load.disk_cache_bytes, &arithmetic_id, page_bytes).map_err(|error| {
                Error::Setting(format!(
                    "cannot use -kv-cache {}: {error}; name a writable folder",
                    path(root).display()
                ))
            })
        };
        let disk = load.disk_cache.as_ref().map(open).transpose()?;

        let mut time_step = |tokens: usize| {
            let (mut batch, began) = (Batch::default(), Instant::now());
            batch.push(&vec![0; tokens], 0, &[0], true);
            model.forward(&batch, &mut memory, |_, _, _| {});
            began.elapsed()
        };
        let tokens = step_tokens.min(PAGE_TOKENS / 2);
        let many = time_step(tokens);
        let pace = Pace::new(load.itl_target_seconds, time_step(1), tokens, many);

        let width = max_batch.min(step_tokens);
        let mut scheduler = Scheduler::new(Limits {
            width,
            step_tokens,
            chunk_tokens,
            position_work: position_work(spec),
            prefix_cache: load.prefix_cache,
            end_tokens: load.end_tokens,
        });
        scheduler.add_pages(1);
        let ready = Ready {
            kv_tokens: (most_pages * PAGE_TOKENS) as u64,
            kv_bytes: (most_pages * page_bytes) as u64,
            cpu_tier: model.cpu().name().into(),
            width: width as u32,
        };
        let store = KvStore { memory, page_bytes, disk, read_time_left: Duration::ZERO };
        let samplers = (0..threads).map(|_| Default::default()).collect();
        let vocab_size = spec.vocab_size;
        Ok((
            Self { model, scheduler, store, pace, samplers, pager, vocab_size, most_pages, refused_at: None },
            ready,
        ))
    }
}
