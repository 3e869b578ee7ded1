// Adds the previous block's output to a row of the residual stream, and makes its norm the input.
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
    var squares = 0.0;
    for (var index = thread; index < VECTORS; index += THREADS) {
        var values = x[token * VECTORS + index];
        for (var pair = token * args.pending; pair < (token + 1u) * args.pending; pair++) {
            let share = select(1.0, bitcast<f32>(routes[pair].y), args.routed != 0u);
            values += share * {{ residual_scale }} * delta[pair * VECTORS + index];
        }
        values = within_row(index, values);
        x[token * VECTORS + index] = values;
        squares += dot(values, values);
    }
{% if floats or packed %}
    let scale = inverseSqrt(total(squares) / f32(COLS) + {{ norm_epsilon }});
    for (var first = 0u; first < VECTORS; first += THREADS) {
        var values = vec4f();
        if first + thread < VECTORS {
            values = x[token * VECTORS + first + thread] * scale * weights[first + thread];
        }
        emit(row, first + thread, values);
    }
{% endif %}
}
