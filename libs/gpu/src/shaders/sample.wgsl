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
var<workgroup> buckets: array<atomic<u32>, 256>;
var<workgroup> bucket_sums: array<u32, 16>;
var<workgroup> weight_sums: array<f32, 32>;
var<workgroup> shortlist: array<atomic<u32>, THREADS>;
var<workgroup> listed_count: atomic<u32>;
var<workgroup> verdict: vec2u;

var<private> row: u32;
// Whether the row has been rewritten with its scale and its cap.
var<private> is_scaled = false;
// Where the bits of the allowed tokens are, while they apply.
var<private> mask = NONE;
var<private> top: f32;
// The highest logit among this thread's tokens, and minus the lowest of all. That is `-LOWEST` if any is not finite.
var<private> own_top: f32;
var<private> depth: f32;
var<private> key_scale: f32;
var<private> coldness: f32;
// Only tokens with a key in this range, and with at least this weight, can be drawn.
var<private> least_key = 0u;
var<private> last_key = LAST_KEY;
var<private> least_weight = 0.0;
// This thread's vector in the shortlist. Threads past its end have none that counts.
var<private> is_shortlisted = false;
var<private> listed_index: u32;
var<private> listed_values: vec4f;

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

// Four logits as they were loaded, with the word of the mask that has their bits.
struct Loaded { logits: array<f32, 4>, allowed: u32 }

fn load(wanted: u32) -> Loaded {
    let index = min(wanted, VECTORS - 1u);
    var allowed = NONE;
    if mask != NONE {
        allowed = requests[mask + index / 8u];
    }
    return Loaded(logits[row * VECTORS + index], allowed);
}

fn logits_from(loaded: Loaded, index: u32) -> vec4f {
    let given = vec4f(loaded.logits[0], loaded.logits[1], loaded.logits[2], loaded.logits[3]);
    let is_allowed = (vec4u(loaded.allowed >> (index % 8u * 4u)) & vec4u(1u, 2u, 4u, 8u)) != vec4u();
    return select(vec4f(LOWEST), select(scaled(given), given, is_scaled), is_allowed & (ids_of(index) < vec4u(VOCABULARY)));
}

fn logits_of(index: u32) -> vec4f {
    return logits_from(load(index), index);
}

{# Runs its body on the `values` at each `index` of a thread. Several are loaded before any is used. #}
{% macro for_own_logits() %}
    for (var first_index = thread; first_index < VECTORS; first_index += 4u * THREADS) {
{% for i in range(4) %}
        let loaded{{ i }} = load(first_index + {{ i }}u * THREADS);
{% endfor %}
{% for i in range(4) %}
        {
            let index = first_index + {{ i }}u * THREADS;
            let values = logits_from(loaded{{ i }}, index);
{{ caller() }}
        }
{% endfor %}
    }
{% endmacro %}

{# The same, but only on the shortlist if there is one. #}
{% macro for_drawable_logits() %}
{% set body = caller() %}
    if is_shortlisted {
        let values = listed_values;
{{ body }}
    } else {
{% call for_own_logits() %}{{ body }}{% endcall %}
    }
{% endmacro %}

// Each edit then keeps the model's own logit in the place of its shift.
fn apply_edits(first: u32, count: u32) {
{% call for_own_logits() %}
    if index < VECTORS {
        logits[row * VECTORS + index] = array(values.x, values.y, values.z, values.w);
    }
{% endcall %}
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

// If few vectors have a token that can be drawn, gives each a thread, in their order. Later passes skip all others.
fn try_shortlist() {
    if is_shortlisted {
        return;
    }
    atomicStore(&listed_count, 0u);
    workgroupBarrier();
    if keys_of(vec4f(own_top)).x <= last_key {
{% call for_own_logits() %}
        let best = max(max(values.x, values.y), max(values.z, values.w));
        if best > LOWEST && keys_of(vec4f(best)).x <= last_key {
            atomicStore(&shortlist[atomicAdd(&listed_count, 1u) % THREADS], index);
        }
{% endcall %}
    }
    let count = workgroupUniformLoad(&listed_count);
    if count > THREADS {
        return;
    }
    let own = atomicLoad(&shortlist[thread]);
    var rank = 0u;
    for (var other = 0u; other < count && thread < count; other++) {
        rank += u32(atomicLoad(&shortlist[other]) < own);
    }
    workgroupBarrier();
    if thread < count {
        atomicStore(&shortlist[rank], own);
    }
    workgroupBarrier();
    listed_index = select(VECTORS, atomicLoad(&shortlist[thread]), thread < count);
    listed_values = logits_of(listed_index);
    is_shortlisted = true;
}

fn total_weight() -> f32 {
    var sums = vec4f();
{% call for_drawable_logits() %}
    sums += weights_of(values);
{% endcall %}
    return total(dot(sums, vec4f(1.0)));
}

struct Candidate { id: u32, logit: f32 }

// Finds the likeliest token, and sets `own_top` and `depth`.
fn survey() -> Candidate {
    var best = Candidate(NONE, LOWEST);
    var depths = vec4f(LOWEST);
{% call for_own_logits() %}
    depths = max(depths, select(vec4f(-LOWEST), select(vec4f(LOWEST), -values, values > vec4f(LOWEST)), are_finite(values)));
{% for i in range(4) %}
    if values[{{ i }}] > best.logit {
        best = Candidate(4u * index + {{ i }}u, values[{{ i }}]);
    }
{% endfor %}
{% endcall %}
    own_top = best.logit;
    depth = largest(max(max(depths.x, depths.y), max(depths.z, depths.w)));
    return best_of_all(best);
}

// This thread's likeliest token that ranks after `last`.
fn own_next_after(last: Candidate) -> Candidate {
    var best = Candidate(NONE, LOWEST);
{% call for_own_logits() %}
{% for i in range(4) %}
    if values[{{ i }}] > best.logit
        && (values[{{ i }}] < last.logit || (values[{{ i }}] == last.logit && 4u * index + {{ i }}u > last.id)) {
        best = Candidate(4u * index + {{ i }}u, values[{{ i }}]);
    }
{% endfor %}
{% endcall %}
    return best;
}

// Of equals, the lowest id comes first.
fn best_of_all(best: Candidate) -> Candidate {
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

// Adds the tokens whose keys have `prefix` above `shift` to the buckets of their next byte.
fn count_keys(values: vec4f, shift: u32, prefix: u32, unit: f32) {
    let keys = keys_of(values);
    let counts = (keys >> vec4u(shift) == vec4u(prefix)) & (keys <= vec4u(last_key)) & (values > vec4f(LOWEST));
    if any(counts) {
        let amounts = select(vec4u(1u), vec4u(round(weights_of(values) * unit)), unit > 0.0);
{% for i in range(4) %}
        if counts[{{ i }}] && amounts[{{ i }}] > 0u {
            atomicAdd(&buckets[(keys[{{ i }}] >> (shift - 8u)) & 255u], amounts[{{ i }}]);
        }
{% endfor %}
    }
}

// The least key up to which tokens add up to `goal`, and how much of that is left for its own tokens. Each counts
// one, or with `unit` its weight times that.
fn key_for(goal: u32, unit: f32) -> vec2u {
    var found = vec2u(0u, goal);
    for (var shift = 24u; shift > 0u; shift -= 8u) {
        atomicStore(&buckets[thread % 256u], 0u);
        workgroupBarrier();
{% call for_drawable_logits() %}
        count_keys(values, shift, found.x, unit);
{% endcall %}
        workgroupBarrier();
        if thread < 16u {
            bucket_sums[thread] = 0u{% for i in range(16) %} + atomicLoad(&buckets[16u * thread + {{ i }}u]){% endfor %};
        }
        workgroupBarrier();
        if thread == 0u {
            var bucket = 0u;
            var left = found.y;
            for (; bucket < 240u && bucket_sums[bucket / 16u] < left; bucket += 16u) {
                left -= bucket_sums[bucket / 16u];
            }
            for (; bucket < 255u && atomicLoad(&buckets[bucket]) < left; bucket++) {
                left -= atomicLoad(&buckets[bucket]);
            }
            verdict = vec2u(found.x * 256u + bucket, left);
        }
        found = workgroupUniformLoad(&verdict);
        if shift == 24u {
            last_key = min(last_key, (found.x << 16u) | 0xffffu);
            try_shortlist();
        }
    }
    return vec2u(min(found.x, last_key), found.y);
}

// Each of `count` groups of threads has a likeliest token, and no token below all of those is among the top `count`.
fn bound_by_threads(count: u32) {
    if count <= THREADS {
        let sharers = THREADS / count;
        workgroupBarrier();
        gathered[thread] = own_top;
        workgroupBarrier();
        var shared_top = -LOWEST;
        if thread < count {
            shared_top = LOWEST;
            for (var i = 0u; i < sharers; i++) {
                shared_top = max(shared_top, gathered[i * count + thread]);
            }
        }
        last_key = keys_of(vec4f(-largest(-shared_top))).x;
        try_shortlist();
    }
}

// The thread in whose weight the sum of all passes `share` of itself plus `offset`, and how far into that weight.
// It is `NONE` where none has any.
fn passing(own: f32, share: f32, offset: f32) -> vec2u {
    const EACH = THREADS / 32u;
    workgroupBarrier();
    gathered[thread] = own;
    workgroupBarrier();
    if thread < 32u {
        var sum = 0.0;
        for (var i = 0u; i < EACH; i++) {
            sum += gathered[thread * EACH + (thread + i) % EACH];
        }
        weight_sums[thread] = sum;
    }
    workgroupBarrier();
    if thread == 0u {
        var left = offset + share * (0.0{% for i in range(32) %} + weight_sums[{{ i }}]{% endfor %});
        var first = 0u;
        var rest = left;
        for (var part = 0u; part < 32u; part++) {
            if weight_sums[part] > 0.0 && rest >= 0.0 {
                first = part * EACH;
                left = rest;
            }
            rest -= weight_sums[part];
        }
        var found = vec2u(NONE);
        for (var i = 0u; i < EACH; i++) {
            if gathered[first + i] > 0.0 && left >= 0.0 {
                found = vec2u(first + i, bitcast<u32>(left));
            }
            left -= gathered[first + i];
        }
        verdict = found;
    }
    return workgroupUniformLoad(&verdict);
}

const STRETCH = (VECTORS + 4u * THREADS - 1u) / (4u * THREADS) * 4u;
const_assert STRETCH <= THREADS;

// As `passing`, where each thread sums a stretch of the vocabulary.
fn stretch_passing(share: f32, offset: f32) -> vec2u {
    var own = vec4f();
    for (var index = thread * STRETCH; index < (thread + 1u) * STRETCH; index += 4u) {
{% for i in range(4) %}
        let loaded{{ i }} = load(index + {{ i }}u);
{% endfor %}
{% for i in range(4) %}
        own += weights_of(logits_from(loaded{{ i }}, index + {{ i }}u));
{% endfor %}
    }
    return passing(dot(own, vec4f(1.0)), share, offset);
}

// The token at which the weights pass `share * their sum + offset`, in the order of ids. Without a shortlist, the
// stretch that has it takes the place of one.
fn draw(share: f32, offset: f32) -> u32 {
    var point = vec2f(share, offset);
    if !is_shortlisted {
        let stretch = stretch_passing(share, offset);
        listed_index = select(VECTORS, stretch.x * STRETCH + thread, stretch.x != NONE && thread < STRETCH);
        listed_values = logits_of(listed_index);
        point = vec2f(0.0, bitcast<f32>(stretch.y));
    }
    let weights = weights_of(listed_values);
    let owner = passing(dot(weights, vec4f(1.0)), point.x, point.y);
    if thread == owner.x {
        var left = bitcast<f32>(owner.y);
{% for i in range(4) %}
        if weights[{{ i }}] > 0.0 && left >= 0.0 {
            verdict.x = 4u * listed_index + {{ i }}u;
        }
        left -= weights[{{ i }}];
{% endfor %}
    }
    return workgroupUniformLoad(&verdict).x;
}

// It lines the tokens up as the CPU does, so that one seed mostly gives one token on both: with top-k or top-p the
// likeliest comes first, and otherwise the lowest id.
fn choose(request: u32, best: Candidate) -> u32 {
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
        bound_by_threads(top_k);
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

    var best = survey();
    if is_processed && depth != -LOWEST {
        if edits > 0u {
            apply_edits(first_edit, edits);
        }
        mask = requests[request + 9u];
        best = survey();
    }
    if depth == -LOWEST || best.id == NONE {
        results[result] = vec2u(NONE, 0u);
        return;
    }
    var id = requests[request + 6u];
    if id == NONE {
        id = choose(request, best);
    }

    var logprob = 0.0;
    if alternatives != NONE {
        if is_processed {
            mask = NONE;
            undo_edits(first_edit, edits);
            best = survey();
        }
        top = best.logit;
        is_shortlisted = false;
        least_key = 0u;
        last_key = LAST_KEY;
        least_weight = 0.0;
        coldness = 1.0;
        let shift = top + log(total_weight());
        logprob = logits_of(id / 4u)[id % 4u] - shift;
        // Only the thread whose token has just been listed looks for its next.
        var own = Candidate(NONE, -LOWEST);
        var is_listed = true;
        for (var rank = 1u; rank <= alternatives; rank++) {
            if is_listed {
                own = own_next_after(own);
            }
            let next = best_of_all(own);
            is_listed = own.id == next.id;
            if thread == 0u {
                results[result + rank] = vec2u(next.id, bitcast<u32>(next.logit - shift));
            }
        }
    }
    if thread == 0u {
        results[result] = vec2u(id, bitcast<u32>(logprob));
    }
}
