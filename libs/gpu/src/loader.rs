//! What every op needs in order to upload its weights and bind its kernels.

use jitllm_container::layout::RUN_LEN;
use jitllm_container::{Extent, Tensor, WeightType};
use jitllm_model::{Program, TensorId};
use wgpu::Buffer;

use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::kernel::{BoundKernel, Variables, variables};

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
}

impl Loader<'_> {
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

    /// The variables with which a kernel writes `cols` values of `input`, in the forms that
    /// `readers` multiply.
    pub fn input_variables(
        &self,
        cols: usize,
        readers: impl Iterator<Item = TensorId>,
    ) -> Variables {
        let form = |id| is_packed(self.device, self.weights.tensor(id).plan.ty);
        let forms: Vec<_> = readers.map(form).collect();
        variables![
            cols = cols,
            packed = forms.contains(&true),
            floats = forms.contains(&false)
        ]
    }
}

/// Whether weights of this type are multiplied with activations that are rounded to bytes.
pub fn is_packed(device: &Device, ty: WeightType) -> bool {
    device.features.int8 && ty.is_quantised()
}

/// The workgroups of `threads` that write a row of `input`, with four values for each thread.
pub fn input_workgroups(cols: usize, threads: usize) -> usize {
    cols.next_multiple_of(RUN_LEN).div_ceil(4 * threads)
}
