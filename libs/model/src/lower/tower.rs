//! Lowers a vision tower to a program of its own, which takes a tile a few patches at a time.
//!
//! Every patch attends to all others. So a layer's first segment only stores keys and values, and
//! its second, which does the rest, may run once the first has had all patches. All layers store
//! to the same blocks.

use super::{Linear, Lowering};
use crate::kv_layout::KvLayout;
use crate::layer::*;
use crate::names::{self, tower};
use crate::ops::*;
use crate::program::{MergerOps, Program, Segment};
use crate::rope::{Rope, RopePairing, RopeTables};
use crate::spec::{LlamaShape, ModelSpec};
use crate::tensor::Group;
use crate::vision::*;

/// The most patches of a tile, which is also the context of a tower's program.
pub const MAX_PATCHES: usize = 1 << 17;

impl TowerSpec {
    /// Its layers as a model, with no embedding or head of any use.
    pub fn as_encoder(&self) -> ModelSpec {
        let first = self.layers.first().and_then(LayerSpec::attention);
        let head_size = first.map_or(0, |attention| attention.head_size);
        let shape = LlamaShape {
            layers: 0,
            width: self.width,
            ffn_width: 1,
            heads: 1,
            kv_heads: 1,
            head_size: 1,
            vocab_size: 1,
            context: MAX_PATCHES,
            norm_epsilon: self.merger.epsilon,
            rope: Rope::plain(
                self.rope_theta.unwrap_or(1.0),
                head_size,
                RopePairing::Halves,
            ),
        };
        let mut spec = ModelSpec::llama(String::new(), shape);
        spec.ropes.truncate(self.rope_theta.iter().len());
        spec.layers = self.layers.clone();
        spec
    }
}

impl Program {
    /// `None` for a model that cannot see. `spec` must have passed its check.
    pub fn of_tower(spec: &ModelSpec) -> Option<Self> {
        let tower = &spec.vision.as_ref()?.tower;
        let mut encoder = tower.as_encoder();
        for attention in encoder.attentions_mut().skip(1) {
            attention.kv_from = Some(0);
        }
        let mut lowering = Lowering {
            spec: &encoder,
            ropes: RopeTables::for_patches(&encoder.ropes),
            tensors: Vec::new(),
            group: Group::Vision,
        };
        let mut segments = vec![Segment::of(lowering.patches(tower))];
        let mut mergers = Vec::new();
        for layer in 0..tower.layers.len() {
            let limits = tower.limits.get(layer);
            segments.push(Segment::of(lowering.keys_and_values(layer, limits)));
            segments.push(Segment::of(lowering.rest_of_layer(layer, limits)));
            let taps = tower.taps.iter().enumerate();
            for (index, tap) in taps.filter(|(_, tap)| tap.after_layer == layer) {
                let ops = lowering.merger(tower, &tap.merger, index + 1, spec.width);
                mergers.push(MergerOps {
                    layer,
                    index: index + 1,
                    ops,
                });
            }
        }
        mergers.push(MergerOps {
            layer: tower.layers.len() - 1,
            index: 0,
            ops: lowering.merger(tower, &tower.merger, 0, spec.width),
        });
        segments.push(Segment::of(Vec::new()));
        let mut tensors = lowering.tensors;
        for tensor in &mut tensors {
            tensor.name.insert_str(0, tower::PREFIX);
        }
        Some(Self {
            width: tower.width,
            vocab_size: 1,
            context: MAX_PATCHES,
            segments,
            mergers,
            tensors,
            kv: KvLayout::new(&encoder, MAX_PATCHES),
        })
    }
}

/// A matrix, with what clips its input and its results.
type Clipped = (Linear, Option<MatrixLimits>);

fn limit_input(limits: Option<MatrixLimits>) -> Option<Op> {
    limits.map(|limits| Op::LimitInput(limits.input))
}

impl Lowering<'_> {
    fn patches(&mut self, tower: &TowerSpec) -> Vec<Op> {
        let linear = Linear::new(tower::PATCHES.into(), tower.width, tower.has_patch_bias);
        let cols = 3 * tower.patch_size * tower.patch_size;
        let projection = self.projection(ProjectionKind::Down, cols, [linear]);
        let rows = match tower.positions {
            PatchPositions::Grid { side } => side * side,
            PatchPositions::Axes { len } => 2 * len,
        };
        let mut ops = vec![
            Op::ReadPatches(PatchFormat {
                size: tower.patch_size,
                mean: tower.mean,
                deviation: tower.deviation,
            }),
            Op::Project(projection),
            Op::PlacePatches {
                table: self.matrix(names::POSITIONS.into(), rows, tower.width),
                positions: tower.positions,
                patch_size: tower.patch_size,
            },
        ];
        ops.extend(tower.rope_theta.map(|_| Op::RopeAngles(self.ropes.clone())));
        ops
    }

    fn tower_attention(&self, layer: usize) -> AttentionSpec {
        let attention = self.spec.layers[layer].attention();
        *attention.expect("a checked tower has only attention")
    }

    fn keys_and_values(&mut self, layer: usize, limits: Option<&LayerLimits>) -> Vec<Op> {
        let attention = AttentionSpec {
            kv_from: None,
            ..self.tower_attention(layer)
        };
        let norm = self.layer_norm(layer, names::ATTN_NORM);
        let [_, keys, values] = self.qkv_linears(layer, attention);
        let linears = [
            (keys, limits.map(|limits| limits.key)),
            (values, limits.map(|limits| limits.value)),
        ];
        let columns = attention.columns();
        let place = (ProjectionKind::Qkv, columns.keys, columns.end);
        let mut ops = self.project_norm(&norm, place, linears);
        ops.extend(self.rotate(attention, 0));
        ops.push(Op::StoreKv {
            layer: 0,
            attention,
        });
        ops
    }

    fn rest_of_layer(&mut self, layer: usize, limits: Option<&LayerLimits>) -> Vec<Op> {
        let attention = AttentionSpec {
            kv_from: Some(0),
            ..self.tower_attention(layer)
        };
        let norm = self.layer_norm(layer, names::ATTN_NORM);
        let [queries, ..] = self.qkv_linears(layer, attention);
        let place = (ProjectionKind::Qkv, 0, attention.columns().end);
        let queries = (queries, limits.map(|limits| limits.query));
        let mut ops = self.project_norm(&norm, place, [queries]);
        ops.extend(self.attend(0, attention, 0));
        let output_limits = limits.map(|limits| limits.output);
        ops.extend(limit_input(output_limits));
        let name = names::in_layer(layer, names::ATTN_OUTPUT);
        let output = Linear::new(name, self.spec.width, attention.biases.output);
        let output = output.within(output_limits);
        ops.extend(self.mixer_output(layer, output, attention.query_width()));
        ops.extend(self.clipped_network(layer, limits));
        ops
    }

    fn clipped_network(&mut self, layer: usize, limits: Option<&LayerLimits>) -> Vec<Op> {
        let LayerSpec { ffn, norms, .. } = self.spec.layers[layer];
        let mlp = ffn.mlp();
        let name = |part: &str| names::in_layer(layer, part);
        let norm = self.layer_norm(layer, names::FFN_NORM);
        let (gate_up, down) = super::feed_forward::dense_linears(mlp, self.spec.width, layer);
        let both = [
            limits.map(|limits| limits.gate),
            limits.map(|limits| limits.up),
        ];
        let clipped = gate_up
            .into_iter()
            .zip(both[usize::from(!mlp.gated)..].to_vec());
        let padded = mlp.width.next_multiple_of(crate::LANES);
        let stride = padded * (1 + usize::from(mlp.gated));
        let mut ops = self.project_norm(&norm, (ProjectionKind::GateUp, 0, stride), clipped);
        ops.push(Op::Activate(Activate {
            activation: mlp.activation,
            width: mlp.width,
            up_column: mlp.gated.then_some(padded),
            input_column: None,
            weight_column: None,
            stride,
        }));
        let down_limits = limits.map(|limits| limits.down);
        ops.extend(limit_input(down_limits));
        let down = down.with_norm(self.output_norm(name(names::POST_FFN_NORM), norms));
        let down = self.projection(ProjectionKind::Down, mlp.width, [down.within(down_limits)]);
        ops.extend([
            Op::Project(down),
            Op::AddResidual(self.residual(layer, true)),
        ]);
        ops
    }

    fn layer_norm(&mut self, layer: usize, part: &str) -> Op {
        self.input_norm(names::in_layer(layer, part), self.spec.layers[layer].norms)
    }

    /// Matrices whose inputs are clipped alike share one norm and one projection.
    fn project_norm(
        &mut self,
        norm: &Op,
        (kind, mut column, stride): (ProjectionKind, usize, usize),
        linears: impl IntoIterator<Item = Clipped>,
    ) -> Vec<Op> {
        let input_of = |limits: Option<MatrixLimits>| limits.map(|limits| limits.input);
        let mut ops = Vec::new();
        let mut linears = linears.into_iter().peekable();
        while let Some(&(_, limits)) = linears.peek() {
            let is_alike = |next: &Clipped| input_of(next.1) == input_of(limits);
            let alike = std::iter::from_fn(|| linears.next_if(is_alike));
            let alike = alike.map(|(linear, limits)| linear.within(limits));
            let projection = self.projection_at(kind, self.spec.width, column, alike);
            column = projection.stride;
            ops.push(norm.clone());
            ops.extend(limit_input(limits));
            ops.push(Op::Project(Projection {
                stride,
                ..projection
            }));
        }
        ops
    }

    fn merger(&mut self, tower: &TowerSpec, merger: &Merger, index: usize, size: usize) -> Vec<Op> {
        let name = |part| tower::in_merger(index, part);
        let patches = tower.patches_per_token();
        let width = match merger.joining {
            Joining::Concatenated => patches * tower.width,
            Joining::Averaged { .. } => tower.width,
        };
        let mut norm = |part, kind: Option<NormKind>, len| {
            kind.map(|kind| self.norm_of_len(name(part), kind, merger.epsilon, len))
        };
        let patch_norm = norm(tower::PATCH_NORM, merger.patch_norm, tower.width);
        let norm = norm(tower::NORM, merger.norm, width);
        let standardisation = merger.is_standardised.then(|| {
            let scale = name(tower::STANDARD);
            [names::bias_of(&scale), scale].map(|name| self.vector(name, width))
        });
        let mut ops = vec![Op::Merge(Merge {
            patches,
            width,
            patch_norm,
            joining: merger.joining,
            standardisation,
            norm,
        })];
        let mut project = |part, rows| {
            let linear = Linear::new(name(part), rows, merger.has_biases);
            self.projection(ProjectionKind::GateUp, width, [linear])
        };
        if let Some(activation) = merger.activation {
            let up = project(tower::UP, width);
            let activate = Activate::of_first(&up, activation);
            ops.extend([Op::Project(up), Op::Activate(activate)]);
        }
        ops.extend([Op::Project(project(tower::OUTPUT, size)), Op::Emit { size }]);
        ops
    }
}
