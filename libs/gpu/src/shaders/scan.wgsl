// Takes a tile of a head's matrix through a chunk's tokens, by the gated delta rule or by Mamba-2's. Eight threads
// share each of the sixteen columns, and each keeps every eighth group of four lines.
{% include "state.wgsl" %}

const THREADS = 128u;
const KEY = {{ key_size }}u;
const VALUE = {{ value_size }}u;
const STRIDE = {{ stride }}u;
{% set own_fours = range((key_size + 31) // 32) %}
{# The inputs of so many tokens pass through workgroup memory together, while the next ones are loaded. #}
{% set staged = [[32 // (own_fours | length), 1] | max, 8] | min %}
{% set pieces = range((8 * (own_fours | length) * staged + 127) // 128) %}
const STAGED = {{ staged }}u;
const FOURS = {{ 8 * (own_fours | length) }}u;
{% set shuffles = subgroups and least_subgroup >= 8 %}

var<storage, read> hidden: array<vec4f>;
var<storage, read_write> side: array<f32>;
{% if not delta %}
var<storage, read> skips: array<f32>;
{% endif %}

// A token's query, and the key of the token after it.
var<workgroup> staged_queries: array<vec4f, STAGED * FOURS>;
var<workgroup> staged_keys: array<vec4f, STAGED * FOURS>;
// For each column of a token: its value, the decay and the strength.
var<workgroup> staged_values: array<vec3f, THREADS>;

{% if shuffles %}
fn column_sum(turn: u32, thread: u32, share: vec2f) -> vec2f {
    var sum = share;
{% for distance in [1, 2, 4] %}
    sum += subgroupShuffleXor(sum, {{ distance }}u);
{% endfor %}
    return sum;
}
{% else %}
// Two halves that take turns, so that one barrier is enough for each sum.
var<workgroup> shares: array<vec2f, 2u * THREADS>;

fn column_sum(turn: u32, thread: u32, share: vec2f) -> vec2f {
    let half = turn % 2u * THREADS;
    shares[half + thread] = share;
    workgroupBarrier();
    var sum = vec2f();
    for (var other = 0u; other < 8u; other++) {
        sum += shares[half + thread / 8u * 8u + other];
    }
    return sum;
}
{% endif %}

fn one_of(at: u32) -> f32 {
    return hidden[at / 4u][at % 4u];
}

// Zeros past the end of the head, so that a thread's spare lines stay zero.
fn four_of(head: u32, dim: u32) -> vec4f {
{% if key_size % 32 == 0 and keys % 4 == 0 and queries % 4 == 0 and stride % 4 == 0 %}
    return hidden[head / 4u + dim / 4u];
{% else %}
    let found = vec4f({% for i in range(4) %}one_of(head + min(dim + {{ i }}u, KEY - 1u)), {% endfor %});
    return select(vec4f(), found, dim + vec4u(0u, 1u, 2u, 3u) < vec4u(KEY));
{% endif %}
}

{% macro load(first) %}
{% for piece in pieces %}
    {
        let index = {{ piece }}u * THREADS + thread;
        let token = {{ first }} + index / FOURS;
        next_query{{ piece }} = four_of(min(token, last_token) * STRIDE + queries, index % FOURS * 4u);
        next_key{{ piece }} = four_of(min(token + 1u, last_token) * STRIDE + keys, index % FOURS * 4u);
    }
{% endfor %}
    {
        let row = min({{ first }} + thread % 8u, last_token) * STRIDE;
        next_value = vec3f(
            one_of(row + {{ values }}u + head * VALUE + min(column, VALUE - 1u)),
            one_of(row + {{ steps }}u + head),
            one_of(row + {{ strengths }}u + head),
        );
    }
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
{% with by_subgroups = shuffles %}{% include "threads.wgsl" %}{% endwith %}
    let chunk = chunk_of(group.y, group.x);
    let head = group.x / {{ tiles_per_head }}u;
    let own_column = thread / 8u;
    let column = group.x % {{ tiles_per_head }}u * 16u + own_column;
    let key_head = {{ "head % " ~ key_heads if tiled else "head / " ~ (heads // key_heads) }}u;
    let keys = {{ keys }}u + key_head * KEY;
    let queries = {{ queries }}u + key_head * KEY;
    let first_line = thread % 8u * 4u;
{% if not delta %}
    let skip = skips[head];
{% endif %}
    let last_token = chunk.end_token - 1u;
{% for piece in pieces %}
    var next_query{{ piece }}: vec4f;
    var next_key{{ piece }}: vec4f;
{% endfor %}
    var next_value: vec3f;
{{ load("chunk.first_token") }}

    // The token's result, and what the next token's key finds in the state.
    var sums = vec2f();
{% for four in own_fours %}
    let line{{ four }} = first_line + {{ 32 * four }}u;
    var key{{ four }} = four_of(chunk.first_token * STRIDE + keys, line{{ four }});
    var state{{ four }} = select(
        vec4f(),
        vec4f({% for i in range(4) %}state_before(chunk, min(line{{ four }} + {{ i }}u, KEY - 1u) * 16u + own_column), {% endfor %}),
        line{{ four }} + vec4u(0u, 1u, 2u, 3u) < vec4u(KEY),
    );
{% endfor %}
{% for four in own_fours %}
    sums.y += dot(state{{ four }}, key{{ four }});
{% endfor %}
    sums = column_sum(chunk.first_token + 1u, thread, sums);

    for (var first = chunk.first_token; first < chunk.end_token; first += STAGED) {
{% for piece in pieces %}
        if {{ piece }}u * THREADS + thread < STAGED * FOURS {
            staged_queries[{{ piece }}u * THREADS + thread] = next_query{{ piece }};
            staged_keys[{{ piece }}u * THREADS + thread] = next_key{{ piece }};
        }
{% endfor %}
        staged_values[thread % 8u * 16u + own_column] = next_value;
        workgroupBarrier();
{{ load("(first + STAGED)") }}
        for (var step = 0u; step < min(STAGED, chunk.end_token - first); step++) {
            let token = first + step;
            let inputs = staged_values[step * 16u + own_column];
            let value = select(0.0, inputs.x, column < VALUE);
            let decay = inputs.y;
            let change = (value{{ " - sums.y * decay" if delta else "" }}) * inputs.z;
            sums = vec2f();
{% for four in own_fours %}
            state{{ four }} = state{{ four }} * decay + change * key{{ four }};
            key{{ four }} = staged_keys[step * FOURS + line{{ four }} / 4u];
            sums.x += dot(state{{ four }}, staged_queries[step * FOURS + line{{ four }} / 4u]);
{% if delta %}
            sums.y += dot(state{{ four }}, key{{ four }});
{% endif %}
{% endfor %}
            sums = column_sum(token, thread, sums);
            if first_line == 0u {
                side[(token * {{ tiles }}u + group.x) * 16u + own_column] = sums.x{{ "" if delta else " + skip * value" }};
            }
        }
        workgroupBarrier();
    }

{% for four in own_fours %}
{% for i in range(4) %}
    if line{{ four }} + {{ i }}u < KEY {
        cache[chunk.after + (line{{ four }} + {{ i }}u) * 16u + own_column] = state{{ four }}[{{ i }}];
    }
{% endfor %}
{% endfor %}
}
