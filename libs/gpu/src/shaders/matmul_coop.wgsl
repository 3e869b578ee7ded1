// Eight fragments of rows times a tile of tokens, with cooperative matrices of f16 that are summed in f32.
{% include "coop.wgsl" %}
{% include "tile.wgsl" %}

{% set threads = 4 * most_subgroup %}
{% set token_teams = 2 if tokens > 32 else 1 %}
{% set row_fragments = 2 * token_teams %}
{% set token_fragments = tokens // coop_side // token_teams %}
const TOKEN_TEAMS = {{ token_teams }}u;
const TILE_ROWS = 4u * QUADS;
// A run of one row or token is eight entries. Two more keep neighbours out of each other's banks.
const PITCH = 10u;
// The vectors of two fragments' results for one token.
const RESULTS = SIDE / 2u;

// The rows, and then the tokens.
var<workgroup> tile: array<Four, (TILE_ROWS + TOKENS) * PITCH>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) team: u32) {
    let job = job_of(args.first_job + group.y);
    if job.count == 0u {
        return;
    }
    let own_row = team % 4u / TOKEN_TEAMS * {{ row_fragments }}u * SIDE;
    let own_token = team % TOKEN_TEAMS * {{ token_fragments }}u * SIDE;
    // Four threads load a run of a token.
{% for index in range(0, 4 * tokens, threads) %}
    let source{{ index }} = 8u * first_input_run(job, ({{ index }}u + thread) / 4u) + thread % 4u * 2u;
{% endfor %}
{% for i in range(row_fragments * token_fragments) %}
    var sum{{ i }} = Sum();
{% endfor %}

    let end = first_run_of(group.z + 1u);
    for (var first = first_run_of(group.z); first < end; first += SCALED_RUNS) {
        stage_scales(job, group.x, first, thread);
        for (var run = first; run < min(first + SCALED_RUNS, end); run++) {
{% for index in range(0, 32 * tile_panels, threads) %}
            if {{ "true" if threads <= 32 * tile_panels else "thread < 8u * QUADS" }} {
                let quad = ({{ index }}u + thread) / 32u * 4u + thread % 4u;
                let word = thread / 4u % 8u;
                let scales = staged_scales(run - first, quad);
                let rows = transpose(columns_of(panel_of(job, group.x, quad), run, thread % 4u, word, scales));
{% for row in range(4) %}
                tile[(4u * quad + {{ row }}u) * PITCH + word] = Four(rows[{{ row }}]);
{% endfor %}
            }
{% endfor %}
{% for index in range(0, 4 * tokens, threads) %}
            if {{ "true" if threads <= 4 * tokens else "thread < 4u * TOKENS" }} {
                let at = (TILE_ROWS + ({{ index }}u + thread) / 4u) * PITCH + thread % 4u * 2u;
                tile[at] = input_halves[source{{ index }} + 8u * run];
                tile[at + 1u] = input_halves[source{{ index }} + 8u * run + 1u];
            }
{% endfor %}
            workgroupBarrier();
            for (var word = 0u; word < 8u; word += SIDE / 4u) {
{% for r in range(row_fragments) %}
                let rows{{ r }} = coopLoadT<Left>(&tile[(own_row + {{ r }}u * SIDE) * PITCH + word], PITCH);
{% endfor %}
{% for t in range(token_fragments) %}
                let tokens{{ t }} = coopLoad<Right>(&tile[(TILE_ROWS + own_token + {{ t }}u * SIDE) * PITCH + word], PITCH);
{% for r in range(row_fragments) %}
                sum{{ t * row_fragments + r }} = coopMultiplyAdd(rows{{ r }}, tokens{{ t }}, sum{{ t * row_fragments + r }});
{% endfor %}
{% endfor %}
            }
            workgroupBarrier();
        }
    }

    // A fragment cannot be stored in part, nor to the scattered rows of an expert.
{% for t in range(token_fragments) %}
{% for r in range(0, row_fragments, 2) %}
    coopStore(sum{{ t * row_fragments + r }}, &tile_scales[team % 4u * SIDE * RESULTS], RESULTS);
    coopStore(sum{{ t * row_fragments + r + 1 }}, &tile_scales[team % 4u * SIDE * RESULTS + SIDE / 4u], RESULTS);
    put_results(job, group, {{ r }}u, {{ t }}u, thread);
{% endfor %}
{% endfor %}
}

// Writes the two fragments that each team has stored. All threads call this together.
fn put_results(job: Job, group: vec3u, row_fragment: u32, token_fragment: u32, thread: u32) {
    workgroupBarrier();
    for (var index = thread; index < 4u * SIDE * RESULTS; index += THREADS) {
        let team = index / RESULTS / SIDE;
        let token = (team % TOKEN_TEAMS * {{ token_fragments }}u + token_fragment) * SIDE + index / RESULTS % SIDE;
        let quad = group.x * QUADS + (team / TOKEN_TEAMS * {{ row_fragments }}u + row_fragment) * SIDE / 4u + index % RESULTS;
        if token < job.count && quad < 4u * args.panels {
            put(job, group.z, token, quad, tile_scales[index]);
        }
    }
    workgroupBarrier();
}
