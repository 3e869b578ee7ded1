//! Where a model's blocks run, and the memory of their KV. The first blocks are on the host.

use std::ops::Range;

use jitllm_container::ModelSpec;
use jitllm_gpu::{Capacity, Counts, Source, Stage};
use jitllm_sys::mapping::Mapping;

use crate::Error;
use crate::model::kv_shape;

/// The blocks on one adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub adapter: usize,
    pub layers: Range<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// In the order of their layers, which reach the model's last.
    pub parts: Vec<Part>,
    /// The size of each device's KV pool.
    pub pages: usize,
}

impl Layout {
    pub fn device_blocks(&self) -> usize {
        self.parts.iter().map(|part| part.layers.len()).sum()
    }
}

pub struct Site {
    spec: ModelSpec,
    capacity: Capacity,
    layout: Layout,
    /// Address space for the host's part of the whole pool. A page is touched only once the pager has granted it.
    pub memory: Mapping,
    /// One for each part.
    pub stages: Vec<Stage>,
    /// Each adapter's time in the last step.
    pub busy: Vec<(usize, std::time::Duration)>,
    /// Of stages that have gone.
    past: Counts,
}

/// Says which device an error is from.
pub fn blame(stage: &Stage, error: jitllm_gpu::Error) -> Error {
    match error {
        jitllm_gpu::Error::Source(why) => Error::Paging(why),
        error => Error::Device {
            adapter: stage.adapter().index,
            allocated: stage.allocated_bytes(),
            error,
        },
    }
}

impl Site {
    /// With all blocks on the host.
    pub fn new(spec: &ModelSpec, capacity: Capacity, most_pages: usize) -> Result<Self, Error> {
        let memory = Mapping::anonymous(most_pages * kv_shape(spec).page_bytes())
            .map_err(|error| Error::System("cannot map the KV pool", error))?;
        let (layout, stages, busy, past) = Default::default();
        Ok(Self {
            spec: spec.clone(),
            capacity,
            layout,
            memory,
            stages,
            busy,
            past,
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn host_layers(&self) -> usize {
        self.spec.layers - self.layout.device_blocks()
    }

    /// Of all layers, as the host lays them out.
    pub fn page_bytes(&self) -> usize {
        kv_shape(&self.spec).page_bytes()
    }

    pub fn host_page_bytes(&self) -> usize {
        self.host_layers() * kv_shape(&self.spec).layer_bytes()
    }

    pub fn counts(&self) -> Counts {
        self.stages
            .iter()
            .map(Stage::counts)
            .fold(self.past, Counts::plus)
    }

    /// Changes with anything that changes the bits of KV.
    pub fn arithmetic(&self) -> String {
        let describe = |stage: &Stage| {
            let adapter = stage.adapter();
            format!(
                ", {:?} on {} {} {:?}",
                stage.layers(),
                adapter.name,
                adapter.driver,
                adapter.features
            )
        };
        "host".to_owned() + &self.stages.iter().map(describe).collect::<String>()
    }

    /// Moves blocks, and empties every page. After an error, the site is of no use until it is arranged again.
    pub fn arrange(&mut self, layout: Layout, source: &dyn Source) -> Result<(), Error> {
        self.memory.release_after(0);
        self.layout = layout;
        let Self {
            layout: Layout { parts, pages },
            stages,
            past,
            ..
        } = self;
        let place = |stage: &Stage| {
            parts
                .iter()
                .position(|part| part.adapter == stage.adapter().index)
        };
        // All that leaves goes first, so that no device holds more than the larger of its two shares.
        for mut stage in std::mem::take(stages) {
            if place(&stage).is_some_and(|at| stage.keep(parts[at].layers.clone()).is_ok()) {
                stages.push(stage);
            } else {
                *past = past.plus(stage.counts());
                stage.close();
            }
        }
        stages.sort_by_key(place);
        for (at, Part { adapter, layers }) in parts.iter().enumerate() {
            if stages.get(at).and_then(place) != Some(at) {
                let opened = Stage::open(*adapter, &self.spec, self.capacity);
                stages.insert(
                    at,
                    opened.map_err(|error| Error::Device {
                        adapter: *adapter,
                        allocated: 0,
                        error,
                    })?,
                );
            }
            let stage = &mut stages[at];
            let loaded = stage
                .load(source, layers.clone())
                .and_then(|()| stage.grow_pool(*pages));
            loaded
                .and_then(|()| stage.warm_up())
                .map_err(|error| blame(stage, error))?;
        }
        Ok(())
    }

    /// Pages keep their contents.
    pub fn grow_device_pools(&mut self, pages: usize) -> Result<(), Error> {
        self.layout.pages = pages;
        self.stages
            .iter_mut()
            .try_for_each(|stage| stage.grow_pool(pages).map_err(|error| blame(stage, error)))
    }

    fn on_host(&self, page: u32) -> Range<usize> {
        page as usize * self.host_page_bytes()..(page as usize + 1) * self.host_page_bytes()
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        let source = self.on_host(from);
        let target = self.on_host(to);
        self.memory.copy_within(source, target.start);
        self.stages
            .iter_mut()
            .for_each(|stage| stage.copy_page(from, to));
    }

    /// Gathers all layers of a page.
    pub fn read_page(&mut self, page: u32, whole: &mut [u8]) -> Result<(), Error> {
        let on_host = self.on_host(page);
        let size = kv_shape(&self.spec).layer_bytes();
        whole[..on_host.len()].copy_from_slice(&self.memory[on_host]);
        self.stages.iter_mut().try_for_each(|stage| {
            let Range { start, end } = stage.layers();
            stage
                .read_page(page, &mut whole[start * size..end * size])
                .map_err(|error| blame(stage, error))
        })
    }

    pub fn write_page(&mut self, page: u32, whole: &[u8]) -> Result<(), Error> {
        let on_host = self.on_host(page);
        let size = kv_shape(&self.spec).layer_bytes();
        self.memory[on_host.clone()].copy_from_slice(&whole[..on_host.len()]);
        self.stages.iter_mut().try_for_each(|stage| {
            let Range { start, end } = stage.layers();
            stage
                .write_page(page, &whole[start * size..end * size])
                .map_err(|error| blame(stage, error))
        })
    }
}
