//! An open device. Every allocation, submission and read-back passes through here, and is counted.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use jitllm_devices::{Adapter, Kind};
use jitllm_planner::gpu::FILLING_WORKGROUPS;
use jitllm_sys::panics::contain;
use wgpu::{Buffer, BufferUsages as Usage, MapMode};

use crate::Error;
use crate::adapter::{self, Features};
use crate::faults::Faults;
use crate::variants::{KernelKind, Variant, Variants};
use crate::vulkan;

/// For each submission.
const DEADLINE: Duration = Duration::from_secs(60);
const SOFTWARE_DEADLINE: Duration = Duration::from_secs(3600);
/// A software driver has few cores to fill, and pays for each workgroup.
const SOFTWARE_WORKGROUPS: usize = 16;
/// Writes wait in host memory until they are submitted, so no more than this may pile up.
const MAX_STAGED: u64 = 16 << 20;
/// Anything larger gets an allocation of its own, so that freeing it returns the memory.
const SHARED_ALLOCATION_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub submissions: u64,
    pub read_backs: u64,
    pub read_back_bytes: u64,
    /// Buffers, staging buffers, bind groups and pipelines.
    pub allocations: u64,
}

impl Counts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            submissions: self.submissions + other.submissions,
            read_backs: self.read_backs + other.read_backs,
            read_back_bytes: self.read_back_bytes + other.read_back_bytes,
            allocations: self.allocations + other.allocations,
        }
    }
}

/// A compiled kernel, with the names of its buffers in the order of their bindings.
#[derive(Clone)]
pub struct Kernel {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub buffers: Vec<String>,
}

pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub adapter: Adapter,
    pub features: Features,
    /// They are set before any kernel is bound.
    pub variants: Variants,
    pub faults: Faults,
    /// Work of fewer workgroups than this is split.
    pub filling_workgroups: usize,
    /// Starts the names of its pipelines, as a driver's tools show them.
    pub label_prefix: &'static str,
    /// By template and variables.
    pub kernels: RefCell<HashMap<String, Kernel>>,
    /// The first error. wgpu reports them to a callback, and later ones only follow from it.
    failure: Arc<OnceLock<Error>>,
    counts: Cell<Counts>,
    staged: Cell<u64>,
    allocated: Cell<u64>,
    steps: Cell<u64>,
    /// Submissions that nobody has waited for yet.
    running: RefCell<Vec<wgpu::SubmissionIndex>>,
}

impl Device {
    /// With the plain variants.
    pub fn open(index: usize) -> Result<Self, Error> {
        let found = &adapter::find(index)?;
        let features = Features::of(found);
        let mut wanted = wgpu::Features::SUBGROUP
            | wgpu::Features::SHADER_F16
            | wgpu::Features::TIMESTAMP_QUERY
            | wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES;
        wanted.set(
            wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
            features.coop_side.is_some(),
        );
        let request = found.request_device(&wgpu::DeviceDescriptor {
            required_features: found.features() & wanted | wgpu::Features::IMMEDIATES,
            experimental_features: vulkan::experimental_features(),
            required_limits: found.limits(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: SHARED_ALLOCATION_BYTES
                    ..SHARED_ALLOCATION_BYTES,
            },
            ..Default::default()
        });
        let (raw, queue) = pollster::block_on(request)
            .map_err(|error| Error::DeviceFailed(format!("it does not open: {error}")))?;
        let failure = Arc::new(OnceLock::new());
        let on_error = failure.clone();
        let on_loss = failure.clone();
        raw.on_uncaptured_error(Arc::new(move |error| {
            let _ = on_error.set(match error {
                wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory,
                other => Error::DeviceFailed(
                    other
                        .to_string()
                        .split_whitespace()
                        .collect::<Vec<_>>()
                        .join(" "),
                ),
            });
        }));
        raw.set_device_lost_callback(move |_, message| {
            // wgpu gives a device up when one of its own allocations fails, and its only word of
            // the cause is this message.
            let _ = on_loss.set(match message.to_lowercase().contains("out of memory") {
                true => Error::OutOfMemory,
                false => Error::DeviceFailed("it was lost".into()),
            });
        });

        let adapter = adapter::describe(index, found);
        Ok(Self {
            filling_workgroups: match adapter.kind {
                Kind::Software => SOFTWARE_WORKGROUPS,
                _ => FILLING_WORKGROUPS,
            },
            adapter,
            features,
            variants: Variants::PLAIN,
            faults: Faults::asked(),
            label_prefix: "",
            running: RefCell::default(),
            raw,
            queue,
            kernels: RefCell::default(),
            failure,
            counts: Cell::default(),
            staged: Cell::new(0),
            allocated: Cell::new(0),
            steps: Cell::new(0),
        })
    }

    /// The side of the cooperative matrices that this kind of kernel uses, if it does.
    pub fn coop_side(&self, kind: KernelKind) -> Option<usize> {
        let is_used = self.variants.of(kind) == Variant::Coop;
        self.features.coop_side.filter(|_| is_used)
    }

    pub fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    pub fn counts(&self) -> Counts {
        self.counts.get()
    }

    pub fn count_allocation(&self) {
        self.counts.update(|counts| Counts {
            allocations: counts.allocations + 1,
            ..counts
        });
    }

    pub fn count_step(&self) {
        self.steps.update(|steps| steps + 1);
        if Some(self.steps.get()) == self.faults.lost_at_step {
            self.raw.destroy();
            let _ = contain(|| self.raw.poll(wgpu::PollType::Poll));
        }
    }

    pub fn allocate(&self, bytes: usize, usage: Usage) -> Result<Buffer, Error> {
        let size = (bytes as u64).next_multiple_of(16).max(16);
        if self
            .faults
            .memory_bytes
            .is_some_and(|most| self.allocated.get() + size > most)
        {
            return Err(self.fail(Error::OutOfMemory));
        }
        self.count_allocation();
        let buffer = self.raw.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        });
        self.check()?;
        self.allocated.update(|allocated| allocated + size);
        Ok(buffer)
    }

    /// It starts as zeros.
    pub fn storage(&self, bytes: usize) -> Result<Buffer, Error> {
        self.allocate(bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)
    }

    /// Returns the memory at once, whatever still refers to the buffer.
    pub fn free(&self, buffer: &Buffer) {
        self.allocated.update(|allocated| allocated - buffer.size());
        buffer.destroy();
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.allocated.get()
    }

    /// Takes effect before the next submission.
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.count_allocation();
        self.queue.write_buffer(buffer, offset as u64, bytes);
        self.staged.update(|staged| staged + bytes.len() as u64);
        if self.staged.get() >= MAX_STAGED {
            self.submit(self.encoder(), &[])
        } else {
            self.check()
        }
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&Default::default())
    }

    /// Starts the commands, and leaves the wait to the next [`Self::submit`].
    pub fn start(&self, commands: wgpu::CommandBuffer) -> Result<(), Error> {
        self.check()?;
        self.counts.update(|counts| Counts {
            submissions: counts.submissions + 1,
            ..counts
        });
        self.staged.set(0);
        let index = self.queue.submit([commands]);
        let index = index.ok_or_else(|| self.fail(Error::DeviceFailed("it was lost".into())))?;
        self.running.borrow_mut().push(index);
        Ok(())
    }

    /// How long the commands take, without the host's time for recording them.
    pub fn time(&self, encoder: wgpu::CommandEncoder) -> Result<Duration, Error> {
        let commands = encoder.finish();
        let began = Instant::now();
        self.start(commands)?;
        self.wait().map(|()| began.elapsed())
    }

    /// Waits until all commands have run, and so many bytes of each of `maps` are mapped.
    pub fn submit(
        &self,
        encoder: wgpu::CommandEncoder,
        maps: &[(&Buffer, usize)],
    ) -> Result<(), Error> {
        self.check()?;
        self.start(encoder.finish())?;
        for (buffer, bytes) in maps {
            let mode = if buffer.usage().contains(Usage::MAP_READ) {
                MapMode::Read
            } else {
                MapMode::Write
            };
            // A failure shows when the range is asked for.
            buffer.map_async(mode, ..*bytes as u64, |_| {});
        }
        self.wait()
    }

    fn wait(&self) -> Result<(), Error> {
        let running = self.running.take();
        running.into_iter().try_for_each(|one| self.wait_for(one))
    }

    fn wait_for(&self, submission: wgpu::SubmissionIndex) -> Result<(), Error> {
        let deadline = if self.adapter.kind == Kind::Software {
            SOFTWARE_DEADLINE
        } else {
            DEADLINE
        };
        // wgpu panics if the device is lost during the wait.
        match contain(|| {
            self.raw.poll(wgpu::PollType::Wait {
                submission_index: Some(submission),
                timeout: Some(deadline),
            })
        }) {
            Ok(Ok(_)) => self.check(),
            Ok(Err(error)) => Err(self.fail(Error::DeviceFailed(format!(
                "it stopped answering ({error})"
            )))),
            Err(_) => Err(self.fail(Error::DeviceFailed("it was lost".into()))),
        }
    }

    /// Reads a buffer that [`Self::submit`] has mapped, and unmaps it.
    pub fn read<T>(
        &self,
        buffer: &Buffer,
        bytes: usize,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Error> {
        self.counts.update(|counts| Counts {
            read_backs: counts.read_backs + 1,
            read_back_bytes: counts.read_back_bytes + bytes as u64,
            ..counts
        });
        let result = take(
            &buffer
                .get_mapped_range(..bytes as u64)
                .map_err(|error| self.unmappable(error))?,
        );
        buffer.unmap();
        Ok(result)
    }

    /// The first floats of a buffer. It allocates, and so is not for steps.
    pub fn download(&self, buffer: &Buffer, count: usize) -> Result<Vec<f32>, Error> {
        let bytes = 4 * count;
        let readable = self.allocate(bytes, Usage::MAP_READ | Usage::COPY_DST)?;
        let mut encoder = self.encoder();
        encoder.copy_buffer_to_buffer(buffer, 0, &readable, 0, bytes as u64);
        self.submit(encoder, &[(&readable, bytes)])?;
        self.read(&readable, bytes, |bytes| {
            bytemuck::cast_slice(bytes).to_vec()
        })
    }

    /// Writes rows, `stride` bytes apart, to a part of a buffer that [`Self::submit`] has mapped.
    pub fn fill<'r>(
        &self,
        buffer: &Buffer,
        part: Range<usize>,
        rows: impl IntoIterator<Item = &'r [u8]>,
        stride: usize,
    ) -> Result<(), Error> {
        if part.is_empty() {
            return Ok(());
        }
        let view = buffer.get_mapped_range_mut(part.start as u64..part.end as u64);
        let mut view = view.map_err(|error| self.unmappable(error))?;
        for (index, row) in rows.into_iter().enumerate() {
            let start = index * stride;
            view.slice(start..start + row.len()).copy_from_slice(row);
            view.slice(start + row.len()..start + stride).fill(0);
        }
        Ok(())
    }

    fn unmappable(&self, error: impl std::fmt::Display) -> Error {
        self.fail(Error::DeviceFailed(format!(
            "its memory cannot be mapped ({error})"
        )))
    }
}
