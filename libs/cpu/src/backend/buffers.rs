//! The CPU's buffers for a step, made once for the largest.

use std::sync::Mutex;

use jitllm_model::{Program, Rows};

use super::CpuSettings;
use super::routing::Routes;
use crate::attention::Attention;
use crate::matmul::Input;
use crate::sampler::Sampler;

/// `jitllm_model::ops` says what `input`, `hidden`, `output` and `side` hold.
pub struct Buffers {
    pub input: Input,
    /// An input with a row for each pair of a token and one of its experts, or one of its heads.
    pub split_input: Input,
    pub hidden: Rows,
    pub output: Rows,
    pub side: Rows,
    pub attention: Attention,
    pub routes: Routes,
    /// Of a later layer.
    pub guessed_routes: Routes,
    /// One for each thread.
    pub samplers: Vec<Mutex<Sampler>>,
}

impl Buffers {
    pub fn new(program: &Program, settings: CpuSettings) -> Self {
        let widths = program.buffer_widths();
        let routed_rows = widths.routed_rows(settings.tokens);
        let rows = settings.tokens.max(routed_rows);
        let hidden = Rows::largest(&widths.hidden_shapes(settings.tokens));
        Self {
            input: Input::new(settings.tokens, widths.input),
            split_input: Input::for_shapes(
                &widths.split_input_shapes(settings.tokens, program.width),
            ),
            hidden: Rows::new(hidden.rows, hidden.width),
            side: Rows::new(settings.tokens, widths.side),
            output: Rows::new(rows, program.width),
            attention: Attention::new(settings.cpu, settings.threads),
            routes: Routes::default(),
            guessed_routes: Routes::default(),
            samplers: (0..settings.threads).map(|_| Mutex::default()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use jitllm_model::{Activations, Experts, Routing};

    use super::*;
    use crate::Cpu;

    /// The planner reserves this memory without depending on this crate.
    #[test]
    fn the_planner_knows_their_size() {
        let dense = jitllm_container::seeded::shape("1b").unwrap();
        let mut mixture = dense.clone();
        mixture.use_experts(Experts { count: 8, used: 3 }, Routing::SoftmaxOverUsed);
        let [hybrid, latent] =
            ["hybrid", "latent"].map(|name| jitllm_container::seeded::shape(name).unwrap());
        for (spec, tokens, threads) in [
            (&dense, 1, 64),
            (&dense, 300, 2),
            (&mixture, 37, 5),
            (&hybrid, 99, 3),
            (&latent, 99, 3),
        ] {
            let program = Program::new(spec, 5000);
            let widths = program.buffer_widths();
            let settings = CpuSettings {
                cpu: Cpu::PORTABLE,
                threads,
                tokens,
                kv_blocks: 1,
            };
            let buffers = Buffers::new(&program, settings);
            let attention = spec.attentions().next().unwrap();
            let bytes = Activations::bytes(&program, tokens)
                + buffers.input.allocated_bytes()
                + buffers.split_input.allocated_bytes()
                + buffers.side.allocated_bytes()
                + buffers.hidden.allocated_bytes()
                + buffers.output.allocated_bytes()
                + Attention::most_bytes(attention, threads, tokens, program.context)
                + threads * Sampler::most_bytes(widths.logits);
            assert_eq!(
                jitllm_planner::cpu_scratch_bytes(&program, tokens, threads),
                bytes
            );
        }
    }
}
