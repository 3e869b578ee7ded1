// Finds a token's best experts, in order, and weighs them. Each thread ranks some experts.

const THREADS = {{ 64 if experts <= 64 else 256 }}u;
const EXPERTS = {{ experts }}u;
const USES = {{ uses }}u;
{% set grouped = sigmoid and groups_used < groups %}

var<storage, read> hidden: array<f32>;
// An expert, and the bits of its weight.
var<storage, read_write> routes: array<vec2u>;
// With a job for each pair, a single token needs no `group.wgsl`.
var<storage, read_write> order: array<u32>;
var<storage, read_write> jobs: array<vec4u>;
{% if corrected %}
var<storage, read> correction: array<f32>;
{% endif %}
{% if scaled %}
var<storage, read> scales: array<f32>;
{% endif %}

// What experts are ranked by.
var<workgroup> scores: array<f32, EXPERTS>;
var<workgroup> chosen: array<u32, USES>;

fn score_of(token: u32, expert: u32) -> f32 {
    let score = hidden[token * ((EXPERTS + 15u) / 16u * 16u) + expert];
    return {{ "1.0 / (1.0 + exp(min(-score, 80.0)))" if sigmoid else "score" }};
}

{% if grouped %}
const GROUPS = {{ groups }}u;
const GROUP_SIZE = EXPERTS / GROUPS;
var<workgroup> group_scores: array<f32, GROUPS>;

// Rules out the experts of all groups but those whose two best add up to the most.
fn keep_best_groups(thread: u32) {
    for (var group = thread; group < GROUPS; group += THREADS) {
        var best = vec2f(-1e30);
        for (var expert = group * GROUP_SIZE; expert < (group + 1u) * GROUP_SIZE; expert++) {
            best = vec2f(max(best.x, scores[expert]), max(best.y, min(best.x, scores[expert])));
        }
        group_scores[group] = best.x + best.y;
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let group = expert / GROUP_SIZE;
        let own = group_scores[group];
        var rank = 0u;
        for (var other = 0u; other < GROUPS; other++) {
            rank += u32(group_scores[other] > own || (group_scores[other] == own && other < group));
        }
        if rank >= {{ groups_used }}u {
            scores[expert] = -1e30;
        }
    }
    workgroupBarrier();
}
{% endif %}

fn weight_of(token: u32, expert: u32) -> f32 {
    var sum = 0.0;
{% if sigmoid %}
    for (var other = 0u; other < USES; other++) {
        sum += score_of(token, chosen[other]);
    }
    return score_of(token, expert) * {{ scale }}{{ " / (sum + 1e-20)" if normalised else "" }};
{% else %}
    let top = scores[chosen[0]];
    for (var other = 0u; other < {{ "EXPERTS" if over_all else "USES" }}; other++) {
        sum += exp(scores[{{ "other" if over_all else "chosen[other]" }}] - top);
    }
    return exp(scores[expert] - top) / sum;
{% endif %}
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        scores[expert] = score_of(group.x, expert){{ " + correction[expert]" if corrected else "" }};
        // NaN scores leave ranks unfilled.
        chosen[expert % USES] = 0u;
    }
    workgroupBarrier();
{% if grouped %}
    keep_best_groups(thread);
{% endif %}
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            rank += u32(scores[other] > scores[expert] || (scores[other] == scores[expert] && other < expert));
        }
        if rank < USES {
            chosen[rank] = expert;
        }
    }
    workgroupBarrier();
    for (var rank = thread; rank < USES; rank += THREADS) {
        let expert = chosen[rank];
        let weight = weight_of(group.x, expert){{ " * scales[expert]" if scaled else "" }};
        let pair = group.x * USES + rank;
        routes[pair] = vec2u(expert, bitcast<u32>(weight));
        order[pair] = pair;
        jobs[pair] = vec4u(expert, pair, 1u, 0u);
    }
}
