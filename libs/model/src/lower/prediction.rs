//! Lowers a prediction head: one more layer, which reads the model's final state at a position and
//! the token after it, and shares the model's embedding and output matrix.

use super::{Linear, Lowering, keep_only_outputs};
use crate::names;
use crate::ops::*;
use crate::program::Segment;
use crate::tensor::Group;

impl Lowering<'_> {
    /// `layer` is the index of the head's layer. This part stays on the host with the embedding.
    pub(super) fn start_prediction(&mut self, layer: usize, embedding: &mut Segment) {
        let width = self.spec.width;
        self.group = Group::LayerInputs;
        let join = Op::JoinStates {
            stream: self.prediction_norm(layer, names::PREDICTION_EMBEDDING_NORM),
            states: self.prediction_norm(layer, names::PREDICTION_HIDDEN_NORM),
        };
        let matrix = Linear::new(
            names::in_layer(layer, names::PREDICTION_INPUT),
            width,
            false,
        );
        embedding.prediction_ops = embedding.ops.clone();
        embedding.prediction_ops.extend([
            join,
            Op::Project(self.projection(ProjectionKind::Down, 2 * width, [matrix])),
            Op::AddResidual(Residual {
                scale: 1.0,
                experts_used: None,
                stream_scale: 1.0,
            }),
        ]);
    }

    /// The model and the head each end with a norm of their own, and then share `head`.
    pub(super) fn end_prediction(&mut self, layer: usize, last: &mut Segment, head: &mut Segment) {
        let in_place = |norm| {
            Op::Norm(Some(Norm {
                replaces_stream: true,
                ..norm
            }))
        };
        if let [Op::Sample { norm, .. }] = &mut head.ops[..] {
            last.ops.extend(norm.take().map(in_place));
        }
        last.prediction_ops = self.mixer(layer);
        keep_only_outputs(&mut last.prediction_ops);
        let norm = self.prediction_norm(layer, names::PREDICTION_NORM);
        last.prediction_ops.extend(self.feed_forward(layer));
        last.prediction_ops.push(in_place(norm));

        head.ops.splice(..0, [Op::SaveStates, Op::KeepOutputs]);
        head.prediction_ops = head.ops.clone();
    }

    fn prediction_norm(&mut self, layer: usize, part: &str) -> Norm {
        let head = self.spec.head;
        self.norm(names::in_layer(layer, part), head.norm, head.norm_epsilon)
    }
}
