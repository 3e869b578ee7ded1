// Writes activations as the next product reads them: as floats, as f16, and as bytes with a scale for each run.

const COLS = {{ cols }}u;
const VECTORS = (COLS + 31u) / 32u * 8u;

{% if floats %}
var<storage, read_write> input: array<vec4f>;
{% endif %}
{% if halves %}
var<storage, read_write> input_halves: array<vec2u>;
{% endif %}
{% if packed %}
var<storage, read_write> input_codes: array<u32>;
var<storage, read_write> input_scales: array<vec2f>;
var<workgroup> staged: array<vec4f, THREADS>;
{% endif %}

fn within_row(index: u32, values: vec4f) -> vec4f {
    return select(vec4f(), values, 4u * index + vec4u(0u, 1u, 2u, 3u) < vec4u(COLS));
}

// All threads call this together, with consecutive vectors of a row.
fn emit(row: u32, index: u32, given: vec4f) {
    let values = within_row(index, given);
    let at = row * VECTORS + index;
{% if floats %}
    if index < VECTORS {
        input[at] = values;
    }
{% endif %}
{% if halves %}
    if index < VECTORS {
        let bounded = clamp(values, vec4f(-65504.0), vec4f(65504.0));
        input_halves[at] = vec2u(pack2x16float(bounded.xy), pack2x16float(bounded.zw));
    }
{% endif %}
{% if packed %}
    workgroupBarrier();
    staged[index % THREADS] = values;
    workgroupBarrier();
    if index < VECTORS {
        let first = index % THREADS / 8u * 8u;
        var sizes = vec4f();
        for (var i = 0u; i < 8u; i++) {
            sizes = max(sizes, abs(staged[first + i]));
        }
        let scale = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)) / 127.0;
        let inverse = 1.0 / max(scale, 1e-30);
        input_codes[at] = pack4xI8(vec4i(round(values * inverse)));
        if index % 8u == 0u {
            var sums = vec4f();
            for (var i = 0u; i < 8u; i++) {
                sums += round(staged[first + i] * inverse);
            }
            input_scales[at / 8u] = vec2f(scale, scale * dot(sums, vec4f(1.0)));
        }
    }
{% endif %}
}
