// Turns a row of logits into a token, so that only tokens are read back. Nothing is sorted: top-k and top-p
// become a limit on a key, which is a logit's distance from the top, and that limit is found a byte at a time.
{% include "reduce.wgsl" %}

const VOCABULARY = {{ vocabulary }}u;
const VECTORS = (VOCABULARY + 15u) / 16u * 4u;
const NONE = 0xffffffffu;
const LOWEST = -3e38;
const LAST_KEY = 0xffffffu;
// Probabilities are counted in these parts, so that atomics can add them.
const WHOLE = 2147483648.0;
const FORBIDDEN = {{ forbidden_logit }};

// Where the first row's request is, and its number among the step's outputs.
struct Args { request: u32, first: u32 }
var<immediate> args: Args;

// Not vectors, since a store to one component of a vector may rewrite the others.
var<storage, read_write> logits: array<array<f32, 4>>;
// The requests, and what they point to. An edit is a token, its repetition penalty and its shift.
var<storage, read_write> requests: array<u32>;
// For each output, pairs of a token and the bits of its log-probability: the choice, then its alternatives.
var<storage, read_write> results: array<vec2u>;

var<workgroup> winner: atomic<u32>;
var<workgroup> buckets: array<atomic<u32>, THREADS>;
var<workgroup> verdict: vec2u;

var<private> row: u32;
// Whether the row has been rewritten with its scale and its cap.
var<private> is_scaled = false;
// Where the bits of the allowed tokens are, while they apply.
var<private> mask = NONE;
var<private> top: f32;
var<private> key_scale: f32;
var<private> coldness: f32;
// Only tokens with a key in this range, and with at least this weight, can be drawn.
var<private> least_key = 0u;
var<private> last_key = LAST_KEY;
var<private> least_weight = 0.0;

fn ids_of(index: u32) -> vec4u {
    return 4u * index + vec4u(0u, 1u, 2u, 3u);
}

// By their bits, since a compiler may assume that floats are finite.
fn are_finite(values: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(values) & vec4u(0x7f800000u)) != vec4u(0x7f800000u);
}

fn scaled(given: vec4f) -> vec4f {
    let values = given * {{ logit_scale }};
{% if logit_cap %}
    // A value that is not finite stays so, to be noticed.
    let growth = 1.0 + exp(clamp(2.0 * values / {{ logit_cap }}, vec4f(-80.0), vec4f(80.0)));
    return select(values, {{ logit_cap }} * (1.0 - 2.0 / growth), are_finite(values));
{% else %}
    return values;
{% endif %}
}

fn logits_of(index: u32) -> vec4f {
    let four = logits[row * VECTORS + index];
    var values = vec4f(four[0], four[1], four[2], four[3]);
    if !is_scaled {
        values = scaled(values);
    }
    var counts = ids_of(index) < vec4u(VOCABULARY);
    if mask != NONE {
        counts &= (vec4u(requests[mask + index / 8u] >> (index % 8u * 4u)) & vec4u(1u, 2u, 4u, 8u)) != vec4u();
    }
    return select(vec4f(LOWEST), values, counts);
}

// Each edit then keeps the model's own logit in the place of its shift.
fn apply_edits(first: u32, count: u32) {
    for (var index = thread; index < VECTORS; index += THREADS) {
        let values = logits_of(index);
        logits[row * VECTORS + index] = array(values.x, values.y, values.z, values.w);
    }
    is_scaled = true;
    storageBarrier();
    for (var edit = first + 3u * thread; edit < first + 3u * count; edit += 3u * THREADS) {
        let id = requests[edit];
        let own = logits[row * VECTORS + id / 4u][id % 4u];
        let repetition = bitcast<f32>(requests[edit + 1u]);
        let edited = select(own * repetition, own / repetition, own > 0.0) + bitcast<f32>(requests[edit + 2u]);
        logits[row * VECTORS + id / 4u][id % 4u] = select(edited, LOWEST, edited <= FORBIDDEN);
        requests[edit + 2u] = bitcast<u32>(own);
    }
    storageBarrier();
}

fn undo_edits(first: u32, count: u32) {
    storageBarrier();
    for (var edit = first + 3u * thread; edit < first + 3u * count; edit += 3u * THREADS) {
        let id = requests[edit];
        logits[row * VECTORS + id / 4u][id % 4u] = bitcast<f32>(requests[edit + 2u]);
    }
    storageBarrier();
}

// Minus the lowest logit, or `-LOWEST` if any is not finite.
fn depth_of_row() -> f32 {
    var depth = LOWEST;
    for (var index = thread; index < VECTORS; index += THREADS) {
        let values = logits_of(index);
        let depths = select(vec4f(-LOWEST), select(vec4f(LOWEST), -values, values > vec4f(LOWEST)), are_finite(values));
        depth = max(depth, max(max(depths.x, depths.y), max(depths.z, depths.w)));
    }
    return largest(depth);
}

fn keys_of(values: vec4f) -> vec4u {
    return vec4u(min((top - values) * key_scale, vec4f(f32(LAST_KEY))));
}

// The likeliest token weighs one, and those that cannot be drawn nothing.
fn weights_of(values: vec4f) -> vec4f {
    let weights = exp(max((values - top) * coldness, vec4f(-100.0)));
    let keys = keys_of(values);
    let is_in_range = (values > vec4f(LOWEST)) & (keys >= vec4u(least_key)) & (keys <= vec4u(last_key));
    return select(vec4f(), weights, is_in_range & (weights >= vec4f(least_weight)));
}

fn total_weight() -> f32 {
    var sums = vec4f();
    for (var index = thread; index < VECTORS; index += THREADS) {
        sums += weights_of(logits_of(index));
    }
    return total(dot(sums, vec4f(1.0)));
}

struct Candidate { id: u32, logit: f32 }

// The likeliest token that ranks after `last`. Of equals, the lowest id comes first.
fn next_after(last: Candidate) -> Candidate {
    var best = Candidate(NONE, LOWEST);
    for (var index = thread; index < VECTORS; index += THREADS) {
        let values = logits_of(index);
{% for i in range(4) %}
        if values[{{ i }}] > best.logit
            && (values[{{ i }}] < last.logit || (values[{{ i }}] == last.logit && 4u * index + {{ i }}u > last.id)) {
            best = Candidate(4u * index + {{ i }}u, values[{{ i }}]);
        }
{% endfor %}
    }
    workgroupBarrier();
    if thread == 0u {
        atomicStore(&winner, NONE);
    }
    let logit = largest(best.logit);
    if best.logit == logit {
        atomicMin(&winner, best.id);
    }
    workgroupBarrier();
    return Candidate(atomicLoad(&winner), logit);
}

// The least key up to which tokens add up to `goal`, and how much of that is left for its own tokens. Each counts
// one, or with `unit` its weight times that.
fn key_for(goal: u32, unit: f32) -> vec2u {
    var found = vec2u(0u, goal);
    for (var shift = 24u; shift > 0u; shift -= 8u) {
        atomicStore(&buckets[thread], 0u);
        workgroupBarrier();
        for (var index = thread; index < VECTORS; index += THREADS) {
            let values = logits_of(index);
            let keys = keys_of(values);
            var amounts = vec4u(values > vec4f(LOWEST));
            if unit > 0.0 {
                amounts = vec4u(round(weights_of(values) * unit));
            }
{% for i in range(4) %}
            if keys[{{ i }}] >> shift == found.x && amounts[{{ i }}] > 0u {
                atomicAdd(&buckets[(keys[{{ i }}] >> (shift - 8u)) & 255u], amounts[{{ i }}]);
            }
{% endfor %}
        }
        workgroupBarrier();
        if thread == 0u {
            var bucket = 0u;
            var left = found.y;
            for (; bucket < 255u && atomicLoad(&buckets[bucket]) < left; bucket++) {
                left -= atomicLoad(&buckets[bucket]);
            }
            verdict = vec2u(found.x * 256u + bucket, left);
        }
        found = workgroupUniformLoad(&verdict);
    }
    return vec2u(min(found.x, last_key), found.y);
}

// The token at which the weights pass `share * their sum + offset`, in the order of ids. It finds the thread in whose
// tokens that is, which then finds the token.
fn draw(share: f32, offset: f32) -> u32 {
    const OWN = (VECTORS + THREADS - 1u) / THREADS;
    let end = min((thread + 1u) * OWN, VECTORS);
    var own = 0.0;
    for (var index = thread * OWN; index < end; index++) {
        own += dot(weights_of(logits_of(index)), vec4f(1.0));
    }
    let sum = total(own);
    workgroupBarrier();
    gathered[thread] = own;
    workgroupBarrier();
    if thread == 0u {
        verdict.x = NONE;
        var left = share * sum + offset;
        for (var other = 0u; other < THREADS && left >= 0.0; other++) {
            if gathered[other] > 0.0 {
                verdict = vec2u(other, bitcast<u32>(left));
                left -= gathered[other];
            }
        }
    }
    let owner = workgroupUniformLoad(&verdict);
    if thread == owner.x {
        var left = bitcast<f32>(owner.y);
        for (var index = thread * OWN; index < end && left >= 0.0; index++) {
            let weights = weights_of(logits_of(index));
{% for i in range(4) %}
            if weights[{{ i }}] > 0.0 && left >= 0.0 {
                verdict.x = 4u * index + {{ i }}u;
                left -= weights[{{ i }}];
            }
{% endfor %}
        }
    }
    return workgroupUniformLoad(&verdict).x;
}

// It lines the tokens up as the CPU does, so that one seed mostly gives one token on both: with top-k or top-p the
// likeliest comes first, and otherwise the lowest id.
fn choose(request: u32, best: Candidate, depth: f32) -> u32 {
    let temperature = bitcast<f32>(requests[request]);
    let top_k = requests[request + 1u];
    let top_p = bitcast<f32>(requests[request + 2u]);
    if temperature == 0.0 {
        return best.id;
    }
    top = best.logit;
    key_scale = f32(LAST_KEY) / max(top + depth, 1e-6);
    coldness = 1.0 / temperature;
    if top_k > 0u {
        last_key = key_for(top_k, 0.0).x;
    }
    if top_p < 1.0 {
        last_key = key_for(u32(top_p * WHOLE), WHOLE / total_weight()).x;
    }
    least_weight = bitcast<f32>(requests[request + 3u]);
    var share = bitcast<f32>(requests[request + 4u]);
    var offset = 0.0;
    if top_k > 0u || top_p < 1.0 {
        let unit = WHOLE / total_weight();
        let found = key_for(u32(share * WHOLE) + 1u, unit);
        least_key = found.x;
        last_key = found.x;
        share = 0.0;
        offset = f32(found.y - 1u) / unit;
    }
    let id = draw(share, offset);
    // Rounding may leave the point just past the last token.
    return select(id, best.id, id == NONE);
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    join(ids);
    row = ids.group.x;
    let request = args.request + {{ request_words }}u * row;
    let alternatives = requests[request + 5u];
    let first_edit = requests[request + 7u];
    let edits = requests[request + 8u];
    let is_processed = edits > 0u || requests[request + 9u] != NONE;
    let result = (args.first + row) * {{ result_pairs }}u;

    var depth = depth_of_row();
    if is_processed && depth != -LOWEST {
        if edits > 0u {
            apply_edits(first_edit, edits);
        }
        mask = requests[request + 9u];
        depth = depth_of_row();
    }
    var best = next_after(Candidate(NONE, -LOWEST));
    if depth == -LOWEST || best.id == NONE {
        results[result] = vec2u(NONE, 0u);
        return;
    }
    var id = requests[request + 6u];
    if id == NONE {
        id = choose(request, best, depth);
    }

    var logprob = 0.0;
    if alternatives != NONE {
        if is_processed {
            mask = NONE;
            undo_edits(first_edit, edits);
            best = next_after(Candidate(NONE, -LOWEST));
        }
        top = best.logit;
        least_key = 0u;
        last_key = LAST_KEY;
        least_weight = 0.0;
        coldness = 1.0;
        let shift = top + log(total_weight());
        logprob = logits_of(id / 4u)[id % 4u] - shift;
        for (var rank = 1u; rank <= alternatives; rank++) {
            if thread == 0u {
                results[result + rank] = vec2u(best.id, bitcast<u32>(best.logit - shift));
            }
            best = next_after(best);
        }
    }
    if thread == 0u {
        results[result] = vec2u(id, bitcast<u32>(logprob));
    }
}
