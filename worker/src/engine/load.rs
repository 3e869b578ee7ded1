//! Sizes an engine, reserves its memory and warms it up.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use jitllm_container::{ModelFile, ModelSpec};
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::pager::WeightLimits;
use jitllm_proto::worker::{Load, Ready};
use jitllm_sys::units::size;
use tokio::runtime::Handle;

use super::kv_pool::Growth;
use super::{Engine, Footprint};
use crate::Error;
use crate::disk_cache::DiskCache;
use crate::kv_store::KvStore;
use crate::model::{Capacity, Model, chunk_tokens, kv_shape};
use crate::pace::{Pace, position_work};
use crate::pager::{Application, PagerSession};
use crate::placement::Wish;
use crate::scheduler::{Limits, Scheduler};
use crate::site::Site;

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn unusable_cache(root: &[u8], error: &io::Error) -> Error {
    Error::Setting(format!(
        "cannot use -kv-cache {}: {error}; name a writable folder",
        path(root).display()
    ))
}

/// Finds the settings with which no worker would start, without starting one.
pub fn check_settings(spec: &ModelSpec, load: &Load) -> Result<(), Error> {
    let page_bytes = kv_shape(spec).page_bytes() as u64;
    if load.kv_bytes.is_some_and(|bytes| bytes < page_bytes) {
        let least = size(page_bytes.next_multiple_of(1 << 10));
        return Err(Error::Setting(format!(
            "-kv-mem is less than this model's KV page of {least}; raise it"
        )));
    }
    load.disk_cache.iter().try_for_each(|root| {
        DiskCache::try_out(path(root)).map_err(|error| unusable_cache(root, &error))
    })
}

pub(super) fn open_disk_cache(
    load: &Load,
    arithmetic_id: &str,
    page_bytes: usize,
) -> Result<Option<DiskCache>, Error> {
    let open = |root: &Vec<u8>| {
        DiskCache::open(path(root), load.disk_cache_bytes, arithmetic_id, page_bytes)
            .map_err(|error| unusable_cache(root, &error))
    };
    load.disk_cache.as_ref().map(open).transpose()
}

impl Engine {
    pub fn load(runtime: Handle, load: Load) -> Result<(Self, Ready), Error> {
        let file = ModelFile::open(path(&load.path))?;
        if file.digest().to_string() != load.digest {
            return Err(Error::Setting(format!(
                "{} has been replaced or changed since it was opened; send the request again",
                file.path().display()
            )));
        }
        let spec = file.spec();
        let page_bytes = kv_shape(file.spec()).page_bytes();
        check_settings(spec, &load)?;
        let mut pager = PagerSession::connect(runtime, &load.pager)?;
        let footprint @ Footprint {
            capacity,
            fixed_bytes,
            ..
        } = Footprint::of(spec, &load, pager.budget);
        let Capacity {
            tokens: step_tokens,
            threads,
            ..
        } = capacity;
        let patience = Duration::try_from_secs_f64(load.patience_seconds).unwrap_or(Duration::MAX);
        let terms = WeightLimits {
            maxmem_bytes: load.maxmem_bytes,
            pin: load.pin,
        };
        let (frames, floor_bytes) = pager.open(
            &file,
            Application {
                terms,
                reserve_bytes: fixed_bytes,
                threads,
                patience,
            },
        )?;
        let wish = Wish::surveyed(load.place.clone().unwrap_or_default())?;

        let (most_pages, placer) = footprint.pool(&file, &load, floor_bytes, wish);
        if load
            .kv_bytes
            .is_some_and(|bytes| bytes as usize / page_bytes > most_pages)
        {
            let limit = size((most_pages * page_bytes) as u64);
            tracing::warn!(
                "-host-mem leaves {limit} for KV, so that is the limit in spite of -kv-mem"
            );
        }
        let model = Model::new(&file, frames, capacity)?;
        let width = step_tokens.min(load.max_batch as usize);
        let ready = Ready {
            kv_tokens: (most_pages * PAGE_TOKENS) as u64,
            kv_bytes: (most_pages * page_bytes) as u64,
            cpu_tier: model.cpu().name().into(),
            width: width as u32,
            pager_session: pager.id,
        };
        let mut engine = Self {
            scheduler: Scheduler::new(Limits {
                width,
                step_tokens,
                chunk_tokens: if spec.traits.encoder {
                    step_tokens
                } else {
                    chunk_tokens(spec)
                },
                whole_prompts: spec.traits.encoder,
                position_work: position_work(spec),
                prefix_cache: load.prefix_cache && !spec.traits.encoder,
                end_tokens: load.end_tokens.clone(),
            }),
            store: KvStore {
                site: Site::new(spec, capacity.on_device(), most_pages)?,
                disk: None,
                read_time_left: Duration::ZERO,
                whole_page: vec![0; load.disk_cache.as_ref().map_or(0, |_| page_bytes)],
            },
            placer,
            growth: Growth {
                most_pages,
                reserved: 0,
                patience,
                refusal: None,
                starved_since: None,
            },
            pace: Pace::default(),
            blocks: Default::default(),
            short_since: None,
            clocks: Default::default(),
            busy: Vec::new(),
            model,
            pager,
            load,
        };
        engine.move_blocks(true)?;
        while engine.placer.forbids(engine.store.site.layout()) {
            if !engine.wait_for_devices()? {
                return Err(Error::NoDevice(engine.blocks.note.unwrap_or_default()));
            }
        }
        engine.model.frames().end_loading();
        Ok((engine, ready))
    }
}
