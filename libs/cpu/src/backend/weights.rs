//! Finds the program's tensors in pages of weights, which a pager may take away between leases.

use jitllm_container::{Extent, Layout, Tensor, WeightType};
use jitllm_model::ops::ExpertBank;
use jitllm_model::{BackendError, TensorId};

/// The pages of one model. Never wait for one page while holding a lease on another: with few
/// frames, the held one might be in the way.
pub trait PagedWeights {
    type Lease<'a>: PageLease
    where
        Self: 'a;

    /// Asks for a page, which may not be there yet.
    fn request(&self, page: usize) -> Self::Lease<'_>;

    /// The same for a page of an expert that a router has chosen.
    fn request_expert(&self, page: usize) -> Self::Lease<'_>;

    /// Whether a chosen expert has lately had to come from the disk.
    fn is_paging_experts(&self) -> bool;

    /// Says which experts will probably be chosen next, by a page of each, in place of the last
    /// such guess.
    fn expect_experts(&self, pages: &[usize]);

    /// Says that the step has reached this page, so that those before it may be replaced.
    fn advance_to(&self, page: usize);

    /// Says that pages have been requested which are not there.
    fn wake_pager(&self);

    /// Waits for requested pages.
    fn wait_until(&self, ready: impl Fn() -> bool) -> Result<(), BackendError>;

    /// Returns when no other model has a better right to the cores.
    fn take_turn(&self);

    /// Lets other models have the cores while `wait` runs.
    fn lend_cores<T>(&self, wait: impl FnOnce() -> T) -> T;

    /// Requests a page and waits for it.
    fn lease(&self, page: usize) -> Result<Self::Lease<'_>, BackendError> {
        let lease = self.request(page);
        self.wait_until(|| lease.is_ready())?;
        Ok(lease)
    }
}

/// Keeps a page in memory until it is dropped.
pub trait PageLease {
    fn is_ready(&self) -> bool;

    /// Whether this lease holds up the reading of `page`, and so must end before that is requested.
    fn should_end_before(&self, page: usize) -> bool;

    /// Where an extent is in the pager's memory. It must lie in what was leased, and that must be
    /// ready.
    fn offset(&self, extent: Extent) -> usize;

    /// The bytes at that place.
    fn bytes(&self, extent: Extent, len: usize) -> &[u8];
}

pub struct Tensors {
    tensors: Vec<Tensor>,
    /// The values of each vector, and nothing for a matrix. Vectors are small, and copying them
    /// spares a lease on a page that may hold nothing else.
    vectors: Vec<Vec<f32>>,
}

impl Tensors {
    pub fn load(tensors: Vec<Tensor>, pages: &impl PagedWeights) -> Result<Self, BackendError> {
        let mut vectors = vec![Vec::new(); tensors.len()];
        for (Tensor { plan, extents }, values) in tensors.iter().zip(&mut vectors) {
            if plan.layout == Layout::Vector {
                let lease = pages.lease(extents[0].page)?;
                values.resize(plan.cols, 0.0);
                plan.ty
                    .dequantise(lease.bytes(extents[0], 4 * plan.cols), values);
            }
        }
        Ok(Self { tensors, vectors })
    }

    pub fn all(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn matrix(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.0]
    }

    pub fn first_page(&self, bank: &ExpertBank, expert: usize) -> usize {
        self.matrix(bank.gate_up[expert].matrices[0].weights)
            .extents[0]
            .page
    }

    pub fn vector(&self, id: TensorId) -> &[f32] {
        &self.vectors[id.0]
    }

    pub fn types(&self, ids: impl Iterator<Item = TensorId>) -> impl Iterator<Item = WeightType> {
        ids.map(|id| self.matrix(id).plan.ty)
    }
}
