//! Lowers a [`ModelSpec`] to ops. This is the one place that knows what a layer computes.

use crate::kv_layout::KvLayout;
use crate::layer::*;
use crate::names;
use crate::ops::*;
use crate::program::{Program, Segment};
use crate::rope::RopeTables;
use crate::rows::LANES;
use crate::spec::{HeadOutput, ModelSpec};
use crate::tensor::{Group, TensorId, TensorShape, TensorSpec};

impl Program {
    /// `spec` must have passed its check. `context` is the longest sequence that will be served.
    pub fn new(spec: &ModelSpec, context: usize) -> Self {
        let mut lowering = Lowering {
            spec,
            ropes: RopeTables::new(&spec.ropes, context),
            tensors: Vec::new(),
            group: Group::Embedding,
        };
        let table = lowering.matrix(names::EMBEDDING.into(), spec.vocab_size, spec.width);
        let mut segments = vec![lowering.embedding(table)];
        for (index, layer) in spec.layers.iter().enumerate() {
            lowering.group = Group::Layer(index as u32);
            segments.push(match &layer.mixer {
                Mixer::Attention(attention) => lowering.attention(index, attention, layer.norms),
            });
            segments.push(match &layer.ffn {
                FeedForward::Dense(mlp) => lowering.dense(index, mlp, layer.norms),
                FeedForward::Moe(moe) => lowering.moe(index, moe, layer.norms),
            });
        }
        lowering.group = Group::Head;
        segments.push(lowering.head(table));
        Self {
            width: spec.width,
            vocab_size: spec.vocab_size,
            context,
            segments: segments.into_iter().map(|ops| Segment { ops }).collect(),
            tensors: lowering.tensors,
            kv: KvLayout::new(spec, context),
        }
    }
}

/// Declares each tensor as an op comes to need it, which makes that the order of a file's pages.
struct Lowering<'a> {
    spec: &'a ModelSpec,
    ropes: RopeTables,
    tensors: Vec<TensorSpec>,
    /// The group of the tensors that are declared next.
    group: Group,
}

/// A matrix to be declared.
struct Linear {
    name: String,
    rows: usize,
    has_bias: bool,
    norm: Option<NormOfResults>,
}

struct NormOfResults {
    name: String,
    len: usize,
    epsilon: f32,
}

impl Linear {
    fn new(name: String, rows: usize, has_bias: bool) -> Self {
        Self {
            name,
            rows,
            has_bias,
            norm: None,
        }
    }

    fn with_norm(self, norm: Option<NormOfResults>) -> Self {
        Self { norm, ..self }
    }
}

impl Lowering<'_> {
    fn embedding(&mut self, table: TensorId) -> Vec<Op> {
        let spec = self.spec;
        let mut ops = vec![Op::Embed {
            table,
            scale: spec.embedding.scale,
        }];
        if spec.embedding.learned_positions {
            ops.push(Op::AddPositions {
                table: self.matrix(names::POSITIONS.into(), spec.context, spec.width),
                token_type: self.vector(names::TOKEN_TYPE.into(), spec.width),
            });
        }
        if !spec.ropes.is_empty() {
            ops.push(Op::RopeAngles(self.ropes.clone()));
        }
        ops
    }

    fn attention(&mut self, layer: usize, &attention: &AttentionSpec, norms: Norms) -> Vec<Op> {
        let width = self.spec.width;
        let name = |part| names::in_layer(layer, part);
        let qk_norm = |part, rows| {
            let len = match attention.qk_norm? {
                QkNorm::PerHead => attention.head_size,
                QkNorm::AllHeads => rows,
            };
            Some(NormOfResults {
                name: name(part),
                len,
                epsilon: norms.epsilon,
            })
        };
        let biases = attention.biases;
        let queries = attention.query_width();
        let keys = attention.key_width();
        let qkv = [
            Linear::new(name(names::ATTN_Q), queries, biases.query)
                .with_norm(qk_norm(names::ATTN_Q_NORM, queries)),
            Linear::new(name(names::ATTN_K), keys, biases.key)
                .with_norm(qk_norm(names::ATTN_K_NORM, keys)),
            Linear::new(name(names::ATTN_V), keys, biases.value),
        ];
        let output = Linear::new(name(names::ATTN_OUTPUT), width, biases.output)
            .with_norm(self.output_norm(name(names::POST_ATTN_NORM), norms));

        let mut ops = vec![
            self.input_norm(name(names::ATTN_NORM), norms),
            Op::Project(self.projection(ProjectionKind::Qkv, width, qkv)),
        ];
        if let Some(index) = attention.rope {
            let rotation = Rotation {
                table_offset: self.ropes.offset(index),
                dims: self.spec.ropes[index].dims,
                pairing: self.spec.ropes[index].pairing,
            };
            ops.push(Op::Rope {
                attention,
                rotation,
            });
        }
        ops.push(Op::StoreKv { layer, attention });
        // Pooling may need any row, but sampling needs only those that were asked for.
        if layer + 1 == self.spec.layers.len() && self.spec.pooling().is_none() {
            ops.push(Op::KeepOutputs);
        }
        ops.push(Op::Attend { layer, attention });
        ops.push(Op::Project(self.projection(
            ProjectionKind::AttentionOutput,
            queries,
            [output],
        )));
        ops.push(self.add_residual(None));
        ops
    }

    fn dense(&mut self, layer: usize, mlp: &MlpSpec, norms: Norms) -> Vec<Op> {
        let name = |part: &str| names::in_layer(layer, part);
        let output_norm = self.output_norm(name(names::POST_FFN_NORM), norms);
        vec![
            self.input_norm(name(names::FFN_NORM), norms),
            Op::Project(self.gate_up(mlp, name)),
            Op::Activate(activate(mlp)),
            Op::Project(self.down(mlp, name(names::FFN_DOWN), output_norm)),
            self.add_residual(None),
        ]
    }

    fn moe(&mut self, layer: usize, moe: &MoeSpec, norms: Norms) -> Vec<Op> {
        let MoeSpec {
            experts,
            routing,
            expert: mlp,
        } = *moe;
        let norm = self.input_norm(names::in_layer(layer, names::FFN_NORM), norms);
        let router = Linear::new(
            names::in_layer(layer, names::FFN_ROUTER),
            experts.count,
            false,
        );
        let router = self.projection(ProjectionKind::Router, self.spec.width, [router]);
        let mut bank = ExpertBank {
            experts,
            gate_up: Vec::new(),
            activate: activate(&mlp),
            down: Vec::new(),
        };
        for expert in 0..experts.count {
            let name = |part: &str| names::in_expert(layer, expert, part);
            self.group = Group::Expert {
                layer: layer as u32,
                expert: expert as u32,
            };
            bank.gate_up.push(self.gate_up(&mlp, name));
            bank.down.push(self.down(&mlp, name(names::FFN_DOWN), None));
        }
        vec![
            norm,
            Op::Project(router),
            Op::Route { experts, routing },
            Op::Experts(bank),
            self.add_residual(Some(experts.used)),
        ]
    }

    fn head(&mut self, embedding_table: TensorId) -> Vec<Op> {
        let spec = self.spec;
        let norm = self.norm(
            names::OUTPUT_NORM.into(),
            spec.head.norm,
            spec.head.norm_epsilon,
        );
        let op = match spec.head.output {
            HeadOutput::Embedding(pooling) => Op::Pool { norm, pooling },
            HeadOutput::Logits { tied, scale } => {
                let weights = if tied {
                    embedding_table
                } else {
                    self.matrix(names::OUTPUT.into(), spec.vocab_size, spec.width)
                };
                let matrix = Matrix {
                    weights,
                    rows: spec.vocab_size,
                    column: 0,
                    epilogue: Epilogue::default(),
                };
                let logits = Projection {
                    kind: ProjectionKind::Logits,
                    cols: spec.width,
                    matrices: vec![matrix],
                };
                Op::Sample {
                    norm,
                    logits,
                    scale,
                }
            }
        };
        vec![op]
    }

    fn gate_up(&mut self, mlp: &MlpSpec, name: impl Fn(&str) -> String) -> Projection {
        let gate = mlp
            .gated
            .then(|| Linear::new(name(names::FFN_GATE), mlp.width, mlp.biases.gate));
        let up = Linear::new(name(names::FFN_UP), mlp.width, mlp.biases.up);
        self.projection(
            ProjectionKind::GateUp,
            self.spec.width,
            gate.into_iter().chain([up]),
        )
    }

    fn down(&mut self, mlp: &MlpSpec, name: String, norm: Option<NormOfResults>) -> Projection {
        let down = Linear::new(name, self.spec.width, mlp.biases.down).with_norm(norm);
        self.projection(ProjectionKind::Down, mlp.width, [down])
    }

    fn add_residual(&self, experts_used: Option<usize>) -> Op {
        Op::AddResidual(Residual {
            scale: self.spec.residual_scale,
            experts_used,
        })
    }

    fn input_norm(&mut self, name: String, norms: Norms) -> Op {
        if norms.placement == NormPlacement::Output {
            return Op::Norm(None);
        }
        let mut norm = self.norm(name, norms.kind, norms.epsilon);
        norm.replaces_stream = norms.placement == NormPlacement::Stream;
        Op::Norm(Some(norm))
    }

    fn output_norm(&self, name: String, norms: Norms) -> Option<NormOfResults> {
        let norm = NormOfResults {
            name,
            len: self.spec.width,
            epsilon: norms.epsilon,
        };
        norms.placement.normalises_output().then_some(norm)
    }

    fn norm(&mut self, name: String, kind: NormKind, epsilon: f32) -> Norm {
        let bias_name = (kind == NormKind::Layer).then(|| names::bias_of(&name));
        Norm {
            weights: self.vector(name, self.spec.width),
            bias: bias_name.map(|name| self.vector(name, self.spec.width)),
            epsilon,
            replaces_stream: false,
        }
    }

    fn projection(
        &mut self,
        kind: ProjectionKind,
        cols: usize,
        linears: impl IntoIterator<Item = Linear>,
    ) -> Projection {
        let mut projection = Projection {
            kind,
            cols,
            matrices: Vec::new(),
        };
        for Linear {
            name,
            rows,
            has_bias,
            norm,
        } in linears
        {
            let bias_name = has_bias.then(|| names::bias_of(&name));
            let weights = self.matrix(name, rows, cols);
            let bias = bias_name.map(|name| self.vector(name, rows));
            let norm = norm.map(|NormOfResults { name, len, epsilon }| ResultNorm {
                weights: self.vector(name, len),
                len,
                epsilon,
            });
            let column = projection.width();
            projection.matrices.push(Matrix {
                weights,
                rows,
                column,
                epilogue: Epilogue { bias, norm },
            });
        }
        projection
    }

    fn matrix(&mut self, name: String, rows: usize, cols: usize) -> TensorId {
        self.declare(name, TensorShape::Matrix { rows, cols })
    }

    fn vector(&mut self, name: String, len: usize) -> TensorId {
        self.declare(name, TensorShape::Vector(len))
    }

    fn declare(&mut self, name: String, shape: TensorShape) -> TensorId {
        self.tensors.push(TensorSpec {
            name,
            shape,
            group: self.group,
        });
        TensorId(self.tensors.len() - 1)
    }
}

fn activate(mlp: &MlpSpec) -> Activate {
    Activate {
        activation: mlp.activation,
        width: mlp.width,
        up_column: mlp.gated.then(|| mlp.width.next_multiple_of(LANES)),
    }
}
