//! The size of the CPU backend's buffers. A test there checks it against what is allocated.

use jitllm_model::{Activations, AttentionSpec, Program, RowShape, Rows, STRIP};

/// Attention splits long contexts into spans of this many positions.
const SPAN: usize = 256;
/// The query rows that attention may keep results for, for each thread and span.
const SPAN_ROWS_PER_THREAD: usize = 96;
/// It keeps results for at most this many spans, however long the context, and their merged one.
const KEPT_SPANS: usize = 8;
const ATTENTION_BYTES_PER_THREAD: usize = 113_664;
const SAMPLER_BYTES_PER_LOGIT: usize = 16;

/// For steps of up to `tokens` tokens.
pub fn cpu_scratch_bytes(program: &Program, tokens: usize, threads: usize) -> usize {
    let widths = program.buffer_widths();
    let routed_rows = widths.routed_rows(tokens);
    let rows = tokens.max(routed_rows);
    let merged_rows = threads * SPAN_ROWS_PER_THREAD;
    let span_rows = merged_rows * program.context.div_ceil(SPAN).min(KEPT_SPANS);
    let hidden = Rows::largest(&widths.hidden_shapes(tokens));
    let input = RowShape {
        rows: tokens,
        width: widths.input,
    };
    let partial_bytes = |attention: &AttentionSpec| {
        let floats = attention.kv_shape().value_size().next_multiple_of(STRIP) + 2;
        4 * floats * (span_rows.max(tokens * attention.heads) + merged_rows)
    };
    Activations::bytes(program, tokens)
        + input_bytes(&[input])
        + input_bytes(&widths.split_input_shapes(tokens, program.width))
        + Rows::bytes(hidden.rows, hidden.width)
        + Rows::bytes(tokens, widths.side)
        + Rows::bytes(rows, program.width)
        + program.attentions().map(partial_bytes).max().unwrap_or(0)
        + threads * (ATTENTION_BYTES_PER_THREAD + SAMPLER_BYTES_PER_LOGIT * widths.logits)
}

/// An input is kept as floats, and quantised with a cache line for each 32 values. The quantised
/// form has a spare line in each row, and 16 spare rows.
fn input_bytes(shapes: &[RowShape]) -> usize {
    let floats = Rows::largest(shapes);
    let lines = |shape: &RowShape| (shape.rows + 16) * (2 * shape.width.div_ceil(64) + 1);
    Rows::bytes(floats.rows, floats.width) + 64 * shapes.iter().map(lines).max().unwrap_or(0)
}
