//! Lowers the second half of a layer: a dense network or experts, and the layer's own input.

use super::{Linear, Lowering};
use crate::layer::*;
use crate::names;
use crate::ops::*;
use crate::tensor::Group;

/// The names of a network's gate, up and down matrices.
type Parts = [&'static str; 3];

const DENSE: Parts = [names::FFN_GATE, names::FFN_UP, names::FFN_DOWN];
const SHARED: Parts = [names::SHARED_GATE, names::SHARED_UP, names::SHARED_DOWN];

impl Activate {
    /// The plain activation of a projection's first results.
    pub(super) fn of_first(projection: &Projection, activation: Activation) -> Self {
        Self {
            activation,
            width: projection.matrices[0].rows,
            up_column: None,
            input_column: None,
            weight_column: None,
            stride: projection.stride,
        }
    }

    fn of_network(gate_up: &Projection, mlp: &MlpSpec) -> Self {
        Self {
            up_column: mlp.gated.then(|| gate_up.matrices[1].column),
            ..Self::of_first(gate_up, mlp.activation)
        }
    }
}

/// Gate and up, and then down.
fn linears(
    mlp: &MlpSpec,
    width: usize,
    [gate, up, down]: Parts,
    name: impl Fn(&str) -> String,
) -> (Vec<Linear>, Linear) {
    let mut gate_up = Vec::new();
    if mlp.gated {
        gate_up.push(Linear::new(name(gate), mlp.width, mlp.biases.gate));
    }
    gate_up.push(Linear::new(name(up), mlp.width, mlp.biases.up));
    (gate_up, Linear::new(name(down), width, mlp.biases.down))
}

pub(super) fn dense_linears(mlp: &MlpSpec, width: usize, layer: usize) -> (Vec<Linear>, Linear) {
    linears(mlp, width, DENSE, |part| names::in_layer(layer, part))
}

impl Lowering<'_> {
    pub(super) fn feed_forward(&mut self, layer: usize) -> Vec<Op> {
        let LayerSpec { ffn, norms, .. } = self.spec.layers[layer];
        let input_size = self.spec.embedding.layer_input_size;
        let residual = self.residual(layer, input_size.is_none());
        let norm = self.input_norm(names::in_layer(layer, names::FFN_NORM), norms);
        let mut ops = match ffn {
            FeedForward::Dense(mlp) => self.dense(layer, &mlp, norm, residual),
            FeedForward::Moe(moe) => self.mixture(layer, &moe, norm, residual),
        };
        if let Some(size) = input_size {
            self.group = Group::Layer(layer as u32);
            ops.extend(self.take_in_layer_input(layer, size));
        }
        ops
    }

    fn dense(&mut self, layer: usize, mlp: &MlpSpec, norm: Op, residual: Residual) -> Vec<Op> {
        let width = self.spec.width;
        let name = |part: &str| names::in_layer(layer, part);
        let (gate_up, down) = dense_linears(mlp, width, layer);
        let gate_up = self.projection(ProjectionKind::GateUp, width, gate_up);
        let activate = Activate::of_network(&gate_up, mlp);
        let norms = self.spec.layers[layer].norms;
        let down = down.with_norm(self.output_norm(name(names::POST_FFN_NORM), norms));
        vec![
            norm,
            Op::Project(gate_up),
            Op::Activate(activate),
            Op::Project(self.projection(ProjectionKind::Down, mlp.width, [down])),
            Op::AddResidual(residual),
        ]
    }

    fn mixture(&mut self, layer: usize, moe: &MoeSpec, norm: Op, residual: Residual) -> Vec<Op> {
        let name = |part: &str| names::in_layer(layer, part);
        let norms = self.spec.layers[layer].norms;
        let mut ops = Vec::new();
        if let Some(shared) = moe.shared {
            // Its activation takes the place of `input`, so the experts need the norm again.
            ops.push(norm.clone());
            ops.extend(self.shared_expert(layer, moe, shared));
        }
        if moe.has_branch_norms {
            ops.push(self.input_norm(name(names::ROUTER_NORM), norms));
            ops.extend(self.router(layer, moe));
            ops.push(self.input_norm(name(names::EXPERTS_NORM), norms));
        } else {
            ops.push(norm);
            ops.extend(self.router(layer, moe));
        }
        let experts_norm = moe
            .has_branch_norms
            .then(|| self.whole_norm(name(names::POST_EXPERTS_NORM), norms));
        let sum_norm = self.output_norm(name(names::POST_FFN_NORM), norms);
        let sum = ExpertSum {
            residual: Residual {
                experts_used: Some(moe.experts.used),
                ..residual
            },
            has_side: moe.shared.is_some(),
            experts_norm: experts_norm.map(|norm| self.result_norm(norm)),
            norm: sum_norm.map(|norm| self.result_norm(norm)),
        };
        ops.push(Op::Experts(self.experts(layer, moe)));
        if sum.has_side || sum.experts_norm.is_some() || sum.norm.is_some() {
            ops.push(Op::AddExperts(sum));
        } else {
            ops.push(Op::AddResidual(sum.residual));
        }
        ops
    }

    fn shared_expert(&mut self, layer: usize, moe: &MoeSpec, shared: SharedExpert) -> [Op; 3] {
        let width = self.spec.width;
        let name = |part: &str| names::in_layer(layer, part);
        let mlp = MlpSpec {
            width: shared.width,
            biases: MlpBiases::default(),
            ..moe.expert
        };
        let (mut gate_up, down) = linears(&mlp, width, SHARED, name);
        if shared.is_weighed {
            gate_up.push(Linear::new(name(names::SHARED_ROUTER), 1, false));
        }
        let gate_up = self.projection(ProjectionKind::GateUp, width, gate_up);
        let score = gate_up.matrices.last().filter(|_| shared.is_weighed);
        let activate = Activate {
            weight_column: score.map(|matrix| matrix.column),
            ..Activate::of_network(&gate_up, &mlp)
        };
        let norm = self.whole_norm(name(names::POST_SHARED_NORM), self.spec.layers[layer].norms);
        let down = down.with_norm(moe.has_branch_norms.then_some(norm));
        [
            Op::Project(gate_up),
            Op::Activate(activate),
            Op::Project(self.projection(ProjectionKind::SharedDown, mlp.width, [down])),
        ]
    }

    fn router(&mut self, layer: usize, moe: &MoeSpec) -> [Op; 2] {
        let name = |part| names::in_layer(layer, part);
        let count = moe.experts.count;
        let scores = Linear::new(name(names::FFN_ROUTER), count, moe.has_router_bias);
        let scores = self.projection(ProjectionKind::Router, self.spec.width, [scores]);
        let has_correction = matches!(moe.routing, Routing::Sigmoid(own) if own.has_correction);
        let router = Router {
            experts: moe.experts,
            routing: moe.routing,
            correction: has_correction
                .then(|| self.vector(names::bias_of(&name(names::ROUTER_CORRECTION)), count)),
            expert_scales: moe
                .has_branch_norms
                .then(|| self.vector(name(names::EXPERT_SCALES), count)),
        };
        [Op::Project(scores), Op::Route(router)]
    }

    fn experts(&mut self, layer: usize, moe: &MoeSpec) -> ExpertBank {
        let width = self.spec.width;
        let count = moe.experts.count;
        // Backends copy vectors when they start, which must not make them read every expert.
        let (gate_up, down) = linears(&moe.expert, width, DENSE, |part| {
            names::in_layer(layer, part)
        });
        let mut bias_for = |linear: &Linear| {
            let name = names::bias_of(&linear.name);
            linear
                .has_bias
                .then(|| self.vector(name, count * linear.rows))
        };
        let biases: Vec<_> = gate_up.iter().chain([&down]).map(&mut bias_for).collect();

        let mlp = MlpSpec {
            biases: MlpBiases::default(),
            ..moe.expert
        };
        let mut all_gate_up = Vec::new();
        let mut all_down = Vec::new();
        for expert in 0..count {
            self.group = Group::Expert {
                layer: layer as u32,
                expert: expert as u32,
            };
            let name = |part: &str| names::in_expert(layer, expert, part);
            let (gate_up, down) = linears(&mlp, width, DENSE, name);
            let mut gate_up = self.projection(ProjectionKind::GateUp, width, gate_up);
            let mut down = self.projection(ProjectionKind::Down, mlp.width, [down]);
            let matrices = gate_up.matrices.iter_mut().chain(&mut down.matrices);
            for (matrix, bias) in matrices.zip(&biases) {
                matrix.epilogue.bias = *bias;
            }
            all_gate_up.push(gate_up);
            all_down.push(down);
        }
        ExpertBank {
            experts: moe.experts,
            activate: Activate::of_network(&all_gate_up[0], &mlp),
            gate_up: all_gate_up,
            down: all_down,
        }
    }

    fn take_in_layer_input(&mut self, layer: usize, size: usize) -> [Op; 5] {
        let width = self.spec.width;
        let name = |part| names::in_layer(layer, part);
        let LayerSpec { ffn, norms, .. } = self.spec.layers[layer];
        let gate = Linear::new(name(names::LAYER_INPUT_GATE), size, false);
        let gate = self.projection(ProjectionKind::GateUp, width, [gate]);
        let activate = Activate {
            input_column: Some(self.ropes.width() + layer * size),
            ..Activate::of_first(&gate, ffn.mlp().activation)
        };
        let norm = self.whole_norm(name(names::POST_LAYER_INPUT_NORM), norms);
        let down = Linear::new(name(names::LAYER_INPUT_DOWN), width, false).with_norm(Some(norm));
        [
            Op::Norm(None),
            Op::Project(gate),
            Op::Activate(activate),
            Op::Project(self.projection(ProjectionKind::Down, size, [down])),
            Op::AddResidual(self.residual(layer, true)),
        ]
    }
}
