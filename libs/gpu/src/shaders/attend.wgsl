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
var<workgroup> value_rows: array<u32, THREADS>;

// `widen` gives a chunk of a key or of a value. `value_row` is what `values_of` needs to know of a position.
{% if quantised %}
var<storage, read> cache: array<vec2u>;

fn widen(vector: u32, head: u32, position: u32, chunk: u32, is_value: bool) -> array<vec4f, 2> {
    let word = scales_at(head, position, chunk);
    let scale = own_scales(cache[word / 2u][word % 2u], chunk)[u32(is_value)];
    let codes = cache[vector];
    return array(vec4f(unpack4xI8(codes.x)) * scale, vec4f(unpack4xI8(codes.y)) * scale);
}

fn value_row(head: u32, position: u32) -> u32 {
    return head;
}

fn values_of(row: u32, position: u32, chunk: u32) -> array<vec4f, 2> {
    return widen(row + KEY_VECTORS + position % 32u * CHUNKS + chunk, row, position, chunk, true);
}
{% else %}
var<storage, read> cache: array<vec4u>;

fn widen(vector: u32, head: u32, position: u32, chunk: u32, is_value: bool) -> array<vec4f, 2> {
    let pairs = cache[vector];
    return array(vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y)), vec4f(unpack2x16float(pairs.z), unpack2x16float(pairs.w)));
}

fn value_row(head: u32, position: u32) -> u32 {
    return head + KEY_VECTORS + position % 32u * CHUNKS;
}

fn values_of(row: u32, position: u32, chunk: u32) -> array<vec4f, 2> {
    return widen(row + chunk, row, position, chunk, true);
}
{% endif %}

fn bounds_of_four(task: Task, first_row: u32) -> array<vec4u, 2> {
    return array(
        vec4u({% for r in range(4) %}start_of(task, first_row + {{ r }}u), {% endfor %}),
        min(vec4u({% for r in range(4) %}end_of(task, first_row + {{ r }}u), {% endfor %}), vec4u(task.end)),
    );
}

// `at` is the head that has the position.
fn score_position(task: Task, at: u32, wanted: u32, thread: u32) {
    // Positions past the end may hold anything, so they are never read.
    let position = min(wanted, task.end - 1u);
    value_rows[thread] = value_row(at, position);
{% for r in range(rows) %}
    var score{{ r }} = 0.0;
{% endfor %}
    // It is zero. AMD's compiler would move each value from an address that it knew to be shared into a scalar register.
    let own_zero = position >> 31u;
    if wanted < task.end {
        var index = 0u;
        // Several at a time, so that their loads overlap.
{% for count in [32 // rows, 1] %}
        for (; index + {{ count }}u <= CHUNKS; index += {{ count }}u) {
{% for c in range(count) %}
            let vector{{ c }} = at + {{ "position % 32u * CHUNKS + " if latent else "position % 32u + 32u * " }}(index + {{ c }}u);
            let halves{{ c }} = widen(vector{{ c }}, at, position, index + {{ c }}u, false);
{% endfor %}
{% for c in range(count) %}
{% for r in range(rows) %}
{% for half in range(2) %}
            {
                let query = queries[own_zero + 2u * ({{ r }}u * CHUNKS + index + {{ c }}u) + {{ half }}u];
{% for i in range(4) %}
                score{{ r }} += halves{{ c }}[{{ half }}][{{ i }}] * query[{{ i }}];
{% endfor %}
            }
{% endfor %}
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
    workgroupBarrier();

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
        let head = next_head;
        next_head = head_at(table, min(first + THREADS + thread, task.end - 1u), kv_head);
        score_position(task, head, first + thread, thread);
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

        if chunk < VALUE_CHUNKS {
{% for r in range(4) %}
            low{{ r }} *= fade[{{ r }}];
            high{{ r }} *= fade[{{ r }}];
{% endfor %}
            let seen_by_all = min(THREADS, max(ends.x, first) - first);
            var one = lane;
            for (; one + 7u * LANES < seen_by_all; one += 8u * LANES) {
{% for i in range(8) %}
                let values{{ i }} = values_of(value_rows[one + {{ i }}u * LANES], first + one + {{ i }}u * LANES, chunk);
{% endfor %}
{% for i in range(8) %}
                let shares{{ i }} = scores[own_scores + one + {{ i }}u * LANES];
{% for r in range(4) %}
                low{{ r }} += shares{{ i }}[{{ r }}] * values{{ i }}[0];
                high{{ r }} += shares{{ i }}[{{ r }}] * values{{ i }}[1];
{% endfor %}
{% endfor %}
            }
            // A share of zero would not keep a later token's NaN out of a prefix that others may reuse.
            let count = min(THREADS, task.end - first);
            for (; one < count; one += 4u * LANES) {
{% for i in range(4) %}
                let one{{ i }} = min(one + {{ i }}u * LANES, count - 1u);
                let values{{ i }} = values_of(value_rows[one{{ i }}], first + one{{ i }}, chunk);
{% endfor %}
{% for i in range(4) %}
                let shares{{ i }} = scores[own_scores + one{{ i }}];
{% for r in range(4) %}
                if one + {{ i }}u * LANES < count && first + one{{ i }} < ends[{{ r }}] {
                    low{{ r }} += shares{{ i }}[{{ r }}] * values{{ i }}[0];
                    high{{ r }} += shares{{ i }}[{{ r }}] * values{{ i }}[1];
                }
{% endfor %}
{% endfor %}
            }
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
