// Adds a bias to some of a row's results, and normalises them. A workgroup takes `LEN` of them.
{% include "reduce.wgsl" %}

const LEN = {{ len }}u;

struct Args { column: u32, stride: u32 }
var<immediate> args: Args;

var<storage, read_write> values: array<f32>;
{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}
{% if weighed %}
var<storage, read> weights: array<f32>;
{% endif %}
{% if routed %}
var<storage, read> routes: array<vec2u>;
{% endif %}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let first = ids.group.x * LEN;
    let at = ids.group.y * args.stride + args.column + first;
    var squares = 0.0;
    for (var index = thread; index < LEN; index += THREADS) {
{% if biased %}
        values[at + index] += bias[{{ "routes[ids.group.y].x * LEN" if routed else "first" }} + index];
{% endif %}
{% if clipped %}
        values[at + index] = clamp(values[at + index], {{ least }}, {{ most }});
{% endif %}
        squares += values[at + index] * values[at + index];
    }
{% if normalised %}
    let scale = inverseSqrt(total(squares) / f32(LEN) + {{ norm_epsilon }});
    for (var index = thread; index < LEN; index += THREADS) {
        values[at + index] *= scale{{ " * weights[index]" if weighed else "" }};
    }
{% endif %}
}
