// Merges the spans of each head's attention, and makes the result the input.
{% include "heads.wgsl" %}
{% include "emit.wgsl" %}

const THREADS = 64u;

var<storage, read> partials: array<vec4f>;

// The four values of a head among which `col` is.
fn merged(token: Token, col: u32) -> vec4f {
    let head = min(col / HEAD, HEADS - 1u);
    var top = -1e30;
    var weight = 0.0;
    var sum = vec4f();
    for (var part = token.first_part; part < token.first_part + token.parts; part++) {
        let at = (part * HEADS + head) * PARTIAL;
        let span = partials[at + 2u * CHUNKS];
        let new_top = max(top, span.x);
        let shares = exp(max(vec2f(top, span.x) - new_top, vec2f(-100.0)));
        top = new_top;
        weight = weight * shares.x + span.y * shares.y;
        sum = sum * shares.x + partials[at + col % HEAD / 4u] * shares.y;
    }
    return sum / weight;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let token = token_of(id.y);
{% if head_size % 4 == 0 %}
    let values = merged(token, 4u * id.x);
{% else %}
    var values = vec4f();
    for (var col = 4u * id.x; col < 4u * id.x + 4u; col++) {
        values[col % 4u] = merged(token, col)[col % HEAD % 4u];
    }
{% endif %}
    emit(id.y, id.x, values);
}
