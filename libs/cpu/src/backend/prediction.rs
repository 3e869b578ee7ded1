//! The ops that hand the model's final states to a prediction head.

use jitllm_container::WeightType;
use jitllm_model::Activations;
use jitllm_model::ops::Norm;

use super::norm::apply_norm;
use super::step::Step;

impl<W> Step<'_, W> {
    pub fn save_states(&mut self) {
        let width = self.program.width;
        let Activations { stream, states, .. } = self.activations;
        let is_whole = self.rows == self.batch.tokens.len();
        for row in 0..self.rows {
            let place = if is_whole {
                row
            } else {
                self.batch.output_rows[row]
            };
            states.row_mut(place)[..width].copy_from_slice(&stream.row(row)[..width]);
        }
    }

    pub fn join_states(
        &mut self,
        stream_norm: &Norm,
        states_norm: &Norm,
        types: impl Iterator<Item = WeightType>,
    ) {
        let Self { cpu, tensors, .. } = *self;
        let width = self.program.width;
        let Activations { stream, states, .. } = self.activations;
        let rows = stream.first_mut(self.rows).zip(states.first_mut(self.rows));
        let join = |(embedding, state): (&mut [f32], &mut [f32]), out: &mut [f32]| {
            let (left, right) = out.split_at_mut(width);
            apply_norm(cpu, tensors, stream_norm, &mut embedding[..width], left);
            apply_norm(cpu, tensors, states_norm, &mut state[..width], right);
            embedding.fill(0.0);
        };
        self.buffers
            .input
            .fill((cpu, self.pool), 2 * width, types, rows, join);
        self.profile.charge("norm");
    }
}
