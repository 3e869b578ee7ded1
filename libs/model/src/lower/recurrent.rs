//! Lowers the recurrent mixers, from the norm's result in `input` on.

use super::{Linear, Lowering};
use crate::layer::{Activation, ScanSpec, ShortConvSpec};
use crate::names;
use crate::ops::*;
use crate::rows::LANES;

impl Lowering<'_> {
    pub(super) fn gated_delta(&mut self, layer: usize, spec: ScanSpec) -> Vec<Op> {
        self.scan(layer, spec, ScanRule::GatedDelta)
    }

    pub(super) fn mamba2(&mut self, layer: usize, spec: ScanSpec) -> Vec<Op> {
        let skip = self.vector(names::in_layer(layer, names::SSM_SKIP), spec.heads);
        self.scan(layer, spec, ScanRule::Mamba2 { skip })
    }

    fn scan(&mut self, layer: usize, spec: ScanSpec, rule: ScanRule) -> Vec<Op> {
        let width = self.spec.width;
        let name = |part| names::in_layer(layer, part);
        let mut linears = vec![
            Linear::new(name(names::SSM_IN), spec.channels(), false),
            Linear::new(name(names::SSM_GATE), spec.value_width(), false),
            Linear::new(name(names::SSM_STEP), spec.heads, true),
        ];
        let keys = spec.key_width();
        let values = spec.value_width();
        let ([queries, keys, values], norm_len) = match rule {
            ScanRule::GatedDelta => {
                linears.push(Linear::new(name(names::SSM_STRENGTH), spec.heads, false));
                ([0, keys, 2 * keys], spec.value_size)
            }
            ScanRule::Mamba2 { .. } => ([values + keys, values, 0], values),
        };
        let mut inputs = self.projection(ProjectionKind::Qkv, width, linears);
        let steps = inputs.matrices[2].column;
        let strengths = steps + spec.heads.next_multiple_of(LANES);
        let columns = ScanColumns {
            queries,
            keys,
            values,
            gate: inputs.matrices[1].column,
            steps,
            strengths,
            end: strengths + spec.heads.next_multiple_of(LANES),
        };
        inputs.stride = columns.end;
        let convolution = Convolution {
            is_activated: true,
            ..self.convolution(layer, &inputs, spec.taps, spec.has_conv_bias)
        };
        let scan = Scan {
            layer,
            spec,
            rule,
            columns,
            rates: self.vector(name(names::SSM_RATE), spec.heads),
            norm_weights: self.vector(name(names::SSM_NORM), norm_len),
            epsilon: self.spec.layers[layer].norms.epsilon,
        };
        let mut ops = vec![
            Op::Project(inputs),
            Op::Convolve(convolution),
            Op::Scan(scan),
        ];
        let output = Linear::new(name(names::SSM_OUT), width, false);
        ops.extend(self.mixer_output(layer, output, spec.value_width()));
        ops
    }

    pub(super) fn short_conv(&mut self, layer: usize, spec: ShortConvSpec) -> Vec<Op> {
        let width = self.spec.width;
        let linear = |part| Linear::new(names::in_layer(layer, part), width, spec.has_biases);
        let linears = [names::SSM_IN, names::SSM_GATE, names::SSM_IN_GATE].map(linear);
        let inputs = self.projection(ProjectionKind::Qkv, width, linears);
        let convolution = Convolution {
            factor_column: Some(inputs.matrices[2].column),
            ..self.convolution(layer, &inputs, spec.taps, spec.has_biases)
        };
        let gate = Activate {
            up_column: Some(inputs.matrices[1].column),
            ..Activate::of_first(&inputs, Activation::Identity)
        };
        let mut ops = vec![
            Op::Project(inputs),
            Op::Convolve(convolution),
            Op::Activate(gate),
        ];
        ops.extend(self.mixer_output(layer, linear(names::SSM_OUT), width));
        ops
    }

    /// A plain one of the first matrix's results.
    fn convolution(
        &mut self,
        layer: usize,
        inputs: &Projection,
        taps: usize,
        has_bias: bool,
    ) -> Convolution {
        let channels = inputs.matrices[0].rows;
        let name = names::in_layer(layer, names::SSM_CONV);
        Convolution {
            layer,
            channels,
            taps,
            bias: has_bias.then(|| self.vector(names::bias_of(&name), channels)),
            weights: self.vector(name, taps * channels),
            factor_column: None,
            is_activated: false,
            stride: inputs.stride,
        }
    }
}
