// A tile of rows times a tile of tokens, with cooperative matrices of f16 that are summed in f32.
//
// It goes along the rows in sweeps of eight runs, and each sweep in stages of `DEPTH` runs. A load from memory takes
// about a microsecond, so all weights of the next sweep are asked for at once, before this one's last stage is multiplied.
{% set teams = row_teams * token_teams %}
{% set depth = 2 %}
{% include "coop.wgsl" %}
{% include "product.wgsl" %}

{% set threads = teams * most_subgroup %}
{% set row_fragments = 16 * tile_panels // coop_side // row_teams %}
{% set token_fragments = tokens // coop_side // token_teams %}
{# A piece is two words of a quad, or of a token. These are the first of each that a thread loads. #}
{% set weight_pieces = range(0, 16 * tile_panels * depth, threads) %}
{% set token_pieces = range(0, 4 * tokens * depth, threads) %}
{% set scale_pieces = range(0, 32 * tile_panels, threads) if quantised else [] %}
{% set stages = 8 // depth %}
{# A narrow tile has registers for a whole sweep of its tokens too. #}
{% set token_stages = stages if token_pieces | length * stages <= 8 else 1 %}
{% set scale_sets = 2 if two_scales else 1 %}
{% set together = 2 if row_fragments > 1 and teams <= 4 else 1 %}
const TOKEN_TEAMS = {{ token_teams }}u;
const QUADS = {{ 4 * tile_panels }}u;
const TILE_ROWS = 4u * QUADS;
const DEPTH = {{ depth }}u;
const SWEEPS = (RUNS + 7u) / 8u;
// A run of one row or token is eight entries. Two more keep neighbours out of each other's banks.
const PITCH = 8u * DEPTH + 2u;
const SCALE_SET = 8u * QUADS;
// The vectors of one token's results in the fragments that a team stores together.
const RESULTS = {{ together }}u * SIDE / 4u;

// The rows, and then the tokens.
var<workgroup> tile: array<Four, (TILE_ROWS + TOKENS) * PITCH>;
// An entry has the bits of a quad's scales and offsets as f16. The results pass through it in the end.
var<workgroup> tile_scales: array<vec4f, max({{ scale_sets }}u * SCALE_SET, TEAMS * SIDE * RESULTS)>;

// A tile that reaches past the last panel repeats that one.
fn panel_of(job: Job, tile: u32, quad: u32) -> u32 {
    return job.first_panel + min((tile * QUADS + quad) / 4u, args.panels - 1u);
}

{% if quantised %}
fn narrowed(scale: vec4f, offset: vec4f) -> vec4f {
    return vec4f(bitcast<vec2f>(Four(scale)), bitcast<vec2f>(Four(offset)));
}

fn stage_scales(index: u32, scales: Scales) {
    tile_scales[index] = narrowed(scales.first, scales.offset);
{% if two_scales %}
    tile_scales[SCALE_SET + index] = narrowed(scales.second, scales.offset{{ " + scales.further" if ty == "q2_k" else "" }});
{% endif %}
}

// Under the bits of 1024, a byte is an f16 of that much more. So two codes take one instruction, and no conversion.
fn two_weights(bytes: u32, scale: f16, offset: f16) -> vec2<f16> {
    let codes = bitcast<vec2<f16>>((bytes & 0x00ff00ffu) | 0x64006400u) - {{ 1024 if has_offset else 1152 }}.0;
    return {{ "fma(codes, vec2(scale), vec2(-offset))" if has_offset else "codes * scale" }};
}
{% endif %}

// A word of each of a quad's rows, in the order of `input_halves`. `scales_at` is its run's entry in `tile_scales`.
fn rows_of(packed: Packed, half: u32, line: u32, scales_at: u32) -> array<Four, 4> {
{% if quantised %}
    let entry = tile_scales[scales_at{{ " + half * SCALE_SET" if two_scales else "" }}];
    let scale = bitcast<Four>(entry.xy);
    let offset = bitcast<Four>(entry.zw);
    let bytes = unpacked(packed, half, line){{ "" if has_offset else " ^ vec4u(0x80808080u)" }};
    return array(
{% for row in range(4) %}
        Four(
            two_weights(bytes[{{ row }}], scale[{{ row }}], offset[{{ row }}]),
            two_weights(bytes[{{ row }}] >> 8u, scale[{{ row }}], offset[{{ row }}]),
        ),
{% endfor %}
    );
{% else %}
    let columns = array(
        bitcast<Four>(packed.low.xy), bitcast<Four>(packed.low.zw), bitcast<Four>(packed.high.xy), bitcast<Four>(packed.high.zw),
    );
    return array({% for row in range(4) %}Four({% for i in range(4) %}columns[{{ i }}][{{ row }}], {% endfor %}), {% endfor %});
{% endif %}
}

{% macro load_tokens(run) %}
{% for stage in range(token_stages) %}
{% for first in token_pieces %}
        values{{ first }}_{{ stage }} =
            input_halves[source{{ first }} + min(4u * ({{ run }} + {{ stage * depth }}u) + piece, 4u * RUNS - 1u)];
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro load_weights(sweep) %}
{% for first in scale_pieces %}
        head{{ first }} = head_of(
            panel_of(job, group.x, scaled{{ first }} % QUADS), min(8u * {{ sweep }} + scaled{{ first }} / QUADS, RUNS - 1u), line,
        );
{% endfor %}
{% for stage in range(stages) %}
{% for first in weight_pieces %}
        {
            let run = 8u * {{ sweep }} + {{ stage * depth }}u + step{{ first }};
{% for half in range(2) %}
            packed{{ first }}_{{ stage }}[{{ half }}] =
                packed_of(panel{{ first }}, {{ "run" if cols % 256 == 0 else "min(run, RUNS - 1u)" }}, quad{{ first }} % 4u, {{ half }}u, line);
{% endfor %}
        }
{% endfor %}
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) team: u32) {
    let job = job_of(args.first_job + group.y);
    if job.count == 0u {
        return;
    }
    let own_row = team % TEAMS / TOKEN_TEAMS * {{ row_fragments }}u * SIDE;
    let own_token = team % TOKEN_TEAMS * {{ token_fragments }}u * SIDE;
    let line = thread % 4u;
    let piece = thread % (4u * DEPTH);
    // Where there are more threads than pieces, the further ones repeat the first.
{% for first in weight_pieces %}
    let quad{{ first }} = ({{ first }}u + thread) / 4u % QUADS;
    let step{{ first }} = ({{ first }}u + thread) / TILE_ROWS % DEPTH;
    let panel{{ first }} = panel_of(job, group.x, quad{{ first }});
{% for stage in range(stages) %}
    var packed{{ first }}_{{ stage }}: array<Packed, 2>;
{% endfor %}
{% endfor %}
{% for first in scale_pieces %}
    let scaled{{ first }} = ({{ first }}u + thread) % SCALE_SET;
    var head{{ first }}: Head;
{% endfor %}
{% for first in token_pieces %}
    let token{{ first }} = ({{ first }}u + thread) / (4u * DEPTH) % TOKENS;
    let source{{ first }} = 4u * first_input_run(job, token{{ first }});
{% for stage in range(token_stages) %}
    var values{{ first }}_{{ stage }}: vec4u;
{% endfor %}
{% endfor %}
{% for i in range(row_fragments * token_fragments) %}
    var sum{{ i }} = Sum();
{% endfor %}

    let begin = SWEEPS * group.z / args.splits;
    let end = SWEEPS * (group.z + 1u) / args.splits;
{{ load_tokens("8u * begin") }}
{{ load_weights("begin") }}
    for (var sweep = begin; sweep < end; sweep++) {
        let next = min(sweep + 1u, end - 1u);
{% for first in scale_pieces %}
        stage_scales(scaled{{ first }}, scales_from(head{{ first }}, min(8u * sweep + scaled{{ first }} / QUADS, RUNS - 1u), line));
{% endfor %}
{% if quantised %}
        workgroupBarrier();
{% endif %}
        for (var ahead = 0u; ahead < 8u; ahead += DEPTH) {
{% for first in weight_pieces %}
            {
                let scales_at = (ahead + step{{ first }}) * QUADS + quad{{ first }};
                let early = rows_of(packed{{ first }}_0[0], 0u, line, scales_at);
                let late = rows_of(packed{{ first }}_0[1], 1u, line, scales_at);
                let at = 4u * quad{{ first }} * PITCH + 8u * step{{ first }} + 2u * line;
{% for row in range(4) %}
                tile[at + {{ row }}u * PITCH] = early[{{ row }}];
                tile[at + {{ row }}u * PITCH + 1u] = late[{{ row }}];
{% endfor %}
{% for stage in range(1, stages) %}
                packed{{ first }}_{{ stage - 1 }} = packed{{ first }}_{{ stage }};
{% endfor %}
            }
{% endfor %}
{% for first in token_pieces %}
            {
                let is_past_end = RUNS % 8u != 0u && 8u * sweep + ahead + piece / 4u >= RUNS;
                let values = select(values{{ first }}_0, vec4u(), is_past_end);
                let at = (TILE_ROWS + token{{ first }}) * PITCH + 2u * piece;
                tile[at] = bitcast<Four>(values.xy);
                tile[at + 1u] = bitcast<Four>(values.zw);
{% for stage in range(1, token_stages) %}
                values{{ first }}_{{ stage - 1 }} = values{{ first }}_{{ stage }};
{% endfor %}
            }
{% endfor %}
            if (ahead + DEPTH) % {{ token_stages * depth }}u == 0u {
{{ load_tokens("8u * sweep + ahead + DEPTH") }}
            }
            if ahead + DEPTH == 8u {
{{ load_weights("next") }}
            }
            workgroupBarrier();
{% for word in range(0, 8 * depth, coop_side // 4) %}
            {
{% for r in range(row_fragments) %}
                let rows{{ r }} = coopLoadT<Left>(&tile[(own_row + {{ r }}u * SIDE) * PITCH + {{ word }}u], PITCH);
{% endfor %}
{% for t in range(token_fragments) %}
                let tokens{{ t }} = coopLoad<Right>(&tile[(TILE_ROWS + own_token + {{ t }}u * SIDE) * PITCH + {{ word }}u], PITCH);
{% for r in range(row_fragments) %}
                sum{{ t * row_fragments + r }} = coopMultiplyAdd(rows{{ r }}, tokens{{ t }}, sum{{ t * row_fragments + r }});
{% endfor %}
{% endfor %}
            }
{% endfor %}
            workgroupBarrier();
        }
    }

    // A fragment cannot be stored in part, nor to the scattered rows of an expert.
{% for t in range(token_fragments) %}
{% for r in range(0, row_fragments, together) %}
{% for i in range(together) %}
    coopStore(sum{{ t * row_fragments + r + i }}, &tile_scales[team % TEAMS * SIDE * RESULTS + {{ i }}u * SIDE / 4u], RESULTS);
{% endfor %}
    put_results(job, group, {{ r }}u, {{ t }}u, thread);
{% endfor %}
{% endfor %}
}

// Writes the fragments that each team has stored. All threads call this together.
fn put_results(job: Job, group: vec3u, row_fragment: u32, token_fragment: u32, thread: u32) {
    workgroupBarrier();
    for (var index = thread; index < TEAMS * SIDE * RESULTS; index += THREADS) {
        let team = index / RESULTS / SIDE;
        let token = (team % TOKEN_TEAMS * {{ token_fragments }}u + token_fragment) * SIDE + index / RESULTS % SIDE;
        let quad = group.x * QUADS + (team / TOKEN_TEAMS * {{ row_fragments }}u + row_fragment) * SIDE / 4u + index % RESULTS;
        if token < job.count && quad < 4u * args.panels {
            put(job, group.z, token, quad, tile_scales[index]);
        }
    }
    workgroupBarrier();
}
