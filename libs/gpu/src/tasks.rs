//! Cuts a step's attention into tasks, enough of them to fill the device.

use std::ops::Range;

use jitllm_model::{BLOCK_TOKENS, Chunk};
use jitllm_planner::gpu::{
    FILLING_WORKGROUPS, MOST_FLOP, MOST_PROMPT_WORKGROUPS, SPREAD_WORKGROUPS, TASK_WORDS, TaskShape,
};

use crate::kernel::MAX_WORKGROUPS;
use crate::plan::Records;

/// A long context is spread over more workgroups, but not into spans shorter than this.
const LEAST_SPREAD_SPAN: usize = 128;

/// The tasks of all layers of one shape.
pub struct TaskList {
    /// For decoding, and for prompts.
    pub dispatches: [Vec<Records>; 2],
    /// Where the plan has each token's first part, and how many it has.
    pub parts: usize,
    /// Those of all tokens together.
    pub all_parts: usize,
}

pub struct TaskWriter {
    pub shape: TaskShape,
    pub coop_side: Option<usize>,
    pub filling_workgroups: usize,
}

/// A chunk, with what its tasks have in common.
struct SplitChunk<'a> {
    chunk: &'a Chunk<'a>,
    index: usize,
    first_token: usize,
    first_part: usize,
    /// Into so many spans each of its rows is split.
    parts: usize,
}

/// 0 for decoding, and 1 for a prompt or a draft.
fn kind_of(chunk: &Chunk) -> usize {
    usize::from(chunk.len > 1)
}

impl TaskWriter {
    /// Appends to the plan's `words`.
    pub fn write(&self, chunks: &[Chunk], words: &mut Vec<u32>) -> TaskList {
        let rules = [0, 1].map(|kind| self.splitting_rule(chunks, kind));
        let parts_word = words.len();
        let mut split = Vec::new();
        let mut first_token = 0;
        let mut first_part = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            let (least_parts, span) = rules[kind_of(chunk)];
            let positions = self.positions(chunk, 0..chunk.len).len();
            // A span of less than a block would cost more to merge than to compute.
            let parts = least_parts
                .min(positions.div_ceil(BLOCK_TOKENS))
                .max(positions.div_ceil(span));
            split.push(SplitChunk {
                chunk,
                index,
                first_token,
                first_part,
                parts,
            });
            for _ in 0..chunk.len {
                words.extend([first_part as u32, parts as u32]);
                first_part += parts;
            }
            first_token += chunk.len;
        }
        let dispatches = [0, 1].map(|kind| {
            let first_word = words.len();
            let mut flops = Vec::new();
            for one in split.iter().filter(|one| kind_of(one.chunk) == kind) {
                self.write_tasks(one, words, &mut flops);
            }
            cut_by_work(first_word, &flops)
        });
        TaskList {
            dispatches,
            parts: parts_word,
            all_parts: first_part,
        }
    }

    fn task_rows(&self, chunk: &Chunk) -> usize {
        self.shape.rows(self.coop_side)[kind_of(chunk)]
    }

    /// The parts that each chunk of a kind has at least, and the longest span.
    fn splitting_rule(&self, chunks: &[Chunk], kind: usize) -> (usize, usize) {
        let mut workgroups = 0;
        let mut work = 0;
        for chunk in chunks.iter().filter(|chunk| kind_of(chunk) == kind) {
            let tasks = (chunk.len * self.shape.heads_per_kv_head).div_ceil(self.task_rows(chunk));
            let own = tasks * self.shape.kv_heads;
            workgroups += own;
            work += own * self.positions(chunk, 0..chunk.len).len();
        }
        let spread = SPREAD_WORKGROUPS[kind] * self.filling_workgroups / FILLING_WORKGROUPS;
        let span = work.div_ceil(spread.max(1)).max(LEAST_SPREAD_SPAN);
        let longest = work
            .div_ceil(MOST_PROMPT_WORKGROUPS)
            .max(self.shape.longest_span());
        (
            self.filling_workgroups.div_ceil(workgroups.max(1)),
            span.min(longest),
        )
    }

    /// Those that any of these tokens of a chunk sees.
    fn positions(&self, chunk: &Chunk, tokens: Range<usize>) -> Range<usize> {
        let seen = |token| self.shape.reach.seen(chunk, token);
        seen(tokens.start).start..seen(tokens.end - 1).end
    }

    /// `Task` in `shaders/task.wgsl` reads these.
    fn write_tasks(&self, split: &SplitChunk, words: &mut Vec<u32>, flops: &mut Vec<usize>) {
        let SplitChunk { chunk, parts, .. } = *split;
        let group = self.shape.heads_per_kv_head;
        let task_rows = self.task_rows(chunk);
        // Cooperative matrices take a whole KV block, however little of it is wanted.
        let unit = match (self.coop_side, kind_of(chunk)) {
            (Some(_), 1) => BLOCK_TOKENS,
            _ => 1,
        };
        for first_row in (0..chunk.len * group).step_by(task_rows) {
            let rows = task_rows.min(chunk.len * group - first_row);
            let seen = self.positions(chunk, first_row / group..(first_row + rows).div_ceil(group));
            let first_unit = seen.start / unit;
            let units = seen.end.div_ceil(unit) - first_unit;
            let edge = |part: usize| {
                ((first_unit + units * part / parts) * unit).clamp(seen.start, seen.end)
            };
            for part in 0..parts {
                let (begin, end) = (edge(part), edge(part + 1));
                let task: [usize; TASK_WORDS] = [
                    split.first_token,
                    chunk.position,
                    first_row,
                    rows,
                    split.index,
                    begin,
                    end,
                    split.first_part + part,
                    parts,
                    self.shape.reach.horizon(chunk),
                ];
                words.extend(task.map(|word| word as u32));
                flops.push(self.shape.kv_heads * rows * (end - begin) * self.shape.flop());
            }
        }
    }
}

/// Into dispatches of about equal work, each of which fits in a submission.
fn cut_by_work(first_word: usize, flops: &[usize]) -> Vec<Records> {
    let total: usize = flops.iter().sum();
    let share = total.div_ceil(total.div_ceil(MOST_FLOP).max(1));
    let mut all: Vec<Records> = Vec::new();
    for (index, flop) in flops.iter().enumerate() {
        // A task without positions joins whatever dispatch is open.
        let has_room =
            |last: &Records| (last.flop < share || *flop == 0) && last.count < MAX_WORKGROUPS;
        if !all.last().is_some_and(has_room) {
            all.push(Records {
                first_word: first_word + index * TASK_WORDS,
                ..Records::default()
            });
        }
        if let Some(last) = all.last_mut() {
            last.count += 1;
            last.flop += flop;
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use jitllm_model::{BatchLimits, Program};
    use jitllm_planner::gpu::BufferSizes;

    use super::*;

    const CONTEXT: usize = 128 << 10;
    const TOKENS: usize = 576;

    fn chunk(position: usize, len: usize) -> Chunk<'static> {
        Chunk {
            tile_end: 0,
            position,
            len,
            tables: &[],
        }
    }

    /// Calls `test` with the buffers' sizes, for each shape and each kind of kernel.
    fn for_each_writer(shapes: &[&str], test: impl Fn(&TaskWriter, &BufferSizes)) {
        let limits = BatchLimits {
            tokens: TOKENS,
            chunk_tokens: 512,
        };
        for name in shapes {
            let program = Program::new(&jitllm_container::seeded::shape(name).unwrap(), CONTEXT);
            let shape = TaskShape::distinct(&program)[0];
            for side in [None, Some(8), Some(16)] {
                let writer = TaskWriter {
                    shape,
                    coop_side: shape.coop_side(side),
                    filling_workgroups: FILLING_WORKGROUPS,
                };
                test(&writer, &BufferSizes::new(&program, limits));
            }
        }
    }

    #[test]
    fn each_dispatch_fills_a_large_device_and_fits_in_a_submission() {
        for_each_writer(&["8b"], |writer, _| {
            for depth in [0, 4096, 48 << 10] {
                for rows in (1..=512)
                    .step_by(if depth == 0 { 1 } else { 17 })
                    .chain([512])
                {
                    for chunks in [vec![chunk(depth, rows)], vec![chunk(depth, 1); rows]] {
                        let list = writer.write(&chunks, &mut Vec::new());
                        for one in list.dispatches.iter().flatten() {
                            let workgroups = one.count * writer.shape.kv_heads;
                            let is_full = workgroups >= 256 || depth == 0;
                            assert!(is_full, "{workgroups} for {rows} at {depth}");
                            assert!(one.flop <= 200_000_000_000, "{rows} at {depth}");
                        }
                    }
                }
            }
        });
    }

    #[test]
    fn no_step_outgrows_the_buffers() {
        for_each_writer(&["1b", "8b", "hybrid", "latent"], |writer, sizes| {
            let mut rng = fastrand::Rng::with_seed(1);
            let size = |name| sizes.storage.iter().find(|one| one.0 == name).unwrap().1;
            assert!(
                size("partials") < 128 << 20,
                "the least that a device can bind"
            );
            for _ in 0..60 {
                let mut chunks = Vec::new();
                let mut left = rng.choice([2, 9, 70, TOKENS, TOKENS]).unwrap();
                let deepest = rng.choice([1, 300, 9000, CONTEXT - 512]).unwrap();
                let longest = rng.choice([1, 2, 17, 512]).unwrap();
                while left > 0 {
                    let len = rng.choice([1, longest]).unwrap().min(left);
                    chunks.push(chunk(rng.usize(deepest / 2..deepest), len));
                    left -= len;
                }
                let mut words = Vec::new();
                let list = writer.write(&chunks, &mut words);
                let shape = writer.shape;
                assert!(words.len() <= 2 * TOKENS + shape.most_tasks(TOKENS) * TASK_WORDS);
                let rows = list.all_parts * shape.kv_heads * shape.heads_per_kv_head;
                assert!(rows * shape.part_bytes() <= size("partials"));
            }
        });
    }
}
