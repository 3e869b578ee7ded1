// A task of attention, with an online softmax. Each round takes one position for each thread, whose key meets all
// rows. Rows go in fours, which are the components of every score here.
{% include "task.wgsl" %}

const THREADS = 128u;
const FOURS = ROWS / 4u;
// The threads of four rows. For the values, each takes one chunk of every `LANES`th position.
const SHARERS = THREADS / FOURS;
const CHUNK_LANES = {{ chunk_lanes }}u;
const LANES = SHARERS / CHUNK_LANES;

var<workgroup> queries: array<vec4f, ROWS * 2u * CHUNKS>;
var<workgroup> scores: array<vec4f, FOURS * THREADS>;
var<workgroup> exchange: array<vec4f, 2u * THREADS>;
// Where the KV head of each of the round's positions is.
var<workgroup> heads: array<u32, THREADS>;

{# So many chunks are asked for together. The first of a round are asked for well before their use. #}
{% set key_batch = [64 // rows, (head_size + 7) // 8] | min %}
{% set value_batch = [64 // rows, rows // 4 * chunk_lanes] | min %}
const KEY_BATCH = {{ key_batch }}u;
const VALUE_BATCH = {{ value_batch }}u;
var<private> keys: array<vec4u, KEY_BATCH>;
var<private> values: array<vec4u, VALUE_BATCH>;

fn load_keys(head: u32, position: u32, first_chunk: u32) {
{% for i in range(key_batch) %}
    keys[{{ i }}] = load_key(head, position, min(first_chunk + {{ i }}u, CHUNKS - 1u));
{% endfor %}
}

// Of the round's positions from `one` on. Those past `count` may hold anything, so they are never read.
fn load_values(first: u32, one: u32, count: u32, chunk: u32) {
{% for i in range(value_batch) %}
    {
        let own = min(one + {{ i }}u * LANES, count - 1u);
        values[{{ i }}] = load_value(heads[own], first + own, min(chunk, VALUE_CHUNKS - 1u));
    }
{% endfor %}
}

fn bounds_of_four(task: Task, first_row: u32) -> array<vec4u, 2> {
    return array(
        vec4u({% for r in range(4) %}start_of(task, first_row + {{ r }}u), {% endfor %}),
        min(vec4u({% for r in range(4) %}end_of(task, first_row + {{ r }}u), {% endfor %}), vec4u(task.end)),
    );
}

// The first of its keys have been loaded.
fn score_position(task: Task, head: u32, wanted: u32, thread: u32) {
{% for r in range(rows) %}
    var score{{ r }} = 0.0;
{% endfor %}
    // It is zero. AMD's compiler would move each value from an address that it knew to be shared into a scalar register.
    let own_zero = wanted >> 31u;
    for (var first = 0u; first < CHUNKS && wanted < task.end; first += KEY_BATCH) {
        if first > 0u {
            load_keys(head, wanted, first);
        }
{% for c in range(key_batch) %}
        if CHUNKS % KEY_BATCH == 0u || first + {{ c }}u < CHUNKS {
{% for half in range(2) %}
            let key{{ half }} = floats_of(keys[{{ c }}], {{ half }}u, first + {{ c }}u, false);
{% for r in range(rows) %}
            {
                let query = queries[own_zero + 2u * ({{ r }}u * CHUNKS + first + {{ c }}u) + {{ half }}u];
{% for i in range(4) %}
                score{{ r }} += key{{ half }}[{{ i }}] * query[{{ i }}];
{% endfor %}
            }
{% endfor %}
{% endfor %}
        }
{% endfor %}
    }
{% for first_row in range(0, rows, 4) %}
    {
        let bounds = bounds_of_four(task, {{ first_row }}u);
        let found = vec4f({% for r in range(4) %}score{{ first_row + r }}, {% endfor %});
        let is_seen = (vec4u(wanted) >= bounds[0]) & (vec4u(wanted) < bounds[1]);
        scores[{{ first_row // 4 }}u * THREADS + thread] = select(vec4f(MASKED), found, is_seen);
    }
{% endfor %}
}

{% for name, pair in [("largest", "max(a, b)"), ("total", "a + b")] %}
// Over the threads of four rows. All threads call this together.
fn {{ name }}(thread: u32, own: vec4f) -> vec4f {
    exchange[thread] = own;
    workgroupBarrier();
    var a = own;
    if thread % SHARERS < 8u {
        for (var other = 8u; other < SHARERS; other += 8u) {
            let b = exchange[thread + other];
            a = {{ pair }};
        }
        exchange[THREADS + thread] = a;
    }
    workgroupBarrier();
    let first = THREADS + thread / SHARERS * SHARERS;
    a = exchange[first];
    for (var other = 1u; other < 8u; other++) {
        let b = exchange[first + other];
        a = {{ pair }};
    }
    return a;
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let task = task_of(group.x);
    let kv_head = group.y;
    if task.begin >= task.end {
        put_weight(task, kv_head, thread, MASKED, 0.0);
        return;
    }
    let table = table_of(task.sequence);
    var next_head = head_at(table, min(task.begin + thread, task.end - 1u), kv_head);
    for (var index = thread; index < ROWS * 2u * CHUNKS; index += THREADS) {
        queries[index] = query_of(task, kv_head, index / (2u * CHUNKS), index % (2u * CHUNKS) * 4u);
    }

    let first_row = thread / SHARERS * 4u;
    let own_scores = thread / SHARERS * THREADS;
    let sharer = thread % SHARERS;
    let chunk = sharer % CHUNK_LANES;
    let lane = sharer / CHUNK_LANES;
    let ends = bounds_of_four(task, first_row)[1];
    var top = vec4f(MASKED);
    var weight = vec4f();
{% for r in range(4) %}
    var low{{ r }} = vec4f();
    var high{{ r }} = vec4f();
{% endfor %}
    for (var first = task.begin; first < task.end; first += THREADS) {
        let count = min(THREADS, task.end - first);
        let head = next_head;
        load_keys(head, first + min(thread, count - 1u), 0u);
        heads[thread] = head;
        workgroupBarrier();
        score_position(task, head, first + thread, thread);
        load_values(first, lane, count, chunk);
        next_head = head_at(table, min(first + THREADS + thread, task.end - 1u), kv_head);
        workgroupBarrier();

        var new_top = top;
        for (var one = 0u; one < THREADS; one += SHARERS) {
            new_top = max(new_top, scores[own_scores + sharer + one]);
        }
        new_top = largest(thread, new_top);
        let fade = exp(max(top - new_top, vec4f(-100.0)));
        top = new_top;
        weight *= fade;
        for (var one = 0u; one < THREADS; one += SHARERS) {
            let score = scores[own_scores + sharer + one];
            let share = select(exp(max(score - top, vec4f(-100.0))), vec4f(), score == vec4f(MASKED));
            scores[own_scores + sharer + one] = share;
            weight += share;
        }
        workgroupBarrier();

{% for r in range(4) %}
        low{{ r }} *= fade[{{ r }}];
        high{{ r }} *= fade[{{ r }}];
{% endfor %}
        for (var one = lane; one < count; one += VALUE_BATCH * LANES) {
            if one > lane {
                load_values(first, one, count, chunk);
            }
{% for i in range(value_batch) %}
            if one + {{ i }}u * LANES < count {
                let shares = scores[own_scores + one + {{ i }}u * LANES];
                let early = floats_of(values[{{ i }}], 0u, chunk, true);
                let late = floats_of(values[{{ i }}], 1u, chunk, true);
{% for r in range(4) %}
                // A share of zero would not keep a later token's NaN out of a prefix that others may reuse.
                if {{ "true" if decodes else "first + one + " ~ i ~ "u * LANES < ends[" ~ r ~ "]" }} {
                    low{{ r }} += shares[{{ r }}] * early;
                    high{{ r }} += shares[{{ r }}] * late;
                }
{% endfor %}
            }
{% endfor %}
        }
        workgroupBarrier();
    }

    weight = total(thread, weight);
{% for r in range(4) %}
    if sharer == 0u {
        put_weight(task, kv_head, first_row + {{ r }}u, top[{{ r }}], weight[{{ r }}]);
    }
    put_sums(task, kv_head, first_row + {{ r }}u, thread, low{{ r }}, high{{ r }});
{% endfor %}
}

// Adds up a row's lanes. All threads call this together.
fn put_sums(task: Task, kv_head: u32, row: u32, thread: u32, low: vec4f, high: vec4f) {
    workgroupBarrier();
    exchange[2u * thread] = low;
    exchange[2u * thread + 1u] = high;
    workgroupBarrier();
    for (var index = thread % SHARERS; index < 2u * VALUE_CHUNKS && row < task.rows; index += SHARERS) {
        var sum = vec4f();
        for (var lane = 0u; lane < LANES; lane++) {
            sum += exchange[2u * (thread / SHARERS * SHARERS + lane * CHUNK_LANES) + index];
        }
        partials[partial_at(task, kv_head, row) + index] = sum;
    }
}
