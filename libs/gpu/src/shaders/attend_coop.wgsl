// A task of attention with cooperative matrices. Each team has a fragment of rows, and each round takes one KV block.
// A large head would not fit in a team's registers, so two or four teams then take a part of it each.
//
// A fragment's elements are out of reach, so fading the sums takes them through workgroup memory. That is rarely
// done: a row keeps its `top` until some score in the workgroup exceeds its own row's by `HEADROOM`.
{% set teams = 4 %}
{% include "coop.wgsl" %}
{% include "task.wgsl" %}

{# A slice is 32 of a head's values, which is as wide as a round's scores. #}
{% set threads = teams * most_subgroup %}
{% set parts = 4 * coop_side // rows %}
{% set slices = (value_size + 32 * parts - 1) // (32 * parts) %}
{% set each = 32 // coop_side %}
{% set key_fragments = [(head_size + coop_side * parts - 1) // (coop_side * parts), slices * each] | max %}
{% set key_chunks = parts * key_fragments * coop_side // 8 %}
const PARTS = {{ parts }}u;
const TEAM_SLICES = {{ slices }}u;
const SLICES = PARTS * TEAM_SLICES;
// With the padding that makes whole fragments.
const KEY_CHUNKS = {{ key_chunks }}u;
// A line is one row in one team.
const LINES = 4u * SIDE;
// The threads that share a row's softmax, and the vectors of scores that each has.
const SHARERS = min(THREADS / ROWS, 8u);
const OWN = 8u / SHARERS;
// Scores are in powers of two.
const LOG2_E = 1.442695;
const HEADROOM = 8.0;
// Each has some padding, which keeps neighbours out of each other's banks.
const KEY_PITCH = 2u * KEY_CHUNKS + 2u;
const PITCH = 10u;
const SCORE_PITCH = 9u;

// It first has the queries. Then it has a block's keys by position, and its values by dimension. Latent values are the
// start of their keys, and are read where those lie.
var<workgroup> tile: array<Four, max(max(ROWS, 32u) * KEY_PITCH, {{ 0 if latent else 32 }}u * SLICES * PITCH)>;
var<workgroup> shares: array<Four, ROWS * PITCH>;
var<workgroup> scores: array<vec4f, LINES * SCORE_PITCH>;
var<workgroup> exchange: array<f32, THREADS>;
// The last round in which a score was too high.
var<workgroup> alarm: u32;

fn row_of(line: u32) -> u32 {
    return line / (PARTS * SIDE) * SIDE + line % SIDE;
}

// Where a team's own `slice` starts in the head, in fours.
fn slice_start(team: u32, slice: u32) -> u32 {
    return 8u * (team % PARTS * TEAM_SLICES + slice);
}

fn half_of(loaded: vec4u, half: u32, chunk: u32, is_value: bool) -> Four {
{% if quantised %}
    return Four(floats_of(loaded, half, chunk, is_value));
{% else %}
    return bitcast<Four>(select(loaded.xy, loaded.zw, half == 1u));
{% endif %}
}

// A masked position may hold anything, and a share of zero would not keep its NaN out of the sum.
fn finite(values: Four) -> Four {
    return select(Four(), values, abs(values) <= Four(65504.0));
}

// The next block's keys and values wait in registers while this one is multiplied.
{% set key_pieces = range((32 * key_chunks + threads - 1) // threads) %}
var<private> next_keys: array<vec4u, {{ key_pieces | length }}>;

// The position and the chunk of a thread's piece, in the cache's own order.
fn key_place(piece: u32, thread: u32) -> vec2u {
    let index = (piece * THREADS + thread) % (32u * KEY_CHUNKS);
    return {{ "vec2u(index / KEY_CHUNKS, index % KEY_CHUNKS)" if latent else "vec2u(index % 32u, index / 32u)" }};
}

fn load_keys(block: u32, thread: u32) {
{% for piece in key_pieces %}
    {
        let place = key_place({{ piece }}u, thread);
        next_keys[{{ piece }}] = load_key(block, place.x, min(place.y, CHUNKS - 1u));
    }
{% endfor %}
}

fn stage_keys(has_masked: bool, thread: u32) {
{% if latent and not quantised %}
    if has_masked {
{% for piece in key_pieces %}
        next_keys[{{ piece }}] = vec4u(
            bitcast<vec2u>(finite(bitcast<Four>(next_keys[{{ piece }}].xy))), bitcast<vec2u>(finite(bitcast<Four>(next_keys[{{ piece }}].zw))),
        );
{% endfor %}
    }
{% endif %}
{% for piece in key_pieces %}
{% for half in range(2) %}
    {
        let place = key_place({{ piece }}u, thread);
        let four = half_of(next_keys[{{ piece }}], {{ half }}u, min(place.y, CHUNKS - 1u), false);
        let is_padding = KEY_CHUNKS > CHUNKS && place.y >= CHUNKS;
        tile[place.x * KEY_PITCH + 2u * place.y + {{ half }}u] = select({{ "finite(four)" if latent and quantised else "four" }}, Four(), is_padding);
    }
{% endfor %}
{% endfor %}
}

{% if not latent %}
{% set value_pieces = range((32 * parts * slices + threads - 1) // threads) %}
var<private> next_values: array<vec4u, {{ 4 * (value_pieces | length) }}>;

// A thread takes one chunk of four positions.
fn load_values(block: u32, thread: u32) {
{% for piece in value_pieces %}
{% for i in range(4) %}
    next_values[{{ 4 * piece + i }}] = load_value(block, thread % 8u * 4u + {{ i }}u, min(({{ piece }}u * THREADS + thread) / 8u, CHUNKS - 1u));
{% endfor %}
{% endfor %}
}

// It transposes them, which AMD's fragments would otherwise do value by value.
fn stage_values(has_masked: bool, thread: u32) {
{% for piece in value_pieces %}
{% for half in range(2) %}
    if {{ piece + 1 }}u * THREADS <= 32u * SLICES || {{ piece }}u * THREADS + thread < 32u * SLICES {
        let chunk = ({{ piece }}u * THREADS + thread) / 8u;
{% for i in range(4) %}
        var values{{ i }} = half_of(next_values[{{ 4 * piece + i }}], {{ half }}u, min(chunk, CHUNKS - 1u), true);
{% endfor %}
        if has_masked {
{% for i in range(4) %}
            values{{ i }} = finite(values{{ i }});
{% endfor %}
        }
{% for dim in range(4) %}
        tile[(8u * chunk + {{ 4 * half + dim }}u) * PITCH + thread % 8u] = Four({% for i in range(4) %}values{{ i }}[{{ dim }}], {% endfor %});
{% endfor %}
    }
{% endfor %}
{% endfor %}
}
{% endif %}

// Four at a time, so that their loads overlap.
fn stage_queries(task: Task, kv_head: u32, thread: u32) {
    const FOURS = 2u * KEY_CHUNKS;
    for (var first = thread; first < ROWS * FOURS; first += 4u * THREADS) {
{% for i in range(4) %}
        let index{{ i }} = min(first + {{ i }}u * THREADS, ROWS * FOURS - 1u);
        let query{{ i }} = query_of(task, kv_head, index{{ i }} / FOURS, index{{ i }} % FOURS * 4u) * LOG2_E;
{% endfor %}
{% for i in range(4) %}
        tile[index{{ i }} / FOURS * KEY_PITCH + index{{ i }} % FOURS] = Four(clamp(query{{ i }}, vec4f(-65504.0), vec4f(65504.0)));
{% endfor %}
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) team: u32) {
    let task = task_of(group.x);
    let kv_head = group.y;
    if task.begin >= task.end {
        put_weight(task, kv_head, thread, MASKED, 0.0);
        return;
    }
    let table = table_of(task.sequence);
    let team_shares = row_of(team % 4u * SIDE) * PITCH;
    let team_start = slice_start(team, 0u);
    let team_keys = team % PARTS * 2u * KEY_CHUNKS / PARTS;
    let team_scores = team % 4u * SIDE * SCORE_PITCH;
    // Where there are more threads than the rows can use, the further ones repeat the first.
    let row = thread / SHARERS % ROWS;
    let first_own = thread % SHARERS * OWN;
    let own_scores = (row / SIDE * PARTS * SIDE + row % SIDE) * SCORE_PITCH + first_own;
    let start = max(start_of(task, row), task.begin);
    let seen = max(min(end_of(task, row), task.end), start) - start;
    if thread == 0u {
        alarm = task.end;
    }
    var next_block = head_at(table, min(task.begin + 32u, task.end - 1u), kv_head);
    let first_block = head_at(table, task.begin, kv_head);
    stage_queries(task, kv_head, thread);
    load_keys(first_block, thread);
{% if not latent %}
    load_values(first_block, thread);
{% endif %}
    workgroupBarrier();
{% for d in range(key_fragments) %}
    let query{{ d }} = coopLoadT<Left>(&tile[row_of(team % 4u * SIDE) * KEY_PITCH + team_keys + {{ d }}u * SIDE / 4u], KEY_PITCH);
{% endfor %}
{% for d in range(slices * each) %}
    var sum{{ d }} = Sum();
{% endfor %}
    workgroupBarrier();

    var top = MASKED;
    var weight = 0.0;
    for (var first = task.begin / 32u * 32u; first < task.end; first += 32u) {
        let block = next_block;
        let has_masked = first + 32u > end_of(task, 0u);
        stage_keys(has_masked, thread);
        load_keys(block, thread);
        let later_entry = tables[table + min(first + 64u, task.end - 1u) / 32u];
        workgroupBarrier();
        // Both uses of a query's fragment are side by side, or AMD's compiler would keep a copy of each in between.
        for (var position = 0u; position < 32u; position += 2u * SIDE) {
            var found0 = Sum();
            var found1 = Sum();
{% for d in range(key_fragments) %}
{% for p in range(2) %}
            found{{ p }} = coopMultiplyAdd(
                query{{ d }},
                coopLoad<Right>(&tile[(position + {{ p }}u * SIDE) * KEY_PITCH + team_keys + {{ d }}u * SIDE / 4u], KEY_PITCH),
                found{{ p }},
            );
{% endfor %}
{% endfor %}
            coopStoreT(found0, &scores[team_scores + position / 4u], SCORE_PITCH);
            coopStoreT(found1, &scores[team_scores + (position + SIDE) / 4u], SCORE_PITCH);
        }
        workgroupBarrier();

{% if not latent %}
        stage_values(has_masked, thread);
        load_values(block, thread);
{% endif %}
        var own: array<vec4f, OWN>;
        var tops = vec4f(MASKED);
        for (var i = 0u; i < OWN; i++) {
            // Before the start, this wraps around.
            let distances = first + 4u * (first_own + i) - start + vec4u(0u, 1u, 2u, 3u);
            let found = scores[own_scores + i]{% for part in range(1, parts) %} + scores[own_scores + {{ part }}u * SIDE * SCORE_PITCH + i]{% endfor %};
            own[i] = select(vec4f(MASKED), found, distances < vec4u(seen));
            tops = max(tops, own[i]);
        }
        exchange[thread] = max(max(tops.x, tops.y), max(tops.z, tops.w));
        if any(tops > vec4f(top + HEADROOM)) {
            alarm = first;
        }
        if workgroupUniformLoad(&alarm) == first {
            let old_top = top;
            for (var other = 0u; other < SHARERS; other++) {
                top = max(top, exchange[row * SHARERS + other]);
            }
            let fade = exp2(max(old_top - top, -120.0));
            weight *= fade;
            if first > task.begin {
{% for slice in range(slices) %}
{% for i in range(each) %}
                coopStoreT(sum{{ slice * each + i }}, &scores[team_scores + {{ i }}u * SIDE / 4u], SCORE_PITCH);
{% endfor %}
                workgroupBarrier();
                for (var i = 0u; i < OWN && thread < ROWS * SHARERS; i++) {
{% for part in range(parts) %}
                    scores[own_scores + {{ part }}u * SIDE * SCORE_PITCH + i] *= fade;
{% endfor %}
                }
                workgroupBarrier();
{% for i in range(each) %}
                sum{{ slice * each + i }} = coopLoadT<Sum>(&scores[team_scores + {{ i }}u * SIDE / 4u], SCORE_PITCH);
{% endfor %}
                workgroupBarrier();
{% endfor %}
            }
        }
        for (var i = 0u; i < OWN; i++) {
            let share = select(exp2(max(own[i] - top, vec4f(-120.0))), vec4f(), own[i] == vec4f(MASKED));
            shares[row * PITCH + first_own + i] = Four(share);
            weight += dot(share, vec4f(1.0));
        }
        workgroupBarrier();

        for (var position = 0u; position < 32u; position += SIDE) {
            let share = coopLoadT<Left>(&shares[team_shares + position / 4u], PITCH);
{% for d in range(slices * each) %}
{% if latent %}
            let values{{ d }} = coopLoadT<Right>(&tile[position * KEY_PITCH + team_start + {{ d }}u * SIDE / 4u], KEY_PITCH);
{% else %}
            let values{{ d }} = coopLoad<Right>(&tile[(4u * team_start + {{ d }}u * SIDE) * PITCH + position / 4u], PITCH);
{% endif %}
            sum{{ d }} = coopMultiplyAdd(share, values{{ d }}, sum{{ d }});
{% endfor %}
        }
        next_block = head_in(later_entry, kv_head);
        workgroupBarrier();
    }

    exchange[thread] = weight;
    workgroupBarrier();
    if first_own == 0u {
        for (var other = 1u; other < SHARERS; other++) {
            weight += exchange[thread + other];
        }
        put_weight(task, kv_head, row, top / LOG2_E, weight);
    }
{% for slice in range(slices) %}
{% for i in range(each) %}
    coopStoreT(sum{{ slice * each + i }}, &scores[team_scores + {{ i }}u * SIDE / 4u], SCORE_PITCH);
{% endfor %}
    put_sums(task, kv_head, {{ slice }}u, thread);
{% endfor %}
}

// Writes the slice that `scores` holds. All threads call this together.
fn put_sums(task: Task, kv_head: u32, slice: u32, thread: u32) {
    workgroupBarrier();
    for (var index = thread; index < 8u * LINES; index += THREADS) {
        let line = index / 8u;
        let four = slice_start(line / SIDE, slice) + index % 8u;
        if row_of(line) < task.rows && four < 2u * VALUE_CHUNKS {
            partials[partial_at(task, kv_head, row_of(line)) + four] = scores[line * SCORE_PITCH + index % 8u];
        }
    }
    workgroupBarrier();
}
