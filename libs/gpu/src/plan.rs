//! A step as the kernels read it: a record for each token, attention's tasks, and block tables.

use jitllm_model::{AttentionSpec, BLOCK_TOKENS, Chunk, KvLayout, Program, Rows};
use jitllm_planner::gpu::TaskShape;

use crate::device::Device;
use crate::tasks::{TaskList, TaskWriter};
use crate::variants::KernelKind;

/// What the plans of all steps of a program have in common.
pub struct PlanShape {
    inputs_width: usize,
    task_writers: Vec<TaskWriter>,
}

impl PlanShape {
    pub fn of(program: &Program, device: &Device) -> Self {
        let writer = |shape: TaskShape| TaskWriter {
            shape,
            coop_side: shape.coop_side(device.coop_side(KernelKind::Attention)),
            filling_workgroups: device.filling_workgroups,
        };
        Self {
            inputs_width: program.buffer_widths().token_inputs,
            task_writers: TaskShape::distinct(program)
                .into_iter()
                .map(writer)
                .collect(),
        }
    }
}

pub struct StepInput<'a> {
    pub chunks: &'a [Chunk<'a>],
    pub token_inputs: &'a Rows,
    /// The rows whose logits are wanted.
    pub output_rows: &'a [usize],
}

/// Some chunks or tasks in the plan, for one dispatch.
#[derive(Clone, Copy, Default)]
pub struct Records {
    pub first_word: usize,
    pub count: usize,
    pub flop: usize,
}

/// Offsets are in words, from the start of the plan.
#[derive(Default)]
pub struct Plan {
    pub tokens: usize,
    pub chunks: Records,
    tasks: Vec<(TaskShape, TaskList)>,
    pub output_rows: usize,
}

impl Plan {
    /// `words` must be empty.
    pub fn write(shape: &PlanShape, step: &StepInput, words: &mut Vec<u32>) -> Self {
        write_tokens(step, shape.inputs_width, words);
        let chunks = Records {
            first_word: words.len(),
            count: step.chunks.len(),
            flop: 0,
        };
        write_chunks(step.chunks, words);
        let writers = shape.task_writers.iter();
        let tasks = writers
            .map(|writer| (writer.shape, writer.write(step.chunks, words)))
            .collect();
        let output_rows = words.len();
        words.extend(step.output_rows.iter().map(|row| *row as u32));
        Self {
            tokens: step.chunks.iter().map(|chunk| chunk.len).sum(),
            chunks,
            tasks,
            output_rows,
        }
    }

    pub fn tasks_for(&self, attention: &AttentionSpec) -> &TaskList {
        let shape = TaskShape::of(attention);
        let found = self.tasks.iter().find(|(known, _)| *known == shape);
        &found.expect("an attention of the plan's program").1
    }
}

/// `Token` in `shaders/heads.wgsl` reads these.
fn write_tokens(step: &StepInput, inputs_width: usize, words: &mut Vec<u32>) {
    let mut row = 0;
    for (index, chunk) in step.chunks.iter().enumerate() {
        for position in chunk.positions() {
            words.extend([index as u32, position as u32]);
            let inputs = &step.token_inputs.row(row)[..inputs_width];
            words.extend(inputs.iter().map(|value| value.to_bits()));
            row += 1;
        }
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
pub fn write_tables(layout: &KvLayout, chunks: &[Chunk], words: &mut Vec<u32>) {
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
