//! What every op needs in order to upload its weights and bind its kernels.

use jitllm_container::layout::RUN_LEN;
use jitllm_container::{Extent, Tensor};
use jitllm_model::{Group, Limits, Program, TensorId};
use wgpu::Buffer;

use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::kernel::{BoundKernel, Variables, clip_variables, variables};
use crate::variants::{KernelKind, Variant};
use crate::work::Width;

/// No subgroup is larger.
const LEAST_ROW_THREADS: usize = 128;

/// Where a model's bytes come from.
pub trait WeightReader {
    fn tensor(&self, id: TensorId) -> &Tensor;

    /// Calls `take` with the `len` bytes of an extent.
    fn read(
        &self,
        extent: Extent,
        len: usize,
        take: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error>;
}

pub struct Loader<'a> {
    pub device: &'a Device,
    pub buffers: &'a Buffers,
    pub program: &'a Program,
    pub weights: &'a dyn WeightReader,
    /// The floats that the plan has for each token.
    pub inputs_width: usize,
    /// Products get a kernel for each of these.
    pub widths: &'a [Width],
    /// Whether routed experts stay on the host.
    pub has_host_experts: bool,
    /// What the op that is being loaded clips `input` to.
    pub input_limits: Option<Limits>,
}

impl<'a> Loader<'a> {
    pub fn new(
        device: &'a Device,
        buffers: &'a Buffers,
        program: &'a Program,
        weights: &'a dyn WeightReader,
    ) -> Self {
        Self {
            device,
            buffers,
            program,
            weights,
            inputs_width: program.buffer_widths().token_inputs,
            widths: &Width::ALL,
            has_host_experts: false,
            input_limits: None,
        }
    }

    /// Binds a kernel to the step's buffers and to its `own`.
    pub fn bind(
        &self,
        name: &str,
        variables: Variables,
        own: &[(&str, &Buffer)],
    ) -> Result<BoundKernel, Error> {
        self.device.bind(name, variables, &self.buffers.with(own))
    }

    /// The same, where its own are those of these vectors that exist. Also returns their buffers.
    pub fn bind_with_vectors(
        &self,
        name: &str,
        variables: Variables,
        vectors: &[(&str, Option<TensorId>)],
    ) -> Result<(BoundKernel, Vec<Buffer>), Error> {
        let present = vectors
            .iter()
            .filter_map(|(name, id)| Some((*name, (*id)?)));
        let (names, ids): (Vec<_>, Vec<_>) = present.unzip();
        let buffers = ids
            .into_iter()
            .map(|id| self.vector(id))
            .collect::<Result<Vec<_>, _>>()?;
        let own: Vec<_> = names.into_iter().zip(&buffers).collect();
        Ok((self.bind(name, variables, &own)?, buffers))
    }

    pub fn vector(&self, id: TensorId) -> Result<Buffer, Error> {
        self.vectors(&[id], self.weights.tensor(id).plan.cols)
    }

    /// Uploads vectors into one buffer, `stride` floats apart.
    pub fn vectors(&self, ids: &[TensorId], stride: usize) -> Result<Buffer, Error> {
        let buffer = self.device.storage(4 * stride * ids.len())?;
        for (index, id) in ids.iter().enumerate() {
            let tensor = self.weights.tensor(*id);
            self.weights
                .read(tensor.extents[0], 4 * tensor.plan.cols, &mut |bytes| {
                    self.device.write(&buffer, 4 * stride * index, bytes)
                })?;
        }
        Ok(buffer)
    }

    /// The threads of a workgroup that has a row of `cols` to itself. The row's time is that of
    /// one thread's instructions, so each gets as little as can be.
    pub fn row_threads(&self, cols: usize) -> usize {
        let wanted = cols.div_ceil(4).next_power_of_two().max(LEAST_ROW_THREADS);
        wanted.min(self.device.features.most_threads)
    }

    /// The variables with which a kernel writes `cols` values of `input`, in the forms that
    /// `readers` multiply.
    pub fn input_variables(
        &self,
        cols: usize,
        readers: impl Iterator<Item = TensorId>,
    ) -> Variables {
        let variants_of = |id| {
            let plan = &self.weights.tensor(id).plan;
            let is_on_host = self.has_host_experts && matches!(plan.group, Group::Expert { .. });
            [KernelKind::Matvec, KernelKind::Matmul].map(|kind| match is_on_host {
                true => Variant::Plain,
                false => self.device.variants.for_weights(kind, plan.ty),
            })
        };
        let used: Vec<_> = readers.flat_map(variants_of).collect();
        let forms = variables![
            cols = cols,
            floats = used.contains(&Variant::Plain),
            halves = used.contains(&Variant::F16) || used.contains(&Variant::Coop),
            packed = used.contains(&Variant::Int8),
        ];
        [forms, clip_variables(self.input_limits)].concat()
    }
}

/// The workgroups of `threads` that write a row of `input`, with four values for each thread.
pub fn input_workgroups(cols: usize, threads: usize) -> usize {
    cols.next_multiple_of(RUN_LEN).div_ceil(4 * threads)
}
