//! The size of everything that the GPU backend allocates. The backend takes its sizes from here.

use std::ops::Range;

use jitllm_container::ModelFile;
use jitllm_container::layout::RUN_LEN;
use jitllm_model::{
    AttentionSpec, BLOCK_TOKENS, BatchLimits, Group, KvLayout, LANES, Mask, Program, StateSpec,
};

/// Rows of logits computed at once. A row is as wide as the vocabulary, so a whole batch would be
/// large.
pub const LOGIT_ROWS: usize = 64;
/// Rows of logits that go back to the host at once.
pub const HOST_LOGIT_ROWS: usize = 16;
pub const MAX_ALTERNATIVES: usize = 20;
/// A sampled token and its alternatives, each with a log-probability.
pub const RESULT_BYTES: usize = 8 * (1 + MAX_ALTERNATIVES);
/// The words that describe a token, a chunk, an attention task and a sample request to the kernels.
pub const TOKEN_WORDS: usize = 4;
pub const CHUNK_WORDS: usize = 4;
pub const TASK_WORDS: usize = 8;
pub const REQUEST_WORDS: usize = 8;
/// Small steps split their positions into spans, so that they too fill the device: into this many.
pub const MAX_SPLITS: usize = 256;
/// The f16 values of a head in one 16-byte vector.
pub const VECTOR_VALUES: usize = 8;

/// The size of one layer's part of a KV block on a device.
pub fn kv_layer_bytes(state: StateSpec) -> usize {
    let Some(shape) = state.kv_shape() else {
        return state.host_bytes();
    };
    // A latent head is its own key and value.
    let halves = if shape.latent_size.is_some() { 1 } else { 2 };
    shape.kv_heads * halves * BLOCK_TOKENS * shape.head_size.div_ceil(VECTOR_VALUES) * 16
}

/// The floats in a row of the residual stream.
pub fn stream_width(program: &Program) -> usize {
    program.width.next_multiple_of(RUN_LEN)
}

/// All that attention's tasks depend on, so layers that agree in it share one list of them.
#[derive(Clone, Copy, PartialEq)]
pub struct TaskShape {
    pub heads_per_kv_head: usize,
    /// The query rows in a task: for decoding, and for prompts.
    pub rows: [usize; 2],
    pub is_bidirectional: bool,
}

impl TaskShape {
    pub fn of(attention: &AttentionSpec) -> Self {
        // The queries must fit in the 16 KiB of workgroup memory that is left beside the scores.
        let most = (2048 / attention.kv_shape().head_size.next_power_of_two()).clamp(4, 16);
        let heads_per_kv_head = attention.heads_per_kv_head();
        Self {
            heads_per_kv_head,
            rows: [heads_per_kv_head.next_power_of_two().clamp(4, most), most],
            is_bidirectional: attention.mask == Mask::Bidirectional,
        }
    }

    /// Those of all layers, each once.
    pub fn distinct(program: &Program) -> Vec<Self> {
        let mut shapes = Vec::new();
        for shape in program.attentions().map(Self::of) {
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
        shapes
    }
}

/// The buffers of a step, in bytes.
pub struct BufferSizes {
    /// Under the names that kernels know them by.
    pub storage: [(&'static str, usize); 14],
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
        let parts = tokens.max(MAX_SPLITS);
        let partials = program.attentions().map(|attention| {
            let value_size = attention.kv_shape().value_size();
            parts * attention.heads * 16 * (2 * value_size.div_ceil(VECTOR_VALUES) + 1)
        });
        let shapes = TaskShape::distinct(program);
        let tasks: usize = shapes
            .iter()
            .map(|shape| parts * shape.heads_per_kv_head.div_ceil(4))
            .sum();
        let token_words = TOKEN_WORDS + widths.token_inputs + CHUNK_WORDS + 1 + REQUEST_WORDS;
        let plan = 4 * (tokens * token_words + tasks * TASK_WORDS);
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
                ("input_codes", input_runs * RUN_LEN),
                ("input_scales", input_runs * 8),
                ("hidden", 4 * hidden),
                ("output", 4 * output_rows * stream_width(program)),
                ("side", 4 * tokens * widths.side.next_multiple_of(RUN_LEN)),
                ("partials", partials.max().unwrap_or(0)),
                ("routes", 8 * output_rows),
                ("order", 4 * output_rows),
                ("jobs", 16 * output_rows),
                ("plan", plan),
                ("logits", tokens.min(LOGIT_ROWS) * logit_row),
                ("results", results),
            ],
            upload: stream + plan,
            read_back: stream
                .max(results + states + tokens.min(HOST_LOGIT_ROWS) * logit_row)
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

    fn total(&self) -> usize {
        let all = self
            .storage
            .iter()
            .map(|(_, bytes)| *bytes)
            .chain([self.upload, self.read_back]);
        all.map(|bytes| bytes.next_multiple_of(16)).sum()
    }

    fn largest(&self) -> usize {
        self.storage
            .iter()
            .map(|(_, bytes)| *bytes)
            .max()
            .unwrap_or(0)
    }
}

/// How much of a device's memory some layers take.
pub struct GpuFootprint {
    buffers: BufferSizes,
    kv: KvLayout,
    chunk_tokens: usize,
    layer_weights: Vec<u64>,
    head_weights: u64,
    largest_slot: usize,
}

impl GpuFootprint {
    pub fn of(file: &ModelFile, program: &Program, limits: BatchLimits) -> Self {
        let spec = file.spec();
        let mut layers = vec![0; spec.layers.len()];
        let mut head = 0;
        for tensor in file.tensors() {
            // Vectors are padded on the device.
            let bytes = tensor.bytes().next_multiple_of(128);
            match tensor.plan.group {
                Group::Layer(layer) | Group::Expert { layer, .. }
                    if layer as usize == layers.len() =>
                {
                    head += if program.predicts() { bytes } else { 0 }
                }
                Group::Layer(layer) | Group::Expert { layer, .. } => {
                    layers[layer as usize] += bytes
                }
                Group::Embedding if !spec.has_tied_output() => {}
                Group::LayerInputs => {}
                Group::Head if spec.pooling().is_some() => {}
                Group::Embedding | Group::Head => head += bytes,
            }
        }
        Self::with_weights(program, limits, layers, head)
    }

    pub fn with_weights(
        program: &Program,
        limits: BatchLimits,
        layer_weights: Vec<u64>,
        head_weights: u64,
    ) -> Self {
        let slots = program
            .kv
            .slots(0..program.layers(), kv_layer_bytes)
            .bytes
            .into_iter();
        Self {
            buffers: BufferSizes::new(program, limits),
            kv: program.kv.clone(),
            chunk_tokens: limits.chunk_tokens,
            layer_weights,
            head_weights,
            largest_slot: slots.max().unwrap_or(0),
        }
    }

    pub fn layers(&self) -> usize {
        self.layer_weights.len()
    }

    /// Weights, buffers, and a KV pool of `blocks`. The model's last layer brings the head.
    pub fn bytes(&self, layers: Range<usize>, blocks: usize) -> u64 {
        if layers.is_empty() {
            return 0;
        }
        let head = if layers.end == self.layers() {
            self.head_weights
        } else {
            0
        };
        let weights = head + self.layer_weights[layers.clone()].iter().sum::<u64>();
        // The pool grows by copying one slot at a time, so one is counted twice.
        let block_bytes = self.kv.slots(layers, kv_layer_bytes).block_bytes() + self.largest_slot;
        let buffers = self.buffers.total() + 2 * self.buffers.table_bytes(blocks);
        weights + (blocks * block_bytes + buffers) as u64
    }

    /// The largest buffer that cannot be split.
    pub fn binding_bytes(&self, blocks: usize) -> u64 {
        let buffers = self.buffers.largest().max(self.buffers.table_bytes(blocks));
        buffers.max(blocks * self.largest_slot) as u64
    }

    pub(crate) fn can_split_at(&self, layer: usize) -> bool {
        self.kv.can_split_at(layer)
    }

    pub(crate) fn blocks_for(&self, tokens: usize) -> usize {
        self.kv.blocks_for(tokens, self.chunk_tokens)
    }

    pub(crate) fn tokens_in(&self, blocks: usize) -> usize {
        self.kv.tokens_in(blocks, self.chunk_tokens)
    }
}
