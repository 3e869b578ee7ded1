// Some query rows of one KV head over a span of positions, with an online softmax. Row `r` of a chunk of the batch
// is head `r % GROUP` of its token `r / GROUP`. Each round takes one position for each thread.
{% include "rotate.wgsl" %}
{% include "cache.wgsl" %}

const THREADS = 128u;
const GROUP = HEADS / KV_HEADS;
const ROWS = {{ rows }}u;
// Threads that share the softmax of a row.
const SHARERS = THREADS / ROWS;
// For the values, a thread takes one chunk of every `ROW_LANES`th row.
const CHUNK_LANES = {{ chunk_lanes }}u;
const ROW_LANES = THREADS / CHUNK_LANES;
{% set own_rows = (rows * chunk_lanes + 127) // 128 %}
const MASKED = -1e30;
// Odd, so that a column does not fall into one bank.
const SCORES = THREADS + 1u;

struct Args { kv_group: u32, kv_groups: u32, tasks: u32 }
var<immediate> args: Args;

var<storage, read> cache: array<vec4u>;
var<storage, read_write> partials: array<vec4f>;

var<workgroup> queries: array<vec4f, ROWS * 2u * CHUNKS>;
var<workgroup> scores: array<f32, ROWS * SCORES>;
var<workgroup> exchange: array<f32, THREADS>;
var<workgroup> fading: array<f32, ROWS>;
var<workgroup> value_rows: array<u32, THREADS>;

struct Task { token: u32, position: u32, first_row: u32, rows: u32, sequence: u32, begin: u32, end: u32, part: u32 }

fn widen(a: u32, b: u32) -> vec4f {
    return vec4f(unpack2x16float(a), unpack2x16float(b));
}

// The position after the last that a row sees, and the first.
fn end_of(task: Task, row: u32) -> u32 {
    return {{ "task.end" if bidirectional else "task.position + (task.first_row + row) / GROUP + 1u" }};
}

fn start_of(task: Task, row: u32) -> u32 {
{% if window %}
    return max(end_of(task, row), {{ window }}u) - {{ window }}u;
{% else %}
    return 0u;
{% endif %}
}

fn partial_at(task: Task, kv_head: u32, row: u32) -> u32 {
    let part = token_of(task.token + (task.first_row + row) / GROUP).first_part + task.part;
    return (part * HEADS + kv_head * GROUP + (task.first_row + row) % GROUP) * PARTIAL;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let words = args.tasks + 8u * group.x;
    let task = Task({% for word in range(8) %}plan[words + {{ word }}u], {% endfor %});
    let kv_head = group.y;
    let table = table_of(task.sequence);
    for (var index = thread; index < ROWS * 2u * CHUNKS; index += THREADS) {
        let row = task.first_row + min(index / (2u * CHUNKS), task.rows - 1u);
        let column = (kv_head * GROUP + row % GROUP) * HEAD;
        var query = vec4f();
        for (var i = 0u; i < 4u; i++) {
            query[i] = rotated(task.token + row / GROUP, column, index % (2u * CHUNKS) * 4u + i);
        }
{% if scales_queries %}
        query *= bitcast<f32>(plan[record_of(task.token + row / GROUP) + 4u + {{ rope_table }}u + 2u * ROTATED]);
{% endif %}
        queries[index] = query * {{ attention_scale }};
    }
    workgroupBarrier();

    let shared_row = thread / SHARERS;
    let chunk = thread % CHUNK_LANES;
    let lane = thread / CHUNK_LANES;
    var top = MASKED;
    var weight = 0.0;
{% for r in range(own_rows) %}
    let row{{ r }} = min(lane + {{ r }}u * ROW_LANES, ROWS - 1u);
    var low{{ r }} = vec4f();
    var high{{ r }} = vec4f();
{% endfor %}
    for (var first = max(task.begin, start_of(task, 0u)); first < task.end; first += THREADS) {
        // Positions past the end may hold anything, so they are never read.
        let position = min(first + thread, task.end - 1u);
        let at = head_at(table, position, kv_head);
        value_rows[thread] = at + KEY_VECTORS + position % 32u * CHUNKS;
{% for r in range(rows) %}
        var score{{ r }} = 0.0;
{% endfor %}
        if first + thread < task.end {
            for (var index = 0u; index < CHUNKS; index++) {
                let keys = cache[at + {{ "position % 32u * CHUNKS + index" if latent else "32u * index + position % 32u" }}];
                let low = widen(keys.x, keys.y);
                let high = widen(keys.z, keys.w);
{% for r in range(rows) %}
                score{{ r }} += dot(low, queries[2u * ({{ r }}u * CHUNKS + index)])
                    + dot(high, queries[2u * ({{ r }}u * CHUNKS + index) + 1u]);
{% endfor %}
            }
        }
{% for r in range(rows) %}
        scores[{{ r }}u * SCORES + thread] = select(
            MASKED, score{{ r }},
            first + thread >= start_of(task, {{ r }}u) && first + thread < min(task.end, end_of(task, {{ r }}u)),
        );
{% endfor %}
        workgroupBarrier();

        let own_scores = shared_row * SCORES + thread % SHARERS;
        var new_top = top;
        for (var i = 0u; i < ROWS; i++) {
            new_top = max(new_top, scores[own_scores + i * SHARERS]);
        }
        exchange[thread] = new_top;
        workgroupBarrier();
        for (var i = 0u; i < SHARERS; i++) {
            new_top = max(new_top, exchange[shared_row * SHARERS + i]);
        }
        let fade = exp(max(top - new_top, -100.0));
        top = new_top;
        weight *= fade;
        for (var i = 0u; i < ROWS; i++) {
            let score = scores[own_scores + i * SHARERS];
            let share = select(exp(max(score - top, -100.0)), 0.0, score == MASKED);
            scores[own_scores + i * SHARERS] = share;
            weight += share;
        }
        if thread % SHARERS == 0u {
            fading[shared_row] = fade;
        }
        workgroupBarrier();

        if chunk < VALUE_CHUNKS && lane < task.rows {
{% for r in range(own_rows) %}
            low{{ r }} *= fading[row{{ r }}];
            high{{ r }} *= fading[row{{ r }}];
{% endfor %}
            let count = min(THREADS, task.end - first);
            let seen_by_all = min(count, max(end_of(task, 0u), first) - first) / 4u * 4u;
            for (var four = 0u; four < seen_by_all; four += 4u) {
{% for i in range(4) %}
                {
                    let values = cache[value_rows[four + {{ i }}u] + chunk];
{% for r in range(own_rows) %}
                    let share{{ r }} = scores[row{{ r }} * SCORES + four + {{ i }}u];
                    low{{ r }} += share{{ r }} * widen(values.x, values.y);
                    high{{ r }} += share{{ r }} * widen(values.z, values.w);
{% endfor %}
                }
{% endfor %}
            }
            // A share of zero would not keep a later token's NaN out of a prefix that others may reuse.
            for (var one = seen_by_all; one < count; one++) {
                let values = cache[value_rows[one] + chunk];
{% for r in range(own_rows) %}
                if first + one < end_of(task, row{{ r }}) {
                    let share = scores[row{{ r }} * SCORES + one];
                    low{{ r }} += share * widen(values.x, values.y);
                    high{{ r }} += share * widen(values.z, values.w);
                }
{% endfor %}
            }
        }
        workgroupBarrier();
    }

    exchange[thread] = weight;
    workgroupBarrier();
    if thread % SHARERS == 0u && shared_row < task.rows {
        var sum = 0.0;
        for (var i = 0u; i < SHARERS; i++) {
            sum += exchange[thread + i];
        }
        partials[partial_at(task, kv_head, shared_row) + 2u * VALUE_CHUNKS] = vec4f(top, sum, 0.0, 0.0);
    }
{% for r in range(own_rows) %}
    if chunk < VALUE_CHUNKS && lane + {{ r }}u * ROW_LANES < task.rows {
        let at = partial_at(task, kv_head, row{{ r }}) + 2u * chunk;
        partials[at] = low{{ r }};
        partials[at + 1u] = high{{ r }};
    }
{% endfor %}
}
