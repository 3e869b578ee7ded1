// Four panels times a tile of tokens, through workgroup memory. A thread sums one quad for every eighth token.
{% if variant == "f16" %}
enable f16;
{% endif %}
{% include "tile.wgsl" %}

const THREADS = 128u;
// Threads that load one token together.
{% set loaders = 128 // tokens %}
const LOADERS = {{ loaders }}u;
{% set own_tokens = range(tokens // 8) %}

{% if variant == "int8" %}
// Runs in one tile.
const DEPTH = 2u;
var<workgroup> tile_codes: array<vec4u, DEPTH * 8u * QUADS>;
var<workgroup> token_codes: array<vec4u, DEPTH * 2u * TOKENS>;
var<workgroup> token_scales: array<vec2f, DEPTH * TOKENS>;
{% else %}
alias Four = vec4<{{ "f16" if variant == "f16" else "f32" }}>;
var<workgroup> tile: array<Four, 32u * QUADS>;
var<workgroup> token_tile: array<Four, 8u * TOKENS>;

fn input_word(run: u32, word: u32) -> Four {
{% if variant == "f16" %}
    return input_halves[8u * run + word % 4u * 2u + word / 4u].xzyw;
{% else %}
    return input[8u * run + word];
{% endif %}
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(args.first_job + group.y);
    if job.count == 0u {
        return;
    }
    let quad = thread % QUADS;
    let lane = thread / QUADS;
    let panel = panel_of(job, group.x, quad);
    let token = thread / LOADERS;
    let loader = thread % LOADERS;
    let start = first_input_run(job, token);
{% for t in own_tokens %}
    var sum{{ t }} = vec4f();
{% endfor %}

    let end = first_run_of(group.z + 1u);
    for (var first = first_run_of(group.z); first < end; first += SCALED_RUNS) {
        stage_scales(job, group.x, first, thread);
        let steps = min(SCALED_RUNS, end - first);
{% if variant == "int8" %}
        for (var pair = 0u; pair < steps; pair += DEPTH) {
{% for step in range(2) %}
            tile_codes[{{ step }}u * THREADS + thread] = codes_of(panel, min(first + pair + {{ step }}u, RUNS - 1u), quad % 4u, lane);
{% endfor %}
{% for first_piece in range(0, 4, loaders) %}
            {
                let piece = {{ first_piece }}u + loader;
                let run = start + min(first + pair + piece / 2u, RUNS - 1u);
                token_codes[piece * TOKENS + token] = input_codes[2u * run + piece % 2u];
                if piece % 2u == 0u {
                    token_scales[piece / 2u * TOKENS + token] = input_scales[run];
                }
            }
{% endfor %}
            workgroupBarrier();
            for (var step = 0u; step < min(DEPTH, steps - pair); step++) {
                let scales = staged_scales(pair + step, quad);
                let codes = array({% for word in range(8) %}tile_codes[(step * 8u + {{ word }}u) * QUADS + quad], {% endfor %});
                let at = 2u * step * TOKENS + lane;
{% for t in own_tokens %}
                sum{{ t }} += run_product(
                    codes, scales, token_codes[at + {{ 8 * t }}u], token_codes[at + TOKENS + {{ 8 * t }}u],
                    token_scales[step * TOKENS + lane + {{ 8 * t }}u],
                );
{% endfor %}
            }
            workgroupBarrier();
        }
{% else %}
        for (var step = 0u; step < steps; step++) {
            let columns = columns_of(panel, first + step, quad % 4u, lane, staged_scales(step, quad));
{% for i in range(4) %}
            tile[(4u * lane + {{ i }}u) * QUADS + quad] = Four(columns[{{ i }}]);
{% endfor %}
{% for word in range(0, 8, loaders) %}
            token_tile[({{ word }}u + loader) * TOKENS + token] = input_word(start + first + step, {{ word }}u + loader);
{% endfor %}
            workgroupBarrier();
            for (var word = 0u; word < 8u; word++) {
                let at = 4u * word * QUADS + quad;
                let columns = mat4x4(tile[at], tile[at + QUADS], tile[at + 2u * QUADS], tile[at + 3u * QUADS]);
                // Only four products at a time are summed in f16.
{% for t in own_tokens %}
                sum{{ t }} += vec4f(columns * token_tile[word * TOKENS + lane + {{ 8 * t }}u]);
{% endfor %}
            }
            workgroupBarrier();
        }
{% endif %}
    }

    if group.x * QUADS + quad < 4u * args.panels {
{% for t in own_tokens %}
        if lane + {{ 8 * t }}u < job.count {
            put(job, group.z, lane + {{ 8 * t }}u, group.x * QUADS + quad, sum{{ t }});
        }
{% endfor %}
    }
}
