// Replaces channels of `hidden` with their convolution over the latest tokens. A thread has one channel of a chunk.
{% include "state.wgsl" %}

const CHANNELS = {{ channels }}u;
const PIECE_VECTORS = {{ piece_vectors }}u;

var<storage, read_write> hidden: array<f32>;
var<storage, read> weights: array<f32>;
{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let channel = id.x;
    if channel >= CHANNELS {
        return;
    }
    let chunk = chunk_of(id.y, {{ tiles }}u + channel / 16u / PIECE_VECTORS);
    let first = channel / 16u % PIECE_VECTORS * {{ 16 * (taps - 1) }}u + channel % 16u;
{% for tap in range(taps) %}
    let weight{{ tap }} = weights[{{ tap }}u * CHANNELS + channel];
{% endfor %}
{% for tap in range(taps - 1) %}
    var input{{ tap }} = state_before(chunk, first + {{ 16 * tap }}u);
{% endfor %}
    for (var token = chunk.first_token; token < chunk.end_token; token++) {
        let at = token * {{ stride }}u + channel;
        let input{{ taps - 1 }} = hidden[at]{{ " * hidden[at + " ~ factor_column ~ "u]" if factor_column else "" }};
        var sum = {{ "bias[channel]" if biased else "0.0" }};
{% for tap in range(taps) %}
        sum += weight{{ tap }} * input{{ tap }};
{% endfor %}
{% for tap in range(taps - 1) %}
        input{{ tap }} = input{{ tap + 1 }};
{% endfor %}
        hidden[at] = sum{{ " / (1.0 + exp(min(-sum, 80.0)))" if activated else "" }};
    }
{% for tap in range(taps - 1) %}
    cache[chunk.after + first + {{ 16 * tap }}u] = input{{ tap }};
{% endfor %}
}
