// Takes a tile of a head's matrix through a chunk's tokens, by the gated delta rule or by Mamba-2's. Eight threads
// share each of the sixteen columns, and each keeps every eighth group of four lines.
{% include "state.wgsl" %}

const THREADS = 128u;
const KEY = {{ key_size }}u;
const VALUE = {{ value_size }}u;
const STRIDE = {{ stride }}u;
{% set own_fours = range((key_size + 31) // 32) %}
{% set shuffles = subgroups and least_subgroup >= 8 %}

var<storage, read> hidden: array<vec4f>;
var<storage, read_write> side: array<f32>;
{% if not delta %}
var<storage, read> skips: array<f32>;
{% endif %}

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

    // The token's result, and what the next token's key finds in the state.
    var sums = vec2f();
{% for four in own_fours %}
    let line{{ four }} = first_line + {{ 32 * four }}u;
    var key{{ four }} = four_of(chunk.first_token * STRIDE + keys, line{{ four }});
    var state{{ four }} = vec4f();
{% for i in range(4) %}
    if line{{ four }} + {{ i }}u < KEY {
        state{{ four }}[{{ i }}] = state_before(chunk, (line{{ four }} + {{ i }}u) * 16u + own_column);
    }
{% endfor %}
    sums.y += dot(state{{ four }}, key{{ four }});
{% endfor %}
    sums = column_sum(chunk.first_token + 1u, thread, sums);

    for (var token = chunk.first_token; token < chunk.end_token; token++) {
        let row = token * STRIDE;
        let next_row = min(token + 1u, chunk.end_token - 1u) * STRIDE;
        let decay = one_of(row + {{ steps }}u + head);
        let value = select(0.0, one_of(row + {{ values }}u + head * VALUE + min(column, VALUE - 1u)), column < VALUE);
        let change = (value{{ " - sums.y * decay" if delta else "" }}) * one_of(row + {{ strengths }}u + head);
        sums = vec2f();
{% for four in own_fours %}
        state{{ four }} = state{{ four }} * decay + change * key{{ four }};
        key{{ four }} = four_of(next_row + keys, line{{ four }});
        sums.x += dot(state{{ four }}, four_of(row + queries, line{{ four }}));
{% if delta %}
        sums.y += dot(state{{ four }}, key{{ four }});
{% endif %}
{% endfor %}
        sums = column_sum(token, thread, sums);
        if first_line == 0u {
            side[(token * {{ tiles }}u + group.x) * 16u + own_column] = sums.x{{ "" if delta else " + skips[head] * value" }};
        }
    }

{% for four in own_fours %}
{% for i in range(4) %}
    if line{{ four }} + {{ i }}u < KEY {
        cache[chunk.after + (line{{ four }} + {{ i }}u) * 16u + own_column] = state{{ four }}[{{ i }}];
    }
{% endfor %}
{% endfor %}
}
