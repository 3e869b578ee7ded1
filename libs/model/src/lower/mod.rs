//! Lowers a [`ModelSpec`] to ops. This is the one place that knows what a layer computes.

mod attention;
mod feed_forward;
mod prediction;
mod recurrent;
mod tower;

use std::f32::consts::FRAC_1_SQRT_2;

pub use self::tower::MAX_PATCHES;
use crate::kv_layout::KvLayout;
use crate::layer::*;
use crate::names;
use crate::ops::*;
use crate::program::{Program, Segment};
use crate::rope::RopeTables;
use crate::rows::LANES;
use crate::spec::{HeadOutput, ModelSpec};
use crate::tensor::{Group, TensorId, TensorShape, TensorSpec};
use crate::vision::{Limits, MatrixLimits};

impl Program {
    /// `spec` must have passed its check. `context` is the longest sequence that will be served.
    pub fn new(spec: &ModelSpec, context: usize) -> Self {
        let mut lowering = Lowering {
            spec: &spec.with_all_layers(),
            ropes: RopeTables::new(&spec.ropes, context),
            tensors: Vec::new(),
            group: Group::Embedding,
        };
        let layers = spec.layers.len();
        let predicts = spec.prediction_layer.is_some();
        let table = lowering.matrix(names::EMBEDDING.into(), spec.vocab_size, spec.width);
        let mut segments = vec![Segment::of(lowering.embedding(table))];
        if predicts {
            lowering.start_prediction(layers, &mut segments[0]);
        }
        // Pooling and a prediction head may need any row, but sampling needs only those that were
        // asked for.
        let last_with_state = spec
            .layers
            .iter()
            .rposition(|layer| layer.attention().is_none_or(|own| own.kv_from.is_none()))
            .filter(|_| spec.pooling().is_none() && !predicts);
        for index in 0..layers {
            let mut mixer = lowering.mixer(index);
            if last_with_state == Some(index) {
                keep_only_outputs(&mut mixer);
            }
            segments.push(Segment::of(mixer));
            segments.push(Segment::of(lowering.feed_forward(index)));
        }
        lowering.group = Group::Head;
        segments.push(Segment::of(lowering.head(table)));
        if let (true, [.., last, head]) = (predicts, &mut segments[..]) {
            lowering.end_prediction(layers, last, head);
        }
        Self {
            width: spec.width,
            vocab_size: spec.vocab_size,
            context,
            segments,
            mergers: Vec::new(),
            tensors: lowering.tensors,
            kv: KvLayout::new(spec, context),
        }
    }
}

impl Segment {
    fn of(ops: Vec<Op>) -> Self {
        Self {
            ops,
            prediction_ops: Vec::new(),
        }
    }
}

/// Drops the rows that have no output, as soon as the mixer has written its state.
fn keep_only_outputs(mixer: &mut Vec<Op>) {
    let stored = mixer.iter().position(|op| matches!(op, Op::StoreKv { .. }));
    mixer.insert(stored.map_or(mixer.len(), |at| at + 1), Op::KeepOutputs);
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
    limits: Option<Limits>,
    norm: Option<NormOfResults>,
}

struct NormOfResults {
    /// Of its weights, if it has any.
    name: Option<String>,
    len: usize,
    epsilon: f32,
}

impl Linear {
    fn new(name: String, rows: usize, has_bias: bool) -> Self {
        Self {
            name,
            rows,
            has_bias,
            limits: None,
            norm: None,
        }
    }

    fn within(self, limits: Option<MatrixLimits>) -> Self {
        let limits = limits.map(|limits| limits.output);
        Self { limits, ..self }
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
        let has_positions = spec.embedding.learned_positions;
        let table =
            has_positions.then(|| self.matrix(names::POSITIONS.into(), spec.context, spec.width));
        let types = spec.embedding.token_types.unwrap_or(has_positions.into());
        if types > 0 {
            let second = [names::TOKEN_TYPE, names::SECOND_TOKEN_TYPE][types - 1];
            let both = [names::TOKEN_TYPE, second].map(|name| self.vector(name.into(), spec.width));
            ops.push(Op::AddTokenTypes(both));
        }
        ops.extend(table.map(|table| Op::AddPositions { table }));
        if !spec.ropes.is_empty() {
            ops.push(Op::RopeAngles(self.ropes.clone()));
        }
        if let Some(size) = spec.embedding.layer_input_size {
            ops.extend(self.layer_inputs(size));
        }
        ops
    }

    fn layer_inputs(&mut self, size: usize) -> [Op; 3] {
        let spec = self.spec;
        let width = spec.layers.len() * size;
        self.group = Group::LayerInputs;
        let norm = NormOfResults {
            name: Some(names::LAYER_INPUT_NORM.into()),
            len: size,
            // This stands in for dividing the results by the root of the model's width.
            epsilon: spec.head.norm_epsilon * spec.width as f32,
        };
        let linear = Linear::new(names::LAYER_INPUT_PROJECTION.into(), width, false);
        let linear = linear.with_norm(Some(norm));
        [
            Op::Norm(None),
            Op::Project(self.projection(ProjectionKind::GateUp, spec.width, [linear])),
            Op::EmbedLayers(LayerInputs {
                table: self.matrix(names::LAYER_INPUT_TABLE.into(), spec.vocab_size, width),
                table_scale: (size as f32).sqrt(),
                scale: FRAC_1_SQRT_2,
                column: self.ropes.width(),
                width,
            }),
        ]
    }

    fn mixer(&mut self, layer: usize) -> Vec<Op> {
        let LayerSpec {
            mixer, mut norms, ..
        } = self.spec.layers[layer];
        if layer == 0 && self.spec.embedding.is_normalised {
            norms.placement = NormPlacement::Stream;
        }
        self.group = Group::Layer(layer as u32);
        let mut ops = vec![self.input_norm(names::in_layer(layer, names::ATTN_NORM), norms)];
        ops.extend(match mixer {
            Mixer::Attention(attention) => match attention.latent {
                None => self.attention(layer, attention),
                Some(latent) => self.latent_attention(layer, attention, latent),
            },
            Mixer::GatedDelta(scan) => self.gated_delta(layer, scan),
            Mixer::Mamba2(scan) => self.mamba2(layer, scan),
            Mixer::ShortConv(conv) => self.short_conv(layer, conv),
        });
        ops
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
                    stride: spec.vocab_size.next_multiple_of(LANES),
                };
                Op::Sample {
                    norm: Some(norm),
                    logits,
                    scaling: LogitScaling {
                        scale,
                        cap: spec.head.logit_cap,
                    },
                }
            }
        };
        std::iter::once(op).chain(self.after_pooling()).collect()
    }

    fn after_pooling(&mut self) -> Vec<Op> {
        let spec = self.spec;
        let mut cols = spec.width;
        let mut ops = Vec::new();
        for (index, layer) in spec.pooled_layers.iter().enumerate() {
            let linear = Linear::new(names::pooled(index), layer.size, layer.has_bias);
            ops.push(Op::AfterPooling(AfterPooling {
                projection: self.projection(ProjectionKind::GateUp, cols, [linear]),
                activation: layer.activation,
                norm: layer.has_norm.then(|| {
                    let name = names::pooled_norm(index);
                    self.norm_of_len(name, spec.head.norm, spec.head.norm_epsilon, layer.size)
                }),
            }));
            cols = layer.size;
        }
        ops
    }

    /// `is_last` says that the layer ends with it.
    fn residual(&self, layer: usize, is_last: bool) -> Residual {
        let output_scale = self.spec.layers[layer].output_scale;
        Residual {
            scale: self.spec.residual_scale,
            experts_used: None,
            stream_scale: output_scale.filter(|_| is_last).unwrap_or(1.0),
        }
    }

    /// The ops that end a mixer, whose result is `cols` wide and in `input`.
    fn mixer_output(&mut self, layer: usize, output: Linear, cols: usize) -> [Op; 2] {
        let name = names::in_layer(layer, names::POST_ATTN_NORM);
        let output = output.with_norm(self.output_norm(name, self.spec.layers[layer].norms));
        [
            Op::Project(self.projection(ProjectionKind::AttentionOutput, cols, [output])),
            Op::AddResidual(self.residual(layer, false)),
        ]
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
        let norm = self.whole_norm(name, norms);
        norms.placement.normalises_output().then_some(norm)
    }

    fn whole_norm(&self, name: String, norms: Norms) -> NormOfResults {
        NormOfResults {
            name: Some(name),
            len: self.spec.width,
            epsilon: norms.epsilon,
        }
    }

    fn norm(&mut self, name: String, kind: NormKind, epsilon: f32) -> Norm {
        self.norm_of_len(name, kind, epsilon, self.spec.width)
    }

    fn norm_of_len(&mut self, name: String, kind: NormKind, epsilon: f32, len: usize) -> Norm {
        let bias_name = (kind == NormKind::Layer).then(|| names::bias_of(&name));
        Norm {
            weights: self.vector(name, len),
            bias: bias_name.map(|name| self.vector(name, len)),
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
        self.projection_at(kind, cols, 0, linears)
    }

    /// Its results start at `column`, and its stride ends with them.
    fn projection_at(
        &mut self,
        kind: ProjectionKind,
        cols: usize,
        column: usize,
        linears: impl IntoIterator<Item = Linear>,
    ) -> Projection {
        let mut projection = Projection {
            kind,
            cols,
            matrices: Vec::new(),
            stride: column,
        };
        for Linear {
            name,
            rows,
            has_bias,
            limits,
            norm,
        } in linears
        {
            let bias_name = has_bias.then(|| names::bias_of(&name));
            let weights = self.matrix(name, rows, cols);
            let bias = bias_name.map(|name| self.vector(name, rows));
            let norm = norm.map(|norm| self.result_norm(norm));
            let column = projection.stride;
            projection.stride += rows.next_multiple_of(LANES);
            projection.matrices.push(Matrix {
                weights,
                rows,
                column,
                epilogue: Epilogue { bias, limits, norm },
            });
        }
        projection
    }

    fn result_norm(&mut self, NormOfResults { name, len, epsilon }: NormOfResults) -> ResultNorm {
        ResultNorm {
            weights: name.map(|name| self.vector(name, len)),
            len,
            epsilon,
        }
    }

    fn matrix(&mut self, name: String, rows: usize, cols: usize) -> TensorId {
        self.declare(name, TensorShape::Matrix { rows, cols })
    }

    fn vector(&mut self, name: String, len: usize) -> TensorId {
        // A vector that is used twice is declared within a few tensors of its first use.
        let mut recent = self.tensors.iter().enumerate().rev().take(16);
        let known = recent.find(|(_, tensor)| tensor.name == name);
        let known = known.map(|(index, _)| TensorId(index));
        known.unwrap_or_else(|| self.declare(name, TensorShape::Vector(len)))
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
