//! Turns the ops of a layer into weights and kernels on a device, and records their dispatches.

use jitllm_model::Op;
use jitllm_model::ops::{ExpertBank, Residual, input_limits, input_readers};
use wgpu::Buffer;

use crate::Error;
use crate::activate::ActivateKernel;
use crate::attention::{AttentionLayer, StoreKernel};
use crate::cache_kernel::CacheKernel;
use crate::experts::{ExpertKernels, ExpertSumKernel, RouteKernels};
use crate::loader::Loader;
use crate::norm::NormKernel;
use crate::pass::Pass;
use crate::product::Product;
use crate::recurrent::{ConvolveKernel, ScanKernels};
use crate::select::{HeadKernels, SelectKernel};

/// One or more ops, ready to be dispatched.
pub enum LoadedOp {
    Norm(NormKernel),
    Project(Product),
    ProjectHeads(HeadKernels),
    Select(SelectKernel),
    /// [`Op::Rope`], [`Op::StoreKv`] and [`Op::Attend`] together.
    Attention(Box<AttentionLayer>),
    /// For a tower, which attends in a later segment.
    Store(StoreKernel),
    Convolve(ConvolveKernel),
    Scan(Box<ScanKernels>),
    Activate(ActivateKernel),
    Route(RouteKernels),
    Experts(Box<ExpertKernels>),
    /// It has no dispatch. The step waits for the host here.
    HostExperts(ExpertBank),
    AddResidual(Residual),
    AddExperts(ExpertSumKernel),
}

pub fn load_ops(loader: &Loader, ops: &[Op]) -> Result<Vec<LoadedOp>, Error> {
    let mut loaded = Vec::new();
    let mut pending_rotation = None;
    for (index, op) in ops.iter().enumerate() {
        let readers = input_readers(&ops[index + 1..]);
        let loader = &Loader {
            input_limits: input_limits(&ops[index + 1..]),
            ..*loader
        };
        loaded.push(match op {
            Op::Norm(norm) => LoadedOp::Norm(NormKernel::load(loader, norm.as_ref(), readers)?),
            Op::Project(projection) => LoadedOp::Project(Product::load(loader, projection)?),
            Op::ProjectHeads(heads) => LoadedOp::ProjectHeads(HeadKernels::load(loader, heads)?),
            Op::Select(heads) => LoadedOp::Select(SelectKernel::load(loader, heads, readers)?),
            Op::Rope { rotation, .. } => {
                pending_rotation = Some(*rotation);
                continue;
            }
            Op::StoreKv { layer, attention } if index + 1 == ops.len() => LoadedOp::Store(
                StoreKernel::new(loader, *layer, attention, pending_rotation.take()),
            ),
            // Storing is recorded with attending, and the head picks out its rows by itself.
            Op::StoreKv { .. } | Op::KeepOutputs | Op::LimitInput(_) => continue,
            Op::Attend {
                layer,
                attention,
                sinks,
            } => {
                let rotation = pending_rotation.take();
                let kernels =
                    AttentionLayer::load(loader, *layer, *attention, rotation, *sinks, readers)?;
                LoadedOp::Attention(Box::new(kernels))
            }
            Op::Convolve(op) => LoadedOp::Convolve(ConvolveKernel::load(loader, op)?),
            Op::Scan(op) => LoadedOp::Scan(Box::new(ScanKernels::load(loader, op, readers)?)),
            Op::Activate(op) => LoadedOp::Activate(ActivateKernel::load(loader, op, readers)?),
            Op::Route(router) => LoadedOp::Route(RouteKernels::load(loader, router)?),
            Op::Experts(bank) if loader.has_host_experts => LoadedOp::HostExperts(bank.clone()),
            Op::Experts(bank) => LoadedOp::Experts(Box::new(ExpertKernels::load(loader, bank)?)),
            Op::AddResidual(residual) => LoadedOp::AddResidual(Residual {
                // The host has weighed and summed its experts already.
                experts_used: residual.experts_used.filter(|_| !loader.has_host_experts),
                ..*residual
            }),
            Op::AddExperts(sum) => LoadedOp::AddExperts(ExpertSumKernel::load(loader, sum)?),
            Op::Embed { .. }
            | Op::AddTokenTypes(_)
            | Op::AddPositions { .. }
            | Op::ReadPatches(_)
            | Op::PlacePatches { .. }
            | Op::AfterPooling(_)
            | Op::Merge(_)
            | Op::Emit { .. }
            | Op::RopeAngles(_)
            | Op::EmbedLayers(_)
            | Op::JoinStates { .. }
            | Op::SaveStates
            | Op::Sample { .. }
            | Op::Pool { .. } => {
                return Err(Error::DeviceFailed(
                    "a layer has an op of the embedding or the head".into(),
                ));
            }
        });
    }
    Ok(loaded)
}

impl LoadedOp {
    pub fn record(&self, pass: &mut Pass) {
        let tokens = pass.plan.tokens;
        match self {
            Self::Norm(norm) => {
                norm.record(pass, 0, tokens);
                pass.pending = None;
            }
            Self::Project(product) => {
                let work = pass.work(tokens);
                product.record(&mut pass.recorder, work);
            }
            Self::ProjectHeads(heads) => heads.record(pass),
            Self::Select(select) => select.record(pass),
            Self::Attention(attention) => attention.record(pass),
            Self::Store(store) => store.record(pass),
            Self::Convolve(convolve) => convolve.record(pass),
            Self::Scan(scan) => scan.record(pass),
            Self::Activate(activate) => activate.record(pass, tokens),
            Self::Route(route) => route.record(pass),
            Self::Experts(experts) => experts.record(pass),
            Self::HostExperts(_) => {}
            Self::AddResidual(residual) => pass.pending = Some(*residual),
            Self::AddExperts(sum) => sum.record(pass),
        }
    }

    pub fn cache_kernels(&mut self) -> Vec<&mut CacheKernel> {
        match self {
            Self::Attention(attention) => {
                let AttentionLayer { store, attend, .. } = &mut **attention;
                store
                    .iter_mut()
                    .map(|store| &mut store.kernel)
                    .chain(attend)
                    .collect()
            }
            Self::Store(store) => vec![&mut store.kernel],
            Self::Convolve(convolve) => vec![&mut convolve.kernel],
            Self::Scan(scan) => vec![&mut scan.scan],
            _ => Vec::new(),
        }
    }

    pub fn weights(&self) -> Vec<&Buffer> {
        match self {
            Self::Norm(norm) => norm.weights.iter().collect(),
            Self::Project(product) => product.weights().collect(),
            Self::ProjectHeads(heads) => heads.product.weights().collect(),
            Self::Attention(attention) => attention.sinks.iter().collect(),
            Self::Convolve(convolve) => convolve.kernel.weights().collect(),
            Self::Scan(scan) => scan.scan.weights().chain(&scan.weights).collect(),
            Self::Route(route) => route.weights.iter().collect(),
            Self::Experts(experts) => experts
                .gate_up
                .weights()
                .chain(experts.down.weights())
                .collect(),
            Self::AddExperts(sum) => sum.weights.iter().collect(),
            Self::Store(_)
            | Self::Select(_)
            | Self::Activate(_)
            | Self::HostExperts(_)
            | Self::AddResidual(_) => Vec::new(),
        }
    }
}
