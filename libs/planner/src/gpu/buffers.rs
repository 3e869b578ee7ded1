//! The buffers of a step on a device, and the records in them.

use jitllm_container::layout::RUN_LEN;
use jitllm_model::{BLOCK_TOKENS, BatchLimits, LANES, Op, Program, StateSpec};

use super::{FILLING_WORKGROUPS, TASK_WORDS, TaskShape};

/// Rows of logits computed at once. A row is as wide as the vocabulary, so a whole batch would be
/// large.
pub const LOGIT_ROWS: usize = 64;
pub const MAX_ALTERNATIVES: usize = 20;
/// A sampled token and its alternatives, each with a log-probability.
pub const RESULT_BYTES: usize = 8 * (1 + MAX_ALTERNATIVES);
/// The words that describe a token, a chunk, a sample request and an edit of a logit to the kernels.
pub const TOKEN_WORDS: usize = 2;
pub const CHUNK_WORDS: usize = 4;
pub const REQUEST_WORDS: usize = 10;
pub const EDIT_WORDS: usize = 3;
/// A product is not split into parts of fewer runs than this.
pub const LEAST_SPLIT_RUNS: usize = 8;
/// The results of the largest workgroup of a product.
const LARGEST_TILE: usize = 128 * 128;
/// The values of a head in one vector of the KV pool.
pub const VECTOR_VALUES: usize = 8;

/// The size of one layer's part of a KV block on a device.
pub fn kv_layer_bytes(state: StateSpec) -> usize {
    let Some(shape) = state.kv_shape() else {
        return state.host_bytes();
    };
    // A latent head is its own key and value.
    let halves = if shape.latent_size.is_some() { 1 } else { 2 };
    let values = halves * shape.head_size.next_multiple_of(VECTOR_VALUES);
    // Scales lie in pairs, because a shader writes no less than a word.
    let scale_bytes = 4 * shape.scaled_slabs().div_ceil(2);
    shape.kv_heads * BLOCK_TOKENS * (values * shape.kv_type.value_bytes() + scale_bytes)
}

/// The floats in a row of the residual stream.
pub fn stream_width(program: &Program) -> usize {
    program.width.next_multiple_of(RUN_LEN)
}

/// The buffers of a step, in bytes.
pub struct BufferSizes {
    /// Under the names that kernels know them by.
    pub storage: [(&'static str, usize); 17],
    /// What goes to the device in a step, apart from block tables.
    pub upload: usize,
    /// The most that comes back at once.
    pub read_back: usize,
    tokens: usize,
    kv_groups: usize,
    /// The most KV blocks that one sequence holds.
    sequence_blocks: usize,
}

impl BufferSizes {
    pub fn new(program: &Program, limits: BatchLimits) -> Self {
        let tokens = limits.tokens;
        let widths = program.buffer_widths();
        let routed_rows = widths.routed_rows(tokens);
        let output_rows = tokens.max(routed_rows);
        let input_runs = (tokens * widths.input.div_ceil(RUN_LEN))
            .max(routed_rows * widths.expert_input.div_ceil(RUN_LEN))
            .max(tokens * widths.heads * widths.head_input.div_ceil(RUN_LEN));
        let hidden = usize::max(tokens * widths.hidden, routed_rows * widths.expert_hidden);
        let split_row = |op: &Op| match op {
            Op::Project(projection)
            | Op::Sample {
                logits: projection, ..
            } => projection.cols.div_ceil(RUN_LEN) / LEAST_SPLIT_RUNS * projection.stride,
            _ => 0,
        };
        let split_sums = (tokens * program.ops().map(split_row).max().unwrap_or(0))
            .min(2 * FILLING_WORKGROUPS * LARGEST_TILE);
        let mut partials = 0;
        let mut plan_words = tokens * (TOKEN_WORDS + widths.token_inputs + CHUNK_WORDS + 1);
        for shape in TaskShape::distinct(program) {
            partials = partials.max(shape.partial_bytes(tokens, program.context));
            plan_words += 2 * tokens + shape.most_tasks(tokens) * TASK_WORDS;
        }
        let plan = 4 * plan_words;
        // Any one request fits, and so do all with a mask each. More take further submissions.
        let masked_request = REQUEST_WORDS + widths.logits.div_ceil(32);
        let requests = 4 * (tokens * masked_request + widths.logits * EDIT_WORDS);
        let stream = 4 * tokens * stream_width(program);
        let logit_row = 4 * widths.logits.next_multiple_of(LANES);
        let results = tokens * RESULT_BYTES;
        let states = if program.predicts() { stream } else { 0 };
        let groups = program.kv.groups().iter();
        let all_layers = groups.map(|group| group.layers.len() * kv_layer_bytes(group.state));
        Self {
            storage: [
                ("stream", stream),
                ("input", input_runs * 4 * RUN_LEN),
                ("input_halves", input_runs * 2 * RUN_LEN),
                ("input_codes", input_runs * RUN_LEN),
                ("input_scales", input_runs * 8),
                ("hidden", 4 * hidden),
                ("output", 4 * output_rows * stream_width(program)),
                ("side", 4 * tokens * widths.side.next_multiple_of(RUN_LEN)),
                ("split_sums", 4 * split_sums),
                ("partials", partials),
                ("routes", 8 * output_rows),
                ("order", 4 * output_rows),
                ("jobs", 16 * output_rows),
                ("plan", plan),
                ("logits", tokens.min(LOGIT_ROWS) * logit_row),
                ("requests", requests),
                ("results", results),
            ],
            // Each part starts at a multiple of eight.
            upload: stream + plan + requests + 16,
            read_back: (stream + 8 * routed_rows)
                .max(results + states)
                .max(all_layers.sum()),
            tokens,
            kv_groups: program.kv.groups().len(),
            sequence_blocks: program.kv.blocks_for(program.context, limits.chunk_tokens),
        }
    }

    /// The block tables of a step's sequences, each with a word that says where it starts.
    pub fn table_bytes(&self, pool_blocks: usize) -> usize {
        // A warm-up puts all groups in one block.
        let entries = pool_blocks.max(self.kv_groups).min(self.sequence_blocks);
        4 * self.tokens * (self.kv_groups + entries)
    }

    pub(super) fn total(&self) -> usize {
        let all = self
            .storage
            .iter()
            .map(|(_, bytes)| *bytes)
            .chain([self.upload, self.read_back]);
        all.map(|bytes| bytes.next_multiple_of(16)).sum()
    }

    pub(super) fn largest(&self) -> usize {
        self.storage
            .iter()
            .map(|(_, bytes)| *bytes)
            .max()
            .unwrap_or(0)
    }
}
