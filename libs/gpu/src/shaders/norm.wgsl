// Adds the pending output to a row of the residual stream, and makes the row's norm the input.
// A centred norm is a LayerNorm, whose bias follows its weights in their buffer.
{% include "reduce.wgsl" %}
{% include "emit.wgsl" %}

// With `list`, rows are the tokens listed there in the plan. `pending` is the rows of `output` for each token.
struct Args { list: u32, pending: u32, routed: u32, residual_scale: f32, stream_scale: f32 }
var<immediate> args: Args;

var<storage, read_write> stream: array<vec4f>;
var<storage, read> output: array<vec4f>;
var<storage, read> plan: array<u32>;
var<storage, read> routes: array<vec2u>;
{% if normalised %}
var<storage, read> weights: array<vec4f>;
{% endif %}

{# A thread keeps its vectors in registers, and asks for all of them before it waits for any. #}
{% set own = range((cols + 4 * threads - 1) // (4 * threads)) %}
fn own_vector(i: u32) -> u32 {
    return min(thread + i * THREADS, VECTORS - 1u);
}

fn share_of(pair: u32) -> f32 {
    return select(1.0, bitcast<f32>(routes[pair].y), args.routed != 0u) * args.residual_scale;
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let row = ids.group.x;
    var token = row;
    if args.list != 0u {
        token = plan[args.list + row];
    }
{% for i in own %}
    var values{{ i }} = stream[token * VECTORS + own_vector({{ i }}u)];
{% if normalised %}
    let weights{{ i }} = weights[own_vector({{ i }}u)];
{% endif %}
{% endfor %}
    var pair = token * args.pending;
{% for count in [4, 1] %}
    for (; pair + {{ count }}u <= (token + 1u) * args.pending; pair += {{ count }}u) {
{% for later in range(count) %}
{% for i in own %}
        values{{ i }} += share_of(pair + {{ later }}u) * output[(pair + {{ later }}u) * VECTORS + own_vector({{ i }}u)];
{% endfor %}
{% endfor %}
    }
{% endfor %}
{% for i in own %}
    let index{{ i }} = thread + {{ i }}u * THREADS;
    values{{ i }} = within_row(index{{ i }}, values{{ i }} * args.stream_scale);
{% endfor %}
{% macro write_stream() %}
{% for i in own %}
    if index{{ i }} < VECTORS {
        stream[token * VECTORS + index{{ i }}] = values{{ i }};
    }
{% endfor %}
{% endmacro %}
{% if not replaces_stream %}
{{ write_stream() }}
{% endif %}
{% if floats or halves or packed or replaces_stream %}
{% if centred %}
    let mean = total(0.0{% for i in own %} + dot(values{{ i }}, vec4f(1.0)){% endfor %}) / f32(COLS);
{% for i in own %}
    values{{ i }} = within_row(index{{ i }}, values{{ i }} - mean);
{% endfor %}
{% endif %}
{% if normalised %}
    let squares = total(0.0{% for i in own %} + dot(values{{ i }}, values{{ i }}){% endfor %});
    let scale = inverseSqrt(squares / f32(COLS) + {{ norm_epsilon }});
{% for i in own %}
    values{{ i }} = values{{ i }} * scale * weights{{ i }}{{ " + weights[VECTORS + own_vector(" ~ i ~ "u)]" if centred else "" }};
{% endfor %}
{% endif %}
{% if replaces_stream %}
{{ write_stream() }}
{% endif %}
{% for i in own %}
    emit(row, index{{ i }}, values{{ i }});
{% endfor %}
{% endif %}
}
