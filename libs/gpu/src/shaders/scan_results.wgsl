// Gates and normalises a scan's results, and puts them in place of their gates. A workgroup has what is normalised
// together: one head after the delta rule, and the heads of one key head after Mamba-2.
{% include "reduce.wgsl" %}

const VALUE = {{ value_size }}u;
const PADDED = {{ 16 * tiles_per_head }}u;
const LEN = {{ 1 if delta else heads // key_heads }}u * VALUE;

var<storage, read_write> hidden: array<f32>;
var<storage, read> side: array<f32>;
var<storage, read> weights: array<f32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    let first = ids.group.x * LEN;
    let gates = ids.group.y * {{ stride }}u + {{ gate }}u;
    var squares = 0.0;
    for (var col = first + thread; col < first + LEN; col += THREADS) {
        let result = side[(ids.group.y * {{ heads }}u + col / VALUE) * PADDED + col % VALUE];
        let gate = hidden[gates + col];
        let gated = result * gate / (1.0 + exp(min(-gate, 80.0)));
        hidden[gates + col] = gated;
        squares += {{ "result * result" if delta else "gated * gated" }};
    }
    let scale = inverseSqrt(total(squares) / f32(LEN) + {{ norm_epsilon }});
    for (var col = first + thread; col < first + LEN; col += THREADS) {
        hidden[gates + col] *= scale * weights[{{ "col - first" if delta else "col" }}];
    }
}
