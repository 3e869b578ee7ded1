//! Turns the ops of a layer into weights and kernels on a device, and records their dispatches.

use jitllm_model::ops::{Activate, ExpertBank, Residual, input_readers, weights_of};
use jitllm_model::{Experts, Op, Routing, Segment, TensorId};
use wgpu::Buffer;

use crate::Error;
use crate::attention::AttentionLayer;
use crate::kernel::{BoundKernel, variables};
use crate::kv_pool::KvPool;
use crate::loader::{Loader, input_workgroups};
use crate::norm::NormKernel;
use crate::pass::Pass;
use crate::product::{Product, WIDTHS, Work};

/// One or more ops, ready to be dispatched.
pub enum LoadedOp {
    Norm(NormKernel),
    Project(Product),
    /// [`Op::Rope`], [`Op::StoreKv`] and [`Op::Attend`] together.
    Attention(AttentionLayer),
    Activate(ActivateKernel),
    Route(RouteKernels),
    Experts(Box<ExpertKernels>),
    AddResidual(Residual),
}

pub fn load_segment(
    loader: &Loader,
    segment: &Segment,
    rope_width: usize,
) -> Result<Vec<LoadedOp>, Error> {
    let mut loaded = Vec::new();
    let mut pending_rotation = None;
    for (index, op) in segment.ops.iter().enumerate() {
        let readers = input_readers(&segment.ops[index + 1..]);
        loaded.push(match op {
            Op::Norm(norm) => LoadedOp::Norm(NormKernel::load(loader, norm.as_ref(), readers)?),
            Op::Project(projection) => LoadedOp::Project(Product::load(loader, projection)?),
            Op::Rope { rotation, .. } => {
                pending_rotation = Some(*rotation);
                continue;
            }
            // Storing is recorded with attending, and the head picks out its rows by itself.
            Op::StoreKv { .. } | Op::KeepOutputs => continue,
            Op::Attend { layer, attention } => {
                let rotation = pending_rotation.take();
                LoadedOp::Attention(AttentionLayer::load(
                    loader, *layer, *attention, rotation, rope_width, readers,
                )?)
            }
            Op::Activate(activate) => {
                LoadedOp::Activate(ActivateKernel::load(loader, activate, readers)?)
            }
            Op::Route { experts, routing } => {
                LoadedOp::Route(RouteKernels::load(loader, *experts, *routing)?)
            }
            Op::Experts(bank) => LoadedOp::Experts(Box::new(ExpertKernels::load(loader, bank)?)),
            Op::AddResidual(residual) => LoadedOp::AddResidual(*residual),
            Op::Embed { .. }
            | Op::AddPositions { .. }
            | Op::RopeAngles(_)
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
    pub fn record(&self, pass: &mut Pass, pool: &KvPool) {
        let tokens = pass.plan.tokens;
        match self {
            Self::Norm(norm) => {
                norm.record(pass, 0, tokens);
                pass.pending = None;
            }
            Self::Project(product) => {
                product.record(&mut pass.recorder, Work::new(tokens, 1, pass.forced_kernel))
            }
            Self::Attention(attention) => attention.record(pass, pool.kernels(attention.layer)),
            Self::Activate(activate) => activate.record(pass, tokens),
            Self::Route(route) => route.record(pass),
            Self::Experts(experts) => experts.record(pass),
            Self::AddResidual(residual) => pass.pending = Some(*residual),
        }
    }

    pub fn weights(&self) -> Vec<&Buffer> {
        match self {
            Self::Norm(norm) => norm.weights.iter().collect(),
            Self::Project(product) => product.weights().collect(),
            Self::Experts(experts) => experts
                .gate_up
                .weights()
                .chain(experts.down.weights())
                .collect(),
            Self::Attention(_) | Self::Activate(_) | Self::Route(_) | Self::AddResidual(_) => {
                Vec::new()
            }
        }
    }
}

pub struct ActivateKernel {
    kernel: BoundKernel,
    width: usize,
}

impl ActivateKernel {
    fn load(
        loader: &Loader,
        op: &Activate,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let mut variables = loader.input_variables(op.width, readers);
        variables.extend(variables![
            activation = format!("{:?}", op.activation),
            gated = op.up_column.is_some(),
        ]);
        Ok(Self {
            kernel: loader.bind("activate", variables, &[])?,
            width: op.width,
        })
    }

    fn record(&self, pass: &mut Pass, rows: usize) {
        let workgroups = [input_workgroups(self.width, 128), rows];
        pass.recorder.run("activate", &self.kernel, &[], workgroups);
    }
}

/// The experts' products have a row for each pair of a token and one of its experts.
fn routed_work(pass: &Pass, experts: Experts) -> Work {
    Work::new(
        pass.plan.tokens * experts.used,
        experts.count,
        pass.forced_kernel,
    )
}

pub struct RouteKernels {
    experts: Experts,
    choose: BoundKernel,
    group: BoundKernel,
}

impl RouteKernels {
    fn load(loader: &Loader, experts: Experts, routing: Routing) -> Result<Self, Error> {
        let variables = variables![
            experts = experts.count,
            uses = experts.used,
            over_all = routing == Routing::SoftmaxOverAll,
        ];
        Ok(Self {
            experts,
            choose: loader.bind("route", variables.clone(), &[])?,
            group: loader.bind("group", variables, &[])?,
        })
    }

    fn record(&self, pass: &mut Pass) {
        let work = routed_work(pass, self.experts);
        pass.recorder
            .run("route", &self.choose, &[], [pass.plan.tokens, 1]);
        pass.recorder.run(
            "route",
            &self.group,
            &[work.rows, WIDTHS[work.kernel], work.jobs],
            [1, 1],
        );
    }
}

pub struct ExpertKernels {
    experts: Experts,
    gate_up: Product,
    activate: ActivateKernel,
    down: Product,
}

impl ExpertKernels {
    fn load(loader: &Loader, bank: &ExpertBank) -> Result<Self, Error> {
        Ok(Self {
            experts: bank.experts,
            gate_up: Product::load_experts(loader, &bank.gate_up, bank.experts.used)?,
            activate: ActivateKernel::load(loader, &bank.activate, weights_of(&bank.down))?,
            down: Product::load_experts(loader, &bank.down, 1)?,
        })
    }

    fn record(&self, pass: &mut Pass) {
        let work = routed_work(pass, self.experts);
        self.gate_up.record(&mut pass.recorder, work);
        self.activate.record(pass, work.rows);
        self.down.record(&mut pass.recorder, work);
    }
}
