//! A step as the kernels read it: a record for each token, attention's tasks, and block tables.

use std::ops::Range;

use jitllm_model::{AttentionSpec, BLOCK_TOKENS, Chunk, KvLayout, Program, Rows};
use jitllm_planner::gpu::{MAX_SPLITS, REQUEST_WORDS, TaskShape};

/// Positions that a workgroup takes at once.
const ROUND: usize = 128;

/// What the plans of all steps of a program have in common.
pub struct PlanShape {
    pub inputs_width: usize,
    task_shapes: Vec<TaskShape>,
}

impl PlanShape {
    pub fn of(program: &Program) -> Self {
        Self {
            inputs_width: program.buffer_widths().token_inputs,
            task_shapes: TaskShape::distinct(program),
        }
    }
}

pub struct StepInput<'a> {
    pub chunks: &'a [Chunk<'a>],
    pub token_inputs: &'a Rows,
    /// The rows whose logits are wanted. The first are sampled on the device, by `requests`.
    pub output_rows: &'a [usize],
    pub requests: &'a [[u32; REQUEST_WORDS]],
}

#[derive(Clone, Copy, Default)]
pub struct Tasks {
    pub first_word: usize,
    pub count: usize,
}

/// Offsets are in words, from the start of the plan.
#[derive(Default)]
pub struct Plan {
    pub tokens: usize,
    pub chunks: Tasks,
    /// For each shape, the tasks of decode rows and those of prompts.
    tasks: Vec<(TaskShape, [Tasks; 2])>,
    pub output_rows: usize,
    pub requests: usize,
    /// Where the plan and the block tables are among the words that were written.
    pub words: Range<usize>,
    pub tables: Range<usize>,
}

impl Plan {
    /// Appends to `words`.
    pub fn write(
        shape: &PlanShape,
        layout: &KvLayout,
        step: &StepInput,
        words: &mut Vec<u32>,
    ) -> Self {
        let start = words.len();
        let mut plan = Self {
            tokens: step.chunks.iter().map(|chunk| chunk.len).sum(),
            ..Self::default()
        };
        plan.write_tokens(step, shape.inputs_width, words);
        plan.chunks = Tasks {
            first_word: words.len() - start,
            count: step.chunks.len(),
        };
        write_chunks(step.chunks, words);
        for &task_shape in &shape.task_shapes {
            let tasks = [false, true].map(|of_prompts| {
                let first_word = words.len() - start;
                Tasks {
                    first_word,
                    count: plan.write_tasks(step.chunks, task_shape, of_prompts, words),
                }
            });
            plan.tasks.push((task_shape, tasks));
        }
        plan.output_rows = words.len() - start;
        words.extend(step.output_rows.iter().map(|row| *row as u32));
        plan.requests = words.len() - start;
        words.extend(step.requests.as_flattened());
        plan.words = start..words.len();
        write_tables(layout, step.chunks, words);
        plan.tables = plan.words.end..words.len();
        plan
    }

    pub fn tasks_for(&self, attention: &AttentionSpec) -> [Tasks; 2] {
        let shape = TaskShape::of(attention);
        let found = self.tasks.iter().find(|(known, _)| *known == shape);
        found.map(|(_, tasks)| *tasks).unwrap_or_default()
    }

    /// The length of the spans into which a chunk's positions are split, and their number.
    fn spans(&self, chunk: &Chunk) -> (usize, usize) {
        let end = chunk.positions().end;
        let span = end
            .div_ceil((MAX_SPLITS / self.tokens).max(1))
            .next_multiple_of(ROUND);
        (span, end.div_ceil(span))
    }

    /// `Token` in `shaders/heads.wgsl` reads these.
    fn write_tokens(&self, step: &StepInput, inputs_width: usize, words: &mut Vec<u32>) {
        let mut row = 0;
        let mut first_part = 0;
        for (index, chunk) in step.chunks.iter().enumerate() {
            let (_, parts) = self.spans(chunk);
            for position in chunk.positions() {
                words.extend([index, position, first_part, parts].map(|word| word as u32));
                words.extend(
                    step.token_inputs.row(row)[..inputs_width]
                        .iter()
                        .map(|value| value.to_bits()),
                );
                row += 1;
                first_part += parts;
            }
        }
    }

    /// `Task` in `shaders/attend.wgsl` reads these. Returns how many there are.
    fn write_tasks(
        &self,
        chunks: &[Chunk],
        shape: TaskShape,
        of_prompts: bool,
        words: &mut Vec<u32>,
    ) -> usize {
        let task_rows = shape.rows[usize::from(of_prompts)];
        let mut count = 0;
        let mut next_token = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            let token = next_token;
            next_token += chunk.len;
            if (chunk.len > 1) != of_prompts {
                continue;
            }
            let (span, parts) = self.spans(chunk);
            let all_rows = chunk.len * shape.heads_per_kv_head;
            for first_row in (0..all_rows).step_by(task_rows) {
                let rows = task_rows.min(all_rows - first_row);
                let last_token = (first_row + rows - 1) / shape.heads_per_kv_head;
                let visible = chunk.position
                    + if shape.is_bidirectional {
                        chunk.len
                    } else {
                        last_token + 1
                    };
                for part in 0..parts {
                    let begin = part * span;
                    let end = visible.min(begin + span);
                    let task = [
                        token,
                        chunk.position,
                        first_row,
                        rows,
                        index,
                        begin,
                        end,
                        part,
                    ];
                    words.extend(task.map(|word| word as u32));
                    count += 1;
                }
            }
        }
        count
    }
}

/// `chunk_of` in `shaders/state.wgsl` reads these.
fn write_chunks(chunks: &[Chunk], words: &mut Vec<u32>) {
    let mut first_token = 0;
    for chunk in chunks {
        words.extend([first_token, chunk.len, chunk.position, 0].map(|word| word as u32));
        first_token += chunk.len;
    }
}

/// First comes, for each chunk and KV group, where its table would start. A table then lacks the
/// blocks that its window has left, so that start may wrap around.
fn write_tables(layout: &KvLayout, chunks: &[Chunk], words: &mut Vec<u32>) {
    let start = words.len();
    let mut header = start;
    words.resize(start + chunks.len() * layout.groups().len(), 0);
    for chunk in chunks {
        for (group, table) in layout.groups().iter().zip(chunk.tables) {
            let first = group.state.first_block(chunk.position);
            words[header] = (words.len() - start).wrapping_sub(first) as u32;
            header += 1;
            match group.state.state_blocks() {
                0 => words.extend(&table[first..chunk.positions().end.div_ceil(BLOCK_TOKENS)]),
                _ => words.extend(table),
            }
        }
    }
}
