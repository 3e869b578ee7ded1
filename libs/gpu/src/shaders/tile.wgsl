// The scales of a tile in `matmul.wgsl`. Those of eight runs are unpacked at a time, each once, outside the inner loop.
{% include "product.wgsl" %}

const QUADS = {{ 4 * tile_panels }}u;
const SCALED_RUNS = 8u;

// A tile that reaches past the last panel repeats that one.
fn panel_of(job: Job, tile: u32, quad: u32) -> u32 {
    return job.first_panel + min((tile * QUADS + quad) / 4u, args.panels - 1u);
}

{% set parts = ["first"] + (["second"] if two_scales else []) + (["offset"] if has_offset else [])
    + (["further"] if ty == "q2_k" else []) if quantised else [] %}
const PART = SCALED_RUNS * QUADS;
// It has those parts of `Scales` that this type uses.
var<workgroup> tile_scales: array<vec4f, {{ [parts | length, 1] | max }}u * PART>;

// All threads call this together.
fn stage_scales(job: Job, tile: u32, first_run: u32, thread: u32) {
{% if quantised %}
    for (var index = thread; index < PART; index += THREADS) {
        let run = min(first_run + index / QUADS, RUNS - 1u);
        let scales = scales_of(panel_of(job, tile, index % QUADS), run, index % 4u);
{% for part in parts %}
        tile_scales[{{ loop.index0 }}u * PART + index] = scales.{{ part }};
{% endfor %}
    }
    workgroupBarrier();
{% endif %}
}

// `step` counts runs from the first that is staged.
fn staged_scales(step: u32, quad: u32) -> Scales {
    var scales = Scales();
{% for part in parts %}
    scales.{{ part }} = tile_scales[{{ loop.index0 }}u * PART + step * QUADS + quad];
{% endfor %}
{% if not two_scales %}
    scales.second = scales.first;
{% endif %}
    return scales;
}
