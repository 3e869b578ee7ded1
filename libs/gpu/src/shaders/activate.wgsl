// Makes the activation of a row the input, times any factors: those of `up`, or the token's input for this layer.
{% include "emit.wgsl" %}

const THREADS = 128u;

var<storage, read> hidden: array<vec4f>;
{% if input_column is not none %}
var<storage, read> plan: array<f32>;
{% endif %}

// WGSL leaves overflow undefined, so exponents are bounded.
fn activated(x: vec4f) -> vec4f {
{% if activation == "Gelu" %}
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let series = t * (0.31938154 + t * (-0.35656378 + t * (1.7814779 + t * (-1.8212559 + t * 1.3302745))));
    return max(x, vec4f()) - abs(x) * 0.3989423 * exp(max(-0.5 * x * x, vec4f(-80.0))) * series;
{% elif activation == "GeluTanh" %}
    return x / (1.0 + exp(clamp(-x * (1.5957692 + 0.071354816 * x * x), vec4f(-80.0), vec4f(80.0))));
{% elif activation == "ClampedSwiglu" %}
    let gate = min(x, vec4f({{ limit }}));
    return gate / (1.0 + exp(min(-gate * {{ alpha }}, vec4f(80.0))));
{% elif activation == "Identity" %}
    return x;
{% else %}
    return x / (1.0 + exp(min(-x, vec4f(80.0))));
{% endif %}
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y * {{ stride // 4 }}u;
    let index = min(id.x, (COLS - 1u) / 4u);
    var values = activated(hidden[row + index]);
{% if up_column is not none %}
    let up = hidden[row + {{ up_column // 4 }}u + index];
{% if activation == "ClampedSwiglu" %}
    values *= clamp(up, -vec4f({{ limit }}), vec4f({{ limit }})) + 1.0;
{% else %}
    values *= up;
{% endif %}
{% endif %}
{% if input_column is not none %}
    for (var i = 0u; i < 4u; i++) {
        values[i] *= plan[id.y * {{ token_words + inputs_width }}u + {{ token_words + input_column }}u + min(4u * index + i, COLS - 1u)];
    }
{% endif %}
{% if weight_column is not none %}
    values /= 1.0 + exp(min(-hidden[row + {{ weight_column // 4 }}u].x, 80.0));
{% endif %}
    emit(id.y, id.x, values);
}
