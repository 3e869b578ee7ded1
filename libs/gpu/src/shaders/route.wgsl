// Finds a token's best experts, in order, and weighs them by a softmax. Each thread ranks some experts.

const THREADS = 64u;
const EXPERTS = {{ experts }}u;
const USES = {{ uses }}u;

var<storage, read> hidden: array<f32>;
// An expert, and the bits of its weight.
var<storage, read_write> routes: array<vec2u>;

var<workgroup> scores: array<f32, EXPERTS>;
var<workgroup> chosen: array<u32, USES>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        scores[expert] = hidden[group.x * ((EXPERTS + 15u) / 16u * 16u) + expert];
        // NaN scores leave ranks unfilled.
        chosen[expert % USES] = 0u;
    }
    workgroupBarrier();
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
        let top = scores[chosen[0]];
        var sum = 0.0;
        for (var other = 0u; other < {{ "EXPERTS" if over_all else "USES" }}; other++) {
            sum += exp(scores[{{ "other" if over_all else "chosen[other]" }}] - top);
        }
        routes[group.x * USES + rank] = vec2u(chosen[rank], bitcast<u32>(exp(scores[chosen[rank]] - top) / sum));
    }
}
