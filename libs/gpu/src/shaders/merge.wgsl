// Merges the spans of each head's attention, and makes the result the input. That of latent attention
// replaces the queries.
{% include "heads.wgsl" %}
{% include "emit.wgsl" %}

const THREADS = 64u;

// Where the plan has each token's first part, and how many it has.
struct Args { parts: u32 }
var<immediate> args: Args;

var<storage, read> partials: array<vec4f>;
{% if has_sinks %}
var<storage, read> sinks: array<f32>;
{% endif %}
{% if gated or latent %}
var<storage, read_write> hidden: array<vec4f>;
{% endif %}

// The four values of a head among which `col` is.
fn merged(token: u32, col: u32) -> vec4f {
    let head = min(col / VALUE, HEADS - 1u);
{% if has_sinks %}
    var top = sinks[head];
    var weight = 1.0;
{% else %}
    var top = -1e30;
    var weight = 0.0;
{% endif %}
    var sum = vec4f();
    var part = plan[args.parts + 2u * token];
    let end = part + plan[args.parts + 2u * token + 1u];
    // Eight at a time where there are many, so that their loads overlap.
{% for count in [8, 1] %}
    for (; part + {{ count }}u <= end; part += {{ count }}u) {
{% for i in range(count) %}
        {
            let at = ((part + {{ i }}u) * HEADS + head) * PARTIAL;
            let span = partials[at + 2u * VALUE_CHUNKS];
            let values = select(partials[at + col % VALUE / 4u], vec4f(), span.y == 0.0);
            let new_top = max(top, span.x);
            let shares = exp(max(vec2f(top, span.x) - new_top, vec2f(-100.0)));
            top = new_top;
            weight = weight * shares.x + span.y * shares.y;
            sum = sum * shares.x + values * shares.y;
        }
{% endfor %}
    }
{% endfor %}
    return sum / weight;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let token = id.y;
{% if value_size % 4 == 0 %}
    var values = merged(token, 4u * id.x);
{% else %}
    var values = vec4f();
    for (var col = 4u * id.x; col < 4u * id.x + 4u; col++) {
        values[col % 4u] = merged(token, col)[col % VALUE % 4u];
    }
{% endif %}
{% if gated %}
    let gates = hidden[(id.y * STRIDE + {{ gate_column }}u) / 4u + min(id.x, (COLS - 1u) / 4u)];
    values /= 1.0 + exp(min(-gates, vec4f(80.0)));
{% endif %}
{% if latent %}
    if 4u * id.x < COLS {
        hidden[id.y * STRIDE / 4u + id.x] = values;
    }
{% else %}
    emit(id.y, id.x, values);
{% endif %}
}
