// Adds the previous block's output to a row of the residual stream, and makes its norm the input.
// An encoder's norm is centred, has a bias after its weights, and replaces the row.
{% include "reduce.wgsl" %}
{% include "emit.wgsl" %}

// With `list`, rows are the tokens listed there in the plan. `pending` is the rows of `delta` for each token.
struct Args { list: u32, pending: u32, routed: u32 }
var<immediate> args: Args;

var<storage, read_write> x: array<vec4f>;
var<storage, read> delta: array<vec4f>;
var<storage, read> plan: array<u32>;
var<storage, read> routes: array<vec2u>;
{% if floats or packed %}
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
        var values = x[token * VECTORS + index];
        for (var pair = token * args.pending; pair < (token + 1u) * args.pending; pair++) {
            let share = select(1.0, bitcast<f32>(routes[pair].y), args.routed != 0u);
            values += share * {{ residual_scale }} * delta[pair * VECTORS + index];
        }
        values = within_row(index, values);
        x[token * VECTORS + index] = values;
        sum += dot(values, vec4f(1.0));
        squares += dot(values, values);
    }
{% if floats or packed %}
{% if encoder %}
    let mean = total(sum) / f32(COLS);
    squares = 0.0;
    for (var index = thread; index < VECTORS; index += THREADS) {
        let values = within_row(index, x[token * VECTORS + index] - mean);
        x[token * VECTORS + index] = values;
        squares += dot(values, values);
    }
{% endif %}
    let scale = inverseSqrt(total(squares) / f32(COLS) + {{ norm_epsilon }});
    for (var first = 0u; first < VECTORS; first += THREADS) {
        var values = vec4f();
        if first + thread < VECTORS {
            values = x[token * VECTORS + first + thread] * scale * weights[first + thread];
{% if encoder %}
            values += weights[VECTORS + first + thread];
            x[token * VECTORS + first + thread] = values;
{% endif %}
        }
        emit(row, first + thread, values);
    }
{% endif %}
}
