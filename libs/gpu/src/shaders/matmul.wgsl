// Four panels times 64 tokens, through tiles in workgroup memory. A thread sums one quad for eight tokens.
{% if halves %}
enable f16;
{% endif %}
{% include "product.wgsl" %}

const THREADS = 128u;
const QUADS = 16u;

{% if packed %}
// Runs in one tile.
const DEPTH = 2u;
var<workgroup> tile_codes: array<vec4u, DEPTH * 8u * QUADS>;
var<workgroup> tile_scales: array<Scales, DEPTH * QUADS>;
var<workgroup> token_codes: array<vec4u, DEPTH * 2u * TOKENS>;
var<workgroup> token_scales: array<vec2f, DEPTH * TOKENS>;
{% else %}
alias Four = vec4<{{ "f16" if halves else "f32" }}>;
var<workgroup> tile: array<Four, 32u * QUADS>;
var<workgroup> token_tile: array<Four, 8u * TOKENS>;
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group.y);
    if job.count == 0u {
        return;
    }
    let quad = thread % QUADS;
    let lane = thread / QUADS;
    let own_panel = group.x * 4u + quad / 4u;
    let panel = job.first_panel + min(own_panel, args.panels - 1u);
    // Two threads load each token.
    let token = thread / 2u;
    let side = thread % 2u;
    let start = first_input_run(job, token);
{% for t in range(8) %}
    var sum{{ t }} = vec4f();
{% endfor %}

{% if packed %}
    for (var first = 0u; first < RUNS; first += DEPTH) {
{% for step in range(2) %}
        {
            let run = min(first + {{ step }}u, RUNS - 1u);
            tile_codes[{{ step }}u * THREADS + thread] = codes_of(panel, run, quad % 4u, lane);
            token_codes[({{ 2 * step }}u + side) * TOKENS + token] = input_codes[2u * (start + run) + side];
        }
{% endfor %}
        if lane < DEPTH {
            tile_scales[thread] = scales_of(panel, min(first + lane, RUNS - 1u), quad % 4u);
        }
        token_scales[side * TOKENS + token] = input_scales[start + min(first + side, RUNS - 1u)];
        workgroupBarrier();
        for (var step = 0u; step < min(DEPTH, RUNS - first); step++) {
            let scales = tile_scales[step * QUADS + quad];
            let codes = array({% for word in range(8) %}tile_codes[(step * 8u + {{ word }}u) * QUADS + quad], {% endfor %});
            let at = 2u * step * TOKENS + lane;
{% for t in range(8) %}
            sum{{ t }} += run_product(
                codes, scales, token_codes[at + {{ 8 * t }}u], token_codes[at + TOKENS + {{ 8 * t }}u],
                token_scales[step * TOKENS + lane + {{ 8 * t }}u],
            );
{% endfor %}
        }
        workgroupBarrier();
    }
{% else %}
    for (var run = 0u; run < RUNS; run++) {
        let columns = columns_of(panel, run, quad % 4u, lane, scales_of(panel, run, quad % 4u));
{% for i in range(4) %}
        tile[(4u * lane + {{ i }}u) * QUADS + quad] = Four(columns[{{ i }}]);
        {
            let values = input[(start + run) * 8u + 4u * side + {{ i }}u];
            token_tile[(4u * side + {{ i }}u) * TOKENS + token] =
                Four({{ "clamp(values, vec4f(-65504.0), vec4f(65504.0))" if halves else "values" }});
        }
{% endfor %}
        workgroupBarrier();
        for (var word = 0u; word < 8u; word++) {
            let at = 4u * word * QUADS + quad;
            let columns = mat4x4(tile[at], tile[at + QUADS], tile[at + 2u * QUADS], tile[at + 3u * QUADS]);
            // Only four products at a time are summed in f16.
{% for t in range(8) %}
            sum{{ t }} += vec4f(columns * token_tile[word * TOKENS + lane + {{ 8 * t }}u]);
{% endfor %}
        }
        workgroupBarrier();
    }
{% endif %}

    if own_panel < args.panels {
{% for t in range(8) %}
        if lane + {{ 8 * t }}u < job.count {
            out[output_at(job, lane + {{ 8 * t }}u) + group.x * QUADS + quad] = sum{{ t }};
        }
{% endfor %}
    }
}
