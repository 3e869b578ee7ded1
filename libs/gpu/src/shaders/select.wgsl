// Makes some heads of `hidden` the input: a row for each token, or if `apart` a row for each of its heads.
{% include "emit.wgsl" %}

const THREADS = 64u;
const LEN = {{ len }}u;
const STEP = {{ step }}u;
const ROW_WORKGROUPS = (VECTORS + THREADS - 1u) / THREADS;

var<storage, read_write> hidden: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.x / ROW_WORKGROUPS;
    let index = group.x % ROW_WORKGROUPS * THREADS + thread;
    let row = group.y * {{ stride }}u;
    let source = row + {{ column }}u + head * STEP;
    var values = vec4f();
    for (var i = 0u; i < 4u; i++) {
        let col = min(4u * index + i, COLS - 1u);
        values[i] = hidden[source + col / LEN * STEP + col % LEN];
    }
    emit({{ "group.y * " ~ count ~ "u + head" if apart else "group.y" }}, index, values);
{% if apart and carried %}
    // What follows a head goes to follow its results.
    for (var at = index; at < {{ carried_room }}u; at += ROW_WORKGROUPS * THREADS) {
        let value = hidden[source + LEN + min(at, {{ carried - 1 }}u)];
        hidden[row + {{ carried_column }}u + head * {{ carried_step }}u + at] = select(0.0, value, at < {{ carried }}u);
    }
{% endif %}
}
