// A task of attention with cooperative matrices. Each team has a fragment of rows, and each round takes one KV block.
// A large head would not fit in a team's registers, so two teams then take half of it each.
//
// A fragment's elements are out of reach, so fading the sums takes them through workgroup memory. That is rarely
// done: a row keeps its `top` until some score in the workgroup exceeds its own row's by `HEADROOM`.
{% set teams = 4 %}
{% include "coop.wgsl" %}
{% include "task.wgsl" %}

{# A slice is 32 values of a head, which is as wide as a round's scores. #}
{% set halves = 4 * coop_side // rows %}
{% set slices = (head_size + 32 * halves - 1) // (32 * halves) %}
{% set each = 32 // coop_side %}
const HALVES = {{ halves }}u;
const TEAM_SLICES = {{ slices }}u;
const SLICES = HALVES * TEAM_SLICES;
// A line is one row in one team.
const LINES = 4u * SIDE;
// The threads that share a row's softmax, and the vectors of scores that each has.
const SHARERS = THREADS / ROWS;
const OWN = 8u / SHARERS;
// Scores are in powers of two.
const LOG2_E = 1.442695;
const HEADROOM = 8.0;
// Each has some padding, which keeps neighbours out of each other's banks.
const KEY_PITCH = 8u * SLICES + 2u;
const PITCH = 10u;
const SCORE_PITCH = 9u;

// A chunk as it was loaded, which for q8_0 is its codes and the word with its scale.
{% if quantised %}
var<storage, read> cache: array<vec2u>;

fn load_chunk(vector: u32, block: u32, position: u32, chunk: u32) -> vec4u {
    let word = scales_at(block, position, chunk);
    return vec4u(cache[vector], cache[word / 2u][word % 2u], 0u);
}

fn half_of(loaded: vec4u, half: u32, chunk: u32, is_value: bool) -> Four {
    return Four(vec4f(unpack4xI8(loaded[half])) * own_scales(loaded.z, chunk)[u32(is_value)]);
}
{% else %}
var<storage, read> cache: array<vec4u>;

fn load_chunk(vector: u32, block: u32, position: u32, chunk: u32) -> vec4u {
    return cache[vector];
}

fn half_of(loaded: vec4u, half: u32, chunk: u32, is_value: bool) -> Four {
    return bitcast<Four>(select(loaded.xy, loaded.zw, half == 1u));
}
{% endif %}

// It has a block's keys by position, and then its values by dimension.
var<workgroup> tile: array<Four, 32u * SLICES * PITCH>;
var<workgroup> shares: array<Four, LINES * PITCH>;
var<workgroup> scores: array<vec4f, LINES * SCORE_PITCH>;
var<workgroup> exchange: array<f32, THREADS>;
// The last round in which a score was too high.
var<workgroup> alarm: u32;

fn row_of(line: u32) -> u32 {
    return line / (HALVES * SIDE) * SIDE + line % SIDE;
}

// Where a team's own `slice` starts in the head, in fours.
fn slice_start(team: u32, slice: u32) -> u32 {
    return 8u * (team % HALVES * TEAM_SLICES + slice);
}

// The next block's keys and values wait in registers while this one is multiplied.
{% set threads = teams * most_subgroup %}
{% set key_pieces = range((128 * halves * slices + threads - 1) // threads) %}
{% set value_pieces = range((32 * halves * slices + threads - 1) // threads) %}
var<private> next_keys: array<vec4u, {{ key_pieces | length }}>;
var<private> next_values: array<vec4u, {{ 4 * (value_pieces | length) }}>;

fn load_keys(block: u32, thread: u32) {
{% for piece in key_pieces %}
    {
        let vector = min({{ piece }}u * THREADS + thread, KEY_VECTORS - 1u);
        next_keys[{{ piece }}] = load_chunk(block + vector, block, vector, vector / 32u);
    }
{% endfor %}
}

fn stage_keys(thread: u32) {
{% for piece in key_pieces %}
    if {{ piece + 1 }}u * THREADS <= 128u * SLICES || {{ piece }}u * THREADS + thread < 128u * SLICES {
        let index = {{ piece }}u * THREADS + thread;
        let at = index % 32u * KEY_PITCH + index / 32u * 2u;
        let is_padding = 4u * SLICES > CHUNKS && index >= KEY_VECTORS;
{% for half in range(2) %}
        tile[at + {{ half }}u] = select(half_of(next_keys[{{ piece }}], {{ half }}u, index / 32u, false), Four(), is_padding);
{% endfor %}
    }
{% endfor %}
}

// A thread takes one chunk of four positions.
fn load_values(block: u32, thread: u32) {
{% for piece in value_pieces %}
{% for i in range(4) %}
    {
        let chunk = min(({{ piece }}u * THREADS + thread) / 8u, CHUNKS - 1u);
        let position = thread % 8u * 4u + {{ i }}u;
        next_values[{{ 4 * piece + i }}] = load_chunk(block + KEY_VECTORS + position * CHUNKS + chunk, block, position, chunk);
    }
{% endfor %}
{% endfor %}
}

// It transposes them. A masked position may hold anything, and a share of zero would not keep its NaN out of the sum.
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
            values{{ i }} = select(Four(), values{{ i }}, abs(values{{ i }}) <= Four(65504.0));
{% endfor %}
        }
{% for dim in range(4) %}
        tile[(8u * chunk + {{ 4 * half + dim }}u) * PITCH + thread % 8u] = Four({% for i in range(4) %}values{{ i }}[{{ dim }}], {% endfor %});
{% endfor %}
    }
{% endfor %}
{% endfor %}
}

fn stage_queries(task: Task, kv_head: u32, slice: u32, thread: u32) {
    workgroupBarrier();
    for (var index = thread; index < 8u * LINES; index += THREADS) {
        let four = slice_start(index / 8u / SIDE, slice) + index % 8u;
        let query = query_of(task, kv_head, row_of(index / 8u), 4u * four) * LOG2_E;
        shares[index / 8u * PITCH + index % 8u] = Four(clamp(query, vec4f(-65504.0), vec4f(65504.0)));
    }
    workgroupBarrier();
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
    let team_scores = team % 4u * SIDE * SCORE_PITCH;
    let row = thread / SHARERS;
    let first_own = thread % SHARERS * OWN;
    let own_scores = (row / SIDE * HALVES * SIDE + row % SIDE) * SCORE_PITCH + first_own;
    let start = max(start_of(task, row), task.begin);
    let seen = max(min(end_of(task, row), task.end), start) - start;
    if thread == 0u {
        alarm = task.end;
    }
{% for slice in range(slices) %}
    stage_queries(task, kv_head, {{ slice }}u, thread);
{% for i in range(each) %}
    let query{{ slice * each + i }} = coopLoadT<Left>(&shares[team % 4u * SIDE * PITCH + {{ i }}u * SIDE / 4u], PITCH);
    var sum{{ slice * each + i }} = Sum();
{% endfor %}
{% endfor %}

    var top = MASKED;
    var weight = 0.0;
    let first_block = head_at(table, task.begin, kv_head);
    var next_block = head_at(table, min(task.begin + 32u, task.end - 1u), kv_head);
    load_keys(first_block, thread);
    load_values(first_block, thread);
    for (var first = task.begin / 32u * 32u; first < task.end; first += 32u) {
        let block = next_block;
        next_block = head_at(table, min(first + 64u, task.end - 1u), kv_head);
        stage_keys(thread);
        load_keys(block, thread);
        workgroupBarrier();
        // Both uses of a query's fragment are side by side, or AMD's compiler would keep a copy of each in between.
        for (var position = 0u; position < 32u; position += 2u * SIDE) {
            var found0 = Sum();
            var found1 = Sum();
{% for d in range(slices * each) %}
{% for p in range(2) %}
            found{{ p }} = coopMultiplyAdd(
                query{{ d }},
                coopLoad<Right>(&tile[(position + {{ p }}u * SIDE) * KEY_PITCH + team_start + {{ d }}u * SIDE / 4u], KEY_PITCH),
                found{{ p }},
            );
{% endfor %}
{% endfor %}
            coopStoreT(found0, &scores[team_scores + position / 4u], SCORE_PITCH);
            coopStoreT(found1, &scores[team_scores + (position + SIDE) / 4u], SCORE_PITCH);
        }
        workgroupBarrier();

        stage_values(first + 32u > end_of(task, 0u), thread);
        load_values(block, thread);
        var own: array<vec4f, OWN>;
        var tops = vec4f(MASKED);
        for (var i = 0u; i < OWN; i++) {
            // Before the start, this wraps around.
            let distances = first + 4u * (first_own + i) - start + vec4u(0u, 1u, 2u, 3u);
            let found = scores[own_scores + i]{{ " + scores[own_scores + SIDE * SCORE_PITCH + i]" if halves == 2 else "" }};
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
                for (var i = 0u; i < OWN; i++) {
{% for half in range(halves) %}
                    scores[own_scores + {{ half }}u * SIDE * SCORE_PITCH + i] *= fade;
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
            sum{{ d }} = coopMultiplyAdd(share, coopLoad<Right>(&tile[(4u * team_start + {{ d }}u * SIDE) * PITCH + position / 4u], PITCH), sum{{ d }});
{% endfor %}
        }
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
