// Adds a token's experts to the residual stream, with its shared expert and the norms in between.
{% include "reduce.wgsl" %}

const COLS = {{ cols }}u;
const VECTORS = (COLS + 31u) / 32u * 8u;
{# The host has weighed and summed its experts already. #}
{% set pairs = 1 if is_summed else uses %}
{% set own = range((cols + 4 * threads - 1) // (4 * threads)) %}

var<storage, read_write> stream: array<vec4f>;
var<storage, read> output: array<vec4f>;
{% if not is_summed %}
var<storage, read> routes: array<vec2u>;
{% endif %}
{% if has_side %}
var<storage, read> side: array<vec4f>;
{% endif %}
{% if experts_epsilon %}
var<storage, read> experts_weights: array<vec4f>;
{% endif %}
{% if sum_epsilon %}
var<storage, read> sum_weights: array<vec4f>;
{% endif %}

fn within_row(index: u32, values: vec4f) -> vec4f {
    return select(vec4f(), values, 4u * index + vec4u(0u, 1u, 2u, 3u) < vec4u(COLS));
}

{% macro normalise(weights, epsilon) %}
    {
        let squares = total(0.0{% for i in own %} + dot(sum{{ i }}, sum{{ i }}){% endfor %});
        let scale = inverseSqrt(squares / f32(COLS) + {{ epsilon }});
{% for i in own %}
        sum{{ i }} *= scale * {{ weights }}[at{{ i }}];
{% endfor %}
    }
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let token = ids.group.x;
{% for i in own %}
    let index{{ i }} = thread + {{ i }}u * THREADS;
    let at{{ i }} = min(index{{ i }}, (COLS - 1u) / 4u);
    let before{{ i }} = stream[token * VECTORS + at{{ i }}];
    var sum{{ i }} = vec4f();
{% for rank in range(pairs) %}
    {
        let pair = token * {{ pairs }}u + {{ rank }}u;
        sum{{ i }} += {{ "" if is_summed else "bitcast<f32>(routes[pair].y) * " }}output[pair * VECTORS + at{{ i }}];
    }
{% endfor %}
    sum{{ i }} = within_row(index{{ i }}, sum{{ i }});
{% endfor %}
{% if experts_epsilon %}
{{ normalise("experts_weights", experts_epsilon) }}
{% endif %}
{% if has_side %}
{% for i in own %}
    sum{{ i }} += within_row(index{{ i }}, side[token * VECTORS + at{{ i }}]);
{% endfor %}
{% endif %}
{% if sum_epsilon %}
{{ normalise("sum_weights", sum_epsilon) }}
{% endif %}
{% for i in own %}
    if 4u * index{{ i }} < COLS {
        stream[token * VECTORS + index{{ i }}] = (before{{ i }} + {{ residual_scale }} * sum{{ i }}) * {{ stream_scale }};
    }
{% endfor %}
}
