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
    let offset = {{ "bias[channel]" if biased else "0.0" }};
    var token = chunk.first_token;
    // Several at a time, since no load starts before the store above it.
{% for count in [16, 1] %}
    for (; token + {{ count }}u <= chunk.end_token; token += {{ count }}u) {
{% for t in range(count) %}
        let at{{ t }} = (token + {{ t }}u) * {{ stride }}u + channel;
        let input{{ taps - 1 + t }} = hidden[at{{ t }}]{{ " * hidden[at" ~ t ~ " + " ~ factor_column ~ "u]" if factor_column else "" }};
{% endfor %}
{% for t in range(count) %}
        let sum{{ t }} = offset{% for tap in range(taps) %} + weight{{ tap }} * input{{ t + tap }}{% endfor %};
        hidden[at{{ t }}] = sum{{ t }}{{ " / (1.0 + exp(min(-sum" ~ t ~ ", 80.0)))" if activated else "" }};
{% endfor %}
{% for tap in range(taps - 1) %}
        input{{ tap }} = input{{ tap + count }};
{% endfor %}
    }
{% endfor %}
{% for tap in range(taps - 1) %}
    cache[chunk.after + first + {{ 16 * tap }}u] = input{{ tap }};
{% endfor %}
}
