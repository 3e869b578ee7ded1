// Makes silu(gate) * up the input.
{% include "emit.wgsl" %}

const THREADS = 128u;
const UP = (COLS + 15u) / 16u * 4u;

var<storage, read> wide: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = id.y * 2u * UP + min(id.x, UP - 1u);
    let gate = wide[at];
    // WGSL leaves overflow undefined.
    emit(id.y, id.x, gate / (1.0 + exp(min(-gate, vec4f(80.0)))) * wide[at + UP]);
}
