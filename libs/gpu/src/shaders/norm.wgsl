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

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let row = ids.group.x;
    var token = row;
    if args.list != 0u {
        token = plan[args.list + row];
    }
    var sum = 0.0;
    var squares = 0.0;
    for (var index = thread; index < VECTORS; index += THREADS) {
        var values = stream[token * VECTORS + index];
        for (var pair = token * args.pending; pair < (token + 1u) * args.pending; pair++) {
            let share = select(1.0, bitcast<f32>(routes[pair].y), args.routed != 0u);
            values += share * args.residual_scale * output[pair * VECTORS + index];
        }
        values = within_row(index, values * args.stream_scale);
        stream[token * VECTORS + index] = values;
        sum += dot(values, vec4f(1.0));
        squares += dot(values, values);
    }
{% if floats or halves or packed or replaces_stream %}
{% if centred %}
    let mean = total(sum) / f32(COLS);
    squares = 0.0;
    for (var index = thread; index < VECTORS; index += THREADS) {
        let values = within_row(index, stream[token * VECTORS + index] - mean);
        squares += dot(values, values);
    }
{% endif %}
{% if normalised %}
    let scale = inverseSqrt(total(squares) / f32(COLS) + {{ norm_epsilon }});
{% endif %}
    for (var first = 0u; first < VECTORS; first += THREADS) {
        let index = first + thread;
        var values = vec4f();
        if index < VECTORS {
            values = stream[token * VECTORS + index];
{% if centred %}
            values = (values - mean) * scale * weights[index] + weights[VECTORS + index];
{% elif normalised %}
            values = values * scale * weights[index];
{% endif %}
{% if replaces_stream %}
            stream[token * VECTORS + index] = values;
{% endif %}
        }
        emit(row, index, values);
    }
{% endif %}
}
