// Makes activated(gate) * up the input, or activated(up) where there is no gate.
{% include "emit.wgsl" %}

const THREADS = 128u;
const UP = (COLS + 15u) / 16u * 4u;

var<storage, read> hidden: array<vec4f>;

// WGSL leaves overflow undefined, so exponents are bounded.
fn activated(x: vec4f) -> vec4f {
{% if activation == "Gelu" %}
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let series = t * (0.31938154 + t * (-0.35656378 + t * (1.7814779 + t * (-1.8212559 + t * 1.3302745))));
    return max(x, vec4f()) - abs(x) * 0.3989423 * exp(max(-0.5 * x * x, vec4f(-80.0))) * series;
{% elif activation == "GeluTanh" %}
    return x / (1.0 + exp(clamp(-x * (1.5957692 + 0.071354816 * x * x), vec4f(-80.0), vec4f(80.0))));
{% else %}
    return x / (1.0 + exp(min(-x, vec4f(80.0))));
{% endif %}
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = id.y * {{ 2 if gated else 1 }}u * UP + min(id.x, UP - 1u);
    emit(id.y, id.x, activated(hidden[at]){{ " * hidden[at + UP]" if gated else "" }});
}
