//! What the CPU and a GPU both offer: to run segments of a program, and to keep their KV blocks.

use std::ops::Range;

use crate::batch::Batch;
use crate::kv_layout::GroupBlock;
use crate::program::Program;
use crate::rows::Rows;
use crate::sampling::Output;

pub trait Backend {
    /// Runs these segments of the program. It writes the keys and values of the batch's own
    /// positions, and new recurrent states beside the old, so a step that fails can be run again.
    fn run(
        &mut self,
        segments: Range<usize>,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), BackendError>;

    fn copy_block(&mut self, from: u32, to: u32);

    /// Fills in this backend's layers of `out`, which has a whole block for each of `blocks`.
    /// No group may appear twice.
    fn read_blocks(&mut self, blocks: &[GroupBlock], out: &mut [u8]) -> Result<(), BackendError>;

    /// The reverse of [`Self::read_blocks`].
    fn write_blocks(&mut self, blocks: &[GroupBlock], contents: &[u8]) -> Result<(), BackendError>;
}

/// What one backend hands to the next during a step, in host memory.
pub struct Activations {
    /// The residual stream.
    pub stream: Rows,
    /// What layers need to know of each token: its RoPE tables, and then any inputs for each layer.
    pub token_inputs: Rows,
    /// With a prediction head: each row's state after the last norm. The model writes them, and the
    /// head reads them and writes those of its own output rows.
    pub states: Rows,
    /// A few rows of logits at a time, before their scale.
    pub logits: Rows,
    /// One for each request of the batch.
    pub outputs: Vec<Output>,
}

impl Activations {
    /// The rows of `logits`. A row is as wide as the vocabulary, so a whole batch would be large.
    pub const LOGIT_ROWS: usize = 32;

    /// With room for `tokens` rows.
    pub fn new(program: &Program, tokens: usize) -> Self {
        let widths = program.buffer_widths();
        Self {
            stream: Rows::new(tokens, program.width),
            token_inputs: Rows::new(tokens, widths.token_inputs),
            states: Rows::new(tokens, widths.states),
            logits: Rows::new(tokens.min(Self::LOGIT_ROWS), widths.logits),
            outputs: Vec::new(),
        }
    }

    pub fn bytes(program: &Program, tokens: usize) -> usize {
        let widths = program.buffer_widths();
        Rows::bytes(tokens, program.width)
            + Rows::bytes(tokens, widths.token_inputs)
            + Rows::bytes(tokens, widths.states)
            + Rows::bytes(tokens.min(Self::LOGIT_ROWS), widths.logits)
    }

    /// Copies each token's stream and then its inputs to `rows`. `ends` are where those end in one.
    pub fn save(&self, rows: &mut [f32], ends: [usize; 2]) {
        for (index, row) in rows.chunks_exact_mut(ends[1]).enumerate() {
            let (stream, inputs) = row.split_at_mut(ends[0]);
            stream.copy_from_slice(&self.stream.row(index)[..stream.len()]);
            inputs.copy_from_slice(&self.token_inputs.row(index)[..inputs.len()]);
        }
    }

    /// The reverse of [`Self::save`].
    pub fn load(&mut self, rows: &[f32], ends: [usize; 2]) {
        for (index, row) in rows.chunks_exact(ends[1]).enumerate() {
            let (stream, inputs) = row.split_at(ends[0]);
            self.stream.row_mut(index)[..stream.len()].copy_from_slice(stream);
            self.token_inputs.row_mut(index)[..inputs.len()].copy_from_slice(inputs);
        }
    }

    /// Call this before the first backend of a step.
    pub fn begin(&mut self, batch: &Batch) {
        self.outputs.clear();
        self.outputs.resize(batch.requests.len(), Output::NotFinite);
    }
}

/// Tokens that a GPU has routed, for experts that are on the host.
pub struct RoutedRows<'a> {
    /// Each token's input, which the host replaces with the weighted sum of its experts' results.
    pub rows: &'a mut [f32],
    /// The floats in each of those rows.
    pub stride: usize,
    /// For each token, its experts from best to worst, with their weights.
    pub routes: &'a [(usize, f32)],
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum BackendError {
    /// Weights did not arrive, which is no fault of the backend.
    #[error("{0}")]
    WeightsUnavailable(String),
    /// Some weights cannot be read from the file, though others can.
    #[error("{0}")]
    WeightsUnreadable(String),
    #[error("it ran out of memory")]
    OutOfMemory,
    /// The device is of no more use.
    #[error("{0}")]
    DeviceFailed(String),
}
