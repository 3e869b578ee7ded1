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
var<workgroup> run_sizes: array<f32, THREADS>;
var<workgroup> run_sums: array<f32, THREADS>;
{% endif %}

fn within_row(index: u32, values: vec4f) -> vec4f {
    return select(vec4f(), values, 4u * index + vec4u(0u, 1u, 2u, 3u) < vec4u(COLS));
}

// All threads call this together, with consecutive vectors of a row.
fn emit(row: u32, index: u32, given: vec4f) {
{% if clipped %}
    let values = within_row(index, clamp(given, vec4f({{ least }}), vec4f({{ most }})));
{% else %}
    let values = within_row(index, given);
{% endif %}
    let at = row * VECTORS + index;
{% if floats %}
    if index < VECTORS {
        input[at] = values;
    }
{% endif %}
{% if halves %}
    if index < VECTORS {
        let bounded = clamp(values, vec4f(-65504.0), vec4f(65504.0));
        // This is the order in which a run's weights come out of their bits most cheaply.
        let place = at / 8u * 8u + index % 4u * 2u + index / 4u % 2u;
        input_halves[place] = vec2u(pack2x16float(bounded.xz), pack2x16float(bounded.yw));
    }
{% endif %}
{% if packed %}
    let own = index % THREADS;
    let first = own / 8u * 8u;
    let sizes = abs(values);
    run_sizes[own] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    workgroupBarrier();
    var size = 0.0;
{% for i in range(8) %}
    size = max(size, run_sizes[first + {{ i }}u]);
{% endfor %}
    let scale = size / 127.0;
    let levels = round(values / max(scale, 1e-30));
    run_sums[own] = dot(levels, vec4f(1.0));
    workgroupBarrier();
    if index < VECTORS {
        input_codes[at] = pack4xI8(vec4i(levels));
        if own == first {
            input_scales[at / 8u] = vec2f(scale, scale * (0.0{% for i in range(8) %} + run_sums[first + {{ i }}u]{% endfor %}));
        }
    }
{% endif %}
}
