// Adds a token's experts to the residual stream, with its shared expert and the norms in between.
{% include "reduce.wgsl" %}

const COLS = {{ cols }}u;
const STRIDE = (COLS + 31u) / 32u * 32u;
// The host has weighed and summed its experts already.
const USES = {{ 1 if is_summed else uses }}u;

var<storage, read_write> stream: array<f32>;
// The row of a token's first expert holds the sum meanwhile.
var<storage, read_write> output: array<f32>;
{% if not is_summed %}
var<storage, read> routes: array<vec2u>;
{% endif %}
{% if has_side %}
var<storage, read> side: array<f32>;
{% endif %}
{% if experts_epsilon %}
var<storage, read> experts_weights: array<f32>;
{% endif %}
{% if sum_epsilon %}
var<storage, read> sum_weights: array<f32>;
{% endif %}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let token = ids.group.x;
    let sums = token * USES * STRIDE;
    var squares = 0.0;
    for (var col = thread; col < COLS; col += THREADS) {
        var sum = 0.0;
        for (var pair = token * USES; pair < (token + 1u) * USES; pair++) {
            sum += {{ "" if is_summed else "bitcast<f32>(routes[pair].y) * " }}output[pair * STRIDE + col];
        }
        output[sums + col] = sum;
        squares += sum * sum;
    }
{% if experts_epsilon %}
    let experts_scale = inverseSqrt(total(squares) / f32(COLS) + {{ experts_epsilon }});
{% endif %}
    squares = 0.0;
    for (var col = thread; col < COLS; col += THREADS) {
        var sum = output[sums + col]{{ " * experts_scale * experts_weights[col]" if experts_epsilon else "" }};
{% if has_side %}
        sum += side[token * STRIDE + col];
{% endif %}
        output[sums + col] = sum;
        squares += sum * sum;
    }
{% if sum_epsilon %}
    let sum_scale = inverseSqrt(total(squares) / f32(COLS) + {{ sum_epsilon }});
{% endif %}
    for (var col = thread; col < COLS; col += THREADS) {
        let sum = output[sums + col]{{ " * sum_scale * sum_weights[col]" if sum_epsilon else "" }};
        let at = token * STRIDE + col;
        stream[at] = (stream[at] + {{ residual_scale }} * sum) * {{ stream_scale }};
    }
}
