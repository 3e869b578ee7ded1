// Works out what all tiles of a scan's head need of a token. A workgroup has one key head, and its share of the heads.
{% include "reduce.wgsl" %}

const KEY = {{ key_size }}u;
const OWN_HEADS = {{ heads // key_heads }}u;

var<storage, read_write> hidden: array<f32>;
var<storage, read> rates: array<f32>;

// Far from zero, the formula would overflow or round away.
fn softplus(x: f32) -> f32 {
    let power = exp(clamp(x, -80.0, 20.0));
    return select(select(log(1.0 + power), power, x < -8.0), x, x > 20.0);
}

fn scale_to_length(first: u32, length: f32) {
    var squares = 0.0;
    for (var dim = thread; dim < KEY; dim += THREADS) {
        squares += hidden[first + dim] * hidden[first + dim];
    }
    let scale = length * inverseSqrt(total(squares) + {{ length_epsilon }});
    for (var dim = thread; dim < KEY; dim += THREADS) {
        hidden[first + dim] *= scale;
    }
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let row = ids.group.y * {{ stride }}u;
    for (var own = thread; own < OWN_HEADS; own += THREADS) {
        let head = ids.group.x * OWN_HEADS + own;
        let step = softplus(hidden[row + {{ steps }}u + head]);
        hidden[row + {{ steps }}u + head] = exp(max(rates[head] * step, {{ least_exponent }}));
        let strength = row + {{ strengths }}u + head;
        hidden[strength] = {{ "1.0 / (1.0 + exp(min(-hidden[strength], 80.0)))" if delta else "step" }};
    }
{% if delta %}
    scale_to_length(row + {{ queries }}u + ids.group.x * KEY, inverseSqrt(f32(KEY)));
    scale_to_length(row + {{ keys }}u + ids.group.x * KEY, 1.0);
{% endif %}
}
