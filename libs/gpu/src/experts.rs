//! The kernels that route tokens to experts, run those, and sum their results.

use jitllm_model::ops::{ExpertBank, ExpertSum, ResultNorm, Router, weights_of};
use jitllm_model::{Experts, Routing};
use wgpu::Buffer;

use crate::Error;
use crate::activate::ActivateKernel;
use crate::kernel::{BoundKernel, float, variables};
use crate::loader::Loader;
use crate::pass::Pass;
use crate::product::Product;
use crate::work::Work;

/// The experts' products have a row for each pair of a token and one of its experts.
fn routed_work(pass: &Pass, experts: Experts) -> Work {
    let pairs = pass.plan.tokens * experts.used;
    pass.tiling.work(pairs, experts.count)
}

pub struct RouteKernels {
    experts: Experts,
    choose: BoundKernel,
    /// The host groups the tokens for its own experts.
    group: Option<BoundKernel>,
    pub weights: Vec<Buffer>,
}

impl RouteKernels {
    pub fn load(loader: &Loader, router: &Router) -> Result<Self, Error> {
        let experts = router.experts;
        let mut variables = variables![
            experts = experts.count,
            uses = experts.used,
            over_all = router.routing == Routing::SoftmaxOverAll,
            sigmoid = matches!(router.routing, Routing::Sigmoid(_)),
            corrected = router.correction.is_some(),
            scaled = router.expert_scales.is_some(),
        ];
        if let Routing::Sigmoid(routing) = router.routing {
            variables.extend(variables![
                groups = routing.groups.count,
                groups_used = routing.groups.used,
                normalised = routing.is_normalised,
                scale = float(routing.scale),
            ]);
        }
        let own = [
            ("correction", router.correction),
            ("scales", router.expert_scales),
        ];
        let (choose, weights) = loader.bind_with_vectors("route", variables, &own)?;
        Ok(Self {
            experts,
            choose,
            weights,
            group: (!loader.has_host_experts)
                .then(|| loader.bind("group", variables![experts = experts.count], &[]))
                .transpose()?,
        })
    }

    pub fn record(&self, pass: &mut Pass) {
        let work = routed_work(pass, self.experts);
        pass.recorder
            .run("route", &self.choose, &[], [pass.plan.tokens, 1]);
        if let Some(group) = self.group.as_ref().filter(|_| pass.plan.tokens > 1) {
            let arguments = [work.rows, work.job_rows, work.jobs];
            pass.recorder.run("route", group, &arguments, [1, 1]);
        }
    }
}

pub struct ExpertKernels {
    experts: Experts,
    pub gate_up: Product,
    activate: ActivateKernel,
    pub down: Product,
}

impl ExpertKernels {
    pub fn load(loader: &Loader, bank: &ExpertBank) -> Result<Self, Error> {
        Ok(Self {
            experts: bank.experts,
            gate_up: Product::load_experts(loader, &bank.gate_up, bank.experts.used)?,
            activate: ActivateKernel::load(loader, &bank.activate, weights_of(&bank.down))?,
            down: Product::load_experts(loader, &bank.down, 1)?,
        })
    }

    pub fn record(&self, pass: &mut Pass) {
        let work = routed_work(pass, self.experts);
        self.gate_up.record(&mut pass.recorder, work);
        self.activate.record(pass, work.rows);
        self.down.record(&mut pass.recorder, work);
    }
}

pub struct ExpertSumKernel {
    kernel: BoundKernel,
    pub weights: Vec<Buffer>,
}

impl ExpertSumKernel {
    pub fn load(loader: &Loader, op: &ExpertSum) -> Result<Self, Error> {
        let epsilon = |norm: Option<ResultNorm>| norm.map(|norm| float(norm.epsilon));
        let weights = |norm: Option<ResultNorm>| norm.and_then(|norm| norm.weights);
        let variables = variables![
            threads = loader.row_threads(loader.program.width),
            cols = loader.program.width,
            uses = op.residual.experts_used,
            is_summed = loader.has_host_experts,
            has_side = op.has_side,
            experts_epsilon = epsilon(op.experts_norm),
            sum_epsilon = epsilon(op.norm),
            residual_scale = float(op.residual.scale),
            stream_scale = float(op.residual.stream_scale),
        ];
        let own = [
            ("experts_weights", weights(op.experts_norm)),
            ("sum_weights", weights(op.norm)),
        ];
        let (kernel, weights) = loader.bind_with_vectors("add_experts", variables, &own)?;
        Ok(Self { kernel, weights })
    }

    pub fn record(&self, pass: &mut Pass) {
        pass.recorder
            .run("norm", &self.kernel, &[], [pass.plan.tokens, 1]);
    }
}
