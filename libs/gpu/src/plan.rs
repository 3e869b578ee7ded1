//! A step as the kernels read it: a record for each token, attention's tasks, and the outputs' settings.

use std::ops::Range;

use jitllm_container::ModelSpec;
use jitllm_cpu::Rows;
use jitllm_cpu::attention::{Chunk, PAGE_TOKENS};

pub const MOST_ALTERNATIVES: usize = 20;
pub(crate) const RESULT_BYTES: usize = 8 * (1 + MOST_ALTERNATIVES);
const TASK_WORDS: usize = 8;
pub(crate) const SETTINGS_WORDS: usize = 8;
const NONE: u32 = u32::MAX;
/// Small steps split their positions into spans, so that they too fill the device: into this many in all.
const SPANS: usize = 256;
/// Positions that a workgroup takes at once.
const ROUND: usize = 128;

/// How to choose a token from a row of logits.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// Zero is greedy.
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// From 0 up to 1.
    pub uniform: f32,
    /// With this, log-probabilities are computed.
    pub alternatives: Option<u32>,
    /// A token that is not chosen but given.
    pub given: Option<u32>,
}

/// The token and then its alternatives, each with its log-probability. Empty if the logits were not finite.
pub type Picked = Vec<(u32, f32)>;

pub struct Step<'a> {
    pub chunks: &'a [Chunk<'a>],
    /// Each token's tables: a cosine for each rotated value, then a signed sine for each.
    pub rope: &'a Rows,
    /// The tokens whose logits are wanted, and what to do with those. Logits beyond the picks go to the host.
    pub outputs: &'a [usize],
    pub picks: &'a [Pick],
}

/// Query rows in a task: for decoding, and for prompts.
pub fn task_rows(spec: &ModelSpec) -> [usize; 2] {
    // The queries must fit in the 16 KiB of workgroup memory that is left beside the scores.
    let most = (2048 / spec.head_size.next_power_of_two()).clamp(4, 16);
    [
        (spec.heads / spec.kv_heads)
            .next_power_of_two()
            .clamp(4, most),
        most,
    ]
}

pub fn most_parts(tokens: usize) -> usize {
    tokens.max(SPANS)
}

pub fn most_words(spec: &ModelSpec, tokens: usize) -> usize {
    let tasks = most_parts(tokens) * (spec.heads / spec.kv_heads).div_ceil(4);
    tokens * (4 + spec.rope_floats() + 1 + SETTINGS_WORDS) + tasks * TASK_WORDS
}

/// Offsets are in words, from the start of the plan.
#[derive(Default)]
pub struct Plan {
    pub tokens: usize,
    /// The first word and the count of the tasks of each size.
    pub tasks: [(usize, usize); 2],
    pub outputs: usize,
    pub settings: usize,
    /// Where the plan and the page tables are among the words that were written.
    pub words: Range<usize>,
    pub tables: Range<usize>,
}

impl Plan {
    /// Appends to `words`.
    pub fn write(spec: &ModelSpec, step: &Step, words: &mut Vec<u32>) -> Self {
        let start = words.len();
        let tokens = step.chunks.iter().map(|chunk| chunk.len).sum::<usize>();
        let group = spec.heads / spec.kv_heads;
        let sizes = task_rows(spec);
        let mut tasks = [Vec::new(), Vec::new()];
        let mut token = 0;
        let mut part = 0;
        let mut table = 0;
        for chunk in step.chunks {
            let end = chunk.position + chunk.len;
            let span = end
                .div_ceil((SPANS / tokens).max(1))
                .next_multiple_of(ROUND);
            let parts = end.div_ceil(span);
            let size = usize::from(chunk.len > 1);
            let rows = chunk.len * group;
            for first_row in (0..rows).step_by(sizes[size]) {
                let count = sizes[size].min(rows - first_row);
                let seen = if spec.traits.encoder {
                    end
                } else {
                    chunk.position + (first_row + count - 1) / group + 1
                };
                for part in 0..parts {
                    let begin = part * span;
                    let end = seen.min((part + 1) * span);
                    let task = [
                        token,
                        chunk.position,
                        first_row,
                        count,
                        table,
                        begin,
                        end,
                        part,
                    ];
                    tasks[size].push(task.map(|word| word as u32));
                }
            }
            for position in chunk.position..end {
                words.push(chunk.pages[position / PAGE_TOKENS]);
                words.extend([position % PAGE_TOKENS, part, parts].map(|word| word as u32));
                words.extend(
                    step.rope.row(token)[..spec.rope_floats()]
                        .iter()
                        .map(|value| value.to_bits()),
                );
                token = token + 1;
                part = part + parts;
            }
            table += end.div_ceil(PAGE_TOKENS);
        }
        let tasks = tasks.map(|tasks| {
            let first = words.len() - start;
            words.extend(tasks.as_flattened());
            (first, tasks.len())
        });
        let outputs = words.len() - start;
        words.extend(step.outputs.iter().map(|token| *token as u32));
        let settings = words.len() - start;
        words.extend(step.picks.iter().flat_map(|pick| pick.words(spec)));
        let end = words.len();
        words.extend(
            step.chunks.iter().flat_map(|chunk| {
                &chunk.pages[..(chunk.position + chunk.len).div_ceil(PAGE_TOKENS)]
            }),
        );
        Self {
            tokens,
            tasks,
            outputs,
            settings,
            words: start..end,
            tables: end..words.len(),
        }
    }
}

impl Pick {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        uniform: 0.0,
        alternatives: None,
        given: None,
    };

    fn listed(&self, spec: &ModelSpec) -> Option<usize> {
        self.alternatives
            .map(|count| (count as usize).min(MOST_ALTERNATIVES).min(spec.vocab_size))
    }

    pub(crate) fn words(&self, spec: &ModelSpec) -> [u32; SETTINGS_WORDS] {
        let [temperature, top_p, min_p, uniform] =
            [self.temperature, self.top_p, self.min_p, self.uniform].map(f32::to_bits);
        let listed = self.listed(spec).map_or(NONE, |count| count as u32);
        [
            temperature,
            self.top_k,
            top_p,
            min_p,
            uniform,
            listed,
            self.given.unwrap_or(NONE),
            0,
        ]
    }

    pub(crate) fn read(&self, spec: &ModelSpec, result: &[u8]) -> Picked {
        let pairs = result
            .as_chunks::<4>()
            .0
            .as_chunks()
            .0
            .iter()
            .take(1 + self.listed(spec).unwrap_or(0));
        let pairs =
            pairs.map(|[id, logprob]| (u32::from_le_bytes(*id), f32::from_le_bytes(*logprob)));
        pairs
            .take_while(|(id, _)| (*id as usize) < spec.vocab_size)
            .collect()
    }
}
