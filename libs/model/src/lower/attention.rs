//! Lowers attention, from the norm's result in `input` on.

use super::{Linear, Lowering, NormOfResults};
use crate::layer::{AttentionSpec, Latent, QkNorm};
use crate::names;
use crate::ops::*;
use crate::rows::LANES;

/// The norms of latent vectors have this, whatever the layer's other norms have.
const LATENT_EPSILON: f32 = 1e-6;

impl Lowering<'_> {
    pub(super) fn qkv_linears(&self, layer: usize, attention: AttentionSpec) -> [Linear; 3] {
        let epsilon = self.spec.layers[layer].norms.epsilon;
        let name = |part| names::in_layer(layer, part);
        let qk_norm = |part, rows| {
            let len = match attention.qk_norm? {
                QkNorm::PerHead => attention.head_size,
                QkNorm::AllHeads => rows,
            };
            Some(NormOfResults {
                name: Some(name(part)),
                len,
                epsilon,
            })
        };
        let value_norm = attention.normalises_values.then_some(NormOfResults {
            name: None,
            len: attention.head_size,
            epsilon,
        });
        let biases = attention.biases;
        let queries = attention.query_width();
        let keys = attention.key_width();
        [
            Linear::new(name(names::ATTN_Q), queries, biases.query)
                .with_norm(qk_norm(names::ATTN_Q_NORM, queries)),
            Linear::new(name(names::ATTN_K), keys, biases.key)
                .with_norm(qk_norm(names::ATTN_K_NORM, keys)),
            Linear::new(name(names::ATTN_V), keys, biases.value).with_norm(value_norm),
        ]
    }

    pub(super) fn attention(&mut self, layer: usize, attention: AttentionSpec) -> Vec<Op> {
        let width = self.spec.width;
        let name = |part| names::in_layer(layer, part);
        let biases = attention.biases;
        let queries = attention.query_width();
        let mut linears = Vec::from(self.qkv_linears(layer, attention));
        if attention.kv_from.is_some() {
            linears.truncate(1);
        }
        if attention.is_gated {
            linears.push(Linear::new(name(names::ATTN_GATE), queries, biases.query));
        }
        let mut ops = vec![Op::Project(self.projection(
            ProjectionKind::Qkv,
            width,
            linears,
        ))];
        ops.extend(self.attend(layer, attention, 0));
        let output = Linear::new(name(names::ATTN_OUTPUT), width, biases.output);
        ops.extend(self.mixer_output(layer, output, queries));
        ops
    }

    pub(super) fn latent_attention(
        &mut self,
        layer: usize,
        attention: AttentionSpec,
        latent: Latent,
    ) -> Vec<Op> {
        let columns = attention.columns();
        let heads = |column, step, len| HeadColumns {
            column,
            count: attention.heads,
            step,
            len,
            stride: columns.end,
        };
        let mut ops = self.latent_inputs(layer, attention, latent);

        let unrotated = attention.head_size - latent.rope_size;
        let queries = heads(columns.latent_heads, attention.head_size, unrotated);
        let absorbed = heads(0, attention.kv_shape().head_size, latent.kv_rank);
        ops.push(Op::ProjectHeads(HeadProjections {
            carried: latent.rope_size,
            ..self.head_projections(layer, names::ATTN_K_HEAD, queries, absorbed)
        }));
        ops.extend(self.attend(layer, attention, latent.kv_rank.next_multiple_of(LANES)));

        let sums = heads(0, latent.kv_rank, latent.kv_rank);
        let step = latent.value_size.next_multiple_of(LANES);
        let results = heads(columns.latent_heads, step, latent.value_size);
        let values = self.head_projections(layer, names::ATTN_V_HEAD, sums, results);
        ops.extend([Op::ProjectHeads(values), Op::Select(results)]);
        let name = names::in_layer(layer, names::ATTN_OUTPUT);
        let output = Linear::new(name, self.spec.width, attention.biases.output);
        ops.extend(self.mixer_output(layer, output, attention.heads * latent.value_size));
        ops
    }

    /// The ops that put the key that is cached, and the queries as the model has them, in `hidden`.
    fn latent_inputs(&mut self, layer: usize, attention: AttentionSpec, latent: Latent) -> Vec<Op> {
        let width = self.spec.width;
        let columns = attention.columns();
        let linear = |part, rows| Linear::new(names::in_layer(layer, part), rows, false);
        let normalised = |part, norm, len| {
            linear(part, len).with_norm(Some(NormOfResults {
                name: Some(names::in_layer(layer, norm)),
                len,
                epsilon: LATENT_EPSILON,
            }))
        };
        let mut project = |cols, column, linears: Vec<Linear>| {
            Op::Project(Projection {
                stride: columns.end,
                ..self.projection_at(ProjectionKind::Qkv, cols, column, linears)
            })
        };
        let queries = linear(names::ATTN_Q, attention.heads * attention.head_size);
        let mut first = vec![
            normalised(
                names::ATTN_KV_LATENT,
                names::ATTN_KV_LATENT_NORM,
                latent.kv_rank,
            ),
            linear(names::ATTN_K_ROTATED, latent.rope_size),
        ];
        let Some(rank) = latent.query_rank else {
            first.push(queries);
            return vec![project(width, columns.keys, first)];
        };
        first.push(normalised(
            names::ATTN_Q_LATENT,
            names::ATTN_Q_LATENT_NORM,
            rank,
        ));
        vec![
            project(width, columns.keys, first),
            Op::Select(HeadColumns {
                column: columns.rest,
                count: 1,
                step: rank,
                len: rank,
                stride: columns.end,
            }),
            project(rank, columns.latent_heads, vec![queries]),
        ]
    }

    fn head_projections(
        &mut self,
        layer: usize,
        part: &str,
        from: HeadColumns,
        to: HeadColumns,
    ) -> HeadProjections {
        let projection = |head| {
            let linear = Linear::new(names::in_expert(layer, head, part), to.len, false);
            let column = to.column + head * to.step;
            Projection {
                stride: to.stride,
                ..self.projection_at(ProjectionKind::Latent, from.len, column, [linear])
            }
        };
        HeadProjections {
            from,
            heads: (0..from.count).map(projection).collect(),
            step: to.step,
            carried: 0,
        }
    }

    /// `rotated_from` is where the rotated values start in a head.
    pub(super) fn rotate(&self, attention: AttentionSpec, rotated_from: usize) -> Option<Op> {
        let index = attention.rope?;
        let rope = &self.spec.ropes[index];
        let rotation = Rotation {
            table_offset: self.ropes.offset(index),
            start: rotated_from,
            dims: rope.dims,
            pairing: rope.pairing,
            scales_queries: rope.query_growth.is_some(),
        };
        Some(Op::Rope {
            attention,
            rotation,
        })
    }

    pub(super) fn attend(
        &mut self,
        layer: usize,
        attention: AttentionSpec,
        rotated_from: usize,
    ) -> Vec<Op> {
        let mut ops = Vec::from_iter(self.rotate(attention, rotated_from));
        if attention.kv_from.is_none() {
            ops.push(Op::StoreKv { layer, attention });
        }
        let sinks = attention
            .has_sinks
            .then(|| self.vector(names::in_layer(layer, names::ATTN_SINKS), attention.heads));
        ops.push(Op::Attend {
            layer,
            attention,
            sinks,
        });
        ops
    }
}
