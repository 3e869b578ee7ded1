//! How attention is cut into tasks, each for some query rows over a span of positions.

use jitllm_model::{AttentionSpec, Program, Reach};

use super::{FILLING_WORKGROUPS, MOST_FLOP, VECTOR_VALUES};

pub const TASK_WORDS: usize = 10;
/// The workgroups that long contexts are spread over: for decoding, which waits for memory, and
/// for prompts.
pub const SPREAD_WORKGROUPS: [usize; 2] = [8 * FILLING_WORKGROUPS, FILLING_WORKGROUPS];
/// A very long prompt gets up to this many, since it takes several dispatches. Each costs memory.
pub const MOST_PROMPT_WORKGROUPS: usize = 4 * FILLING_WORKGROUPS;
/// The most query rows in a task.
const MOST_ROWS: usize = 64;
/// The queries of a larger head would not fit in registers.
const LARGEST_COOP_HEAD: usize = 256;

/// All that attention's tasks depend on, so layers that agree in it share one list of them.
#[derive(Clone, Copy, PartialEq)]
pub struct TaskShape {
    pub kv_heads: usize,
    pub heads_per_kv_head: usize,
    pub reach: Reach,
    head_size: usize,
    value_size: usize,
    is_latent: bool,
}

impl TaskShape {
    pub fn of(attention: &AttentionSpec) -> Self {
        let kv = attention.kv_shape();
        Self {
            kv_heads: attention.kv_heads,
            heads_per_kv_head: attention.heads_per_kv_head(),
            reach: attention.reach(),
            head_size: kv.head_size,
            value_size: kv.value_size(),
            is_latent: attention.latent.is_some(),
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

    /// Of the side of the device's cooperative matrices, if this shape's prompts can use them.
    pub fn coop_side(&self, offered: Option<usize>) -> Option<usize> {
        offered.filter(|_| self.head_size <= LARGEST_COOP_HEAD && !self.is_latent)
    }

    /// The query rows in a task: for decoding, and for prompts.
    pub fn rows(&self, coop_side: Option<usize>) -> [usize; 2] {
        // The queries must fit in workgroup memory, and a thread sums four rows of eight values.
        let most = match (self.head_size, self.value_size) {
            (..=128, _) => 16,
            (_, ..=512) => 8,
            _ => 4,
        };
        // Two of the four subgroups share the rows of a large head.
        let fragments = if self.head_size <= 128 { 4 } else { 2 };
        [
            self.heads_per_kv_head.next_power_of_two().clamp(4, most),
            self.coop_side(coop_side)
                .map_or(most, |side| fragments * side),
        ]
    }

    /// Of one row with one position.
    pub fn flop(&self) -> usize {
        2 * (self.head_size + self.value_size)
    }

    /// With spans of no more than this, a dispatch that is cut for its work still fills the device.
    pub fn longest_span(&self) -> usize {
        let [_, rows] = self.rows(Some(MOST_ROWS / 4));
        MOST_FLOP / 2 / (FILLING_WORKGROUPS * rows * self.flop())
    }

    /// The most tasks in a step of `tokens`.
    pub fn most_tasks(&self, tokens: usize) -> usize {
        let for_filling = SPREAD_WORKGROUPS[0] + MOST_PROMPT_WORKGROUPS + 2 * FILLING_WORKGROUPS;
        for_filling.div_ceil(self.kv_heads) + tokens * self.heads_per_kv_head.div_ceil(4)
    }

    /// The most that such a step's tasks write.
    pub(super) fn partial_bytes(&self, tokens: usize, context: usize) -> usize {
        let [decode_rows, prompt_rows] = self.rows(Some(MOST_ROWS / 4));
        let unsplit = tokens * self.kv_heads * self.heads_per_kv_head;
        let of_decoding = decode_rows * (SPREAD_WORKGROUPS[0] + FILLING_WORKGROUPS);
        let of_long_prompts = usize::min(
            prompt_rows * MOST_PROMPT_WORKGROUPS,
            prompt_rows * SPREAD_WORKGROUPS[1] + unsplit * (context / self.longest_span()),
        );
        let of_prompts = of_long_prompts + prompt_rows * FILLING_WORKGROUPS;
        (unsplit + of_decoding + of_prompts) * self.part_bytes()
    }

    /// The result of one row over one span.
    pub fn part_bytes(&self) -> usize {
        16 * (2 * self.value_size.div_ceil(VECTOR_VALUES) + 1)
    }
}
