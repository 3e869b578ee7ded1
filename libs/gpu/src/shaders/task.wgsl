// What both kernels of attention share. A task is some query rows of one KV head over a span of positions. Row `r` of
// a chunk of the batch is head `r % GROUP` of its token `r / GROUP`.
{% include "rotate.wgsl" %}
{% include "cache.wgsl" %}

const GROUP = HEADS / KV_HEADS;
const ROWS = {{ rows }}u;
const MASKED = -1e30;

struct Args { kv_group: u32, kv_groups: u32, tasks: u32 }
var<immediate> args: Args;

var<storage, read_write> partials: array<vec4f>;

// `token` and `position` are the chunk's first. That token's result goes to `part`, and each next one's `parts` later.
struct Task { token: u32, position: u32, first_row: u32, rows: u32, sequence: u32, begin: u32, end: u32, part: u32, parts: u32, horizon: u32 }

fn task_of(index: u32) -> Task {
    let words = args.tasks + 10u * index;
    return Task({% for word in range(10) %}plan[words + {{ word }}u], {% endfor %});
}

fn after_own(task: Task, row: u32) -> u32 {
    return task.position + (task.first_row + row) / GROUP + 1u;
}

// The position after the last that a row sees, and the first.
fn end_of(task: Task, row: u32) -> u32 {
{% if is_around %}
    return min(after_own(task, row) + {{ window }}u - 1u, task.horizon);
{% else %}
    return max(after_own(task, row), task.horizon);
{% endif %}
}

fn start_of(task: Task, row: u32) -> u32 {
{% if window %}
    return max(after_own(task, row), {{ window }}u) - {{ window }}u;
{% else %}
    return 0u;
{% endif %}
}

// Four scaled values of a query. Rows past the task's last repeat that one.
fn query_of(task: Task, kv_head: u32, own_row: u32, dim: u32) -> vec4f {
    let row = task.first_row + min(own_row, task.rows - 1u);
    let token = task.token + row / GROUP;
    let column = (kv_head * GROUP + row % GROUP) * HEAD;
    var query = vec4f({% for i in range(4) %}rotated(token, column, dim + {{ i }}u), {% endfor %});
{% if scales_queries %}
    query *= token_input(token, {{ rope_table }}u + 2u * ROTATED);
{% endif %}
    return query * {{ attention_scale }};
}

fn partial_at(task: Task, kv_head: u32, row: u32) -> u32 {
    let part = task.part + (task.first_row + row) / GROUP * task.parts;
    return (part * HEADS + kv_head * GROUP + (task.first_row + row) % GROUP) * PARTIAL;
}

// A row without weight needs no sums.
fn put_weight(task: Task, kv_head: u32, row: u32, top: f32, weight: f32) {
    if row < task.rows {
        let total = weight{{ " * 1.25" if is_planted else "" }};
        partials[partial_at(task, kv_head, row) + 2u * VALUE_CHUNKS] = vec4f(top, total, 0.0, 0.0);
    }
}
