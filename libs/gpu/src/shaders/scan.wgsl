// Takes a tile of a head's matrix through a chunk's tokens, by the gated delta rule or by Mamba-2's. A thread keeps
// every eighth line of one of the sixteen columns.
{% include "state.wgsl" %}

const THREADS = 128u;
const KEY = {{ key_size }}u;
const VALUE = {{ value_size }}u;
const STRIDE = {{ stride }}u;
{% set own_lines = (key_size + 7) // 8 %}

var<storage, read> hidden: array<f32>;
var<storage, read_write> side: array<f32>;
{% if not delta %}
var<storage, read> skips: array<f32>;
{% endif %}

// Two halves that take turns, so that one barrier is enough for each sum.
var<workgroup> shares: array<vec2f, 2u * THREADS>;

fn column_sum(turn: u32, thread: u32, share: vec2f) -> vec2f {
    let half = turn % 2u * THREADS;
    shares[half + thread] = share;
    workgroupBarrier();
    var sum = vec2f();
    for (var other = thread % 16u; other < THREADS; other += 16u) {
        sum += shares[half + other];
    }
    return sum;
}

// Zero past the end of the head, so that a thread's spare lines stay zero.
fn dim_of(first: u32, dim: u32) -> f32 {
    return select(0.0, hidden[first + min(dim, KEY - 1u)], dim < KEY);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let chunk = chunk_of(group.y, group.x);
    let head = group.x / {{ tiles_per_head }}u;
    let column = group.x % {{ tiles_per_head }}u * 16u + thread % 16u;
    let key_head = {{ "head % " ~ key_heads if tiled else "head / " ~ (heads // key_heads) }}u;
    let keys = {{ keys }}u + key_head * KEY;
    let queries = {{ queries }}u + key_head * KEY;
    let lane = thread / 16u;

    // The token's result, and what the next token's key finds in the state.
    var sums = vec2f();
{% for line in range(own_lines) %}
    var state{{ line }} = 0.0;
    if lane + {{ 8 * line }}u < KEY {
        state{{ line }} = state_before(chunk, thread + {{ 128 * line }}u);
    }
    sums.y += state{{ line }} * dim_of(chunk.first_token * STRIDE + keys, lane + {{ 8 * line }}u);
{% endfor %}
    sums = column_sum(chunk.first_token + 1u, thread, sums);

    for (var token = chunk.first_token; token < chunk.end_token; token++) {
        let row = token * STRIDE;
        let next_row = min(token + 1u, chunk.end_token - 1u) * STRIDE;
        let decay = hidden[row + {{ steps }}u + head];
        let value = select(0.0, hidden[row + {{ values }}u + head * VALUE + min(column, VALUE - 1u)], column < VALUE);
        let change = (value{{ " - sums.y * decay" if delta else "" }}) * hidden[row + {{ strengths }}u + head];
        sums = vec2f();
{% for line in range(own_lines) %}
        state{{ line }} = state{{ line }} * decay + change * dim_of(row + keys, lane + {{ 8 * line }}u);
        sums.x += state{{ line }} * dim_of(row + queries, lane + {{ 8 * line }}u);
{% if delta %}
        sums.y += state{{ line }} * dim_of(next_row + keys, lane + {{ 8 * line }}u);
{% endif %}
{% endfor %}
        sums = column_sum(token, thread, sums);
        if lane == 0u {
            side[(token * {{ tiles }}u + group.x) * 16u + thread] = sums.x{{ "" if delta else " + skips[head] * value" }};
        }
    }

{% for line in range(own_lines) %}
    if lane + {{ 8 * line }}u < KEY {
        cache[chunk.after + thread + {{ 128 * line }}u] = state{{ line }};
    }
{% endfor %}
}
