// Decodes the `panel16` layout where it lies. A thread takes a quad: four neighbouring rows of a panel, which are
// the four components of every vector here. The quads of a panel read one 64-byte line together.

const COLS = {{ cols }}u;
const RUNS = (COLS + 31u) / 32u;

{% if ty in ["f16", "bf16"] %}
var<storage, read> weights: array<vec2u>;
{% else %}
var<storage, read> weights: array<vec4u>;
{% endif %}

// A weight is its code times `first` or `second`, by its half of the run, less `offset`.
// Q2_K's second half is less `further` too.
struct Scales { first: vec4f, second: vec4f, offset: vec4f{{ ", further: vec4f" if ty == "q2_k" else "" }} }

fn widen(halves: vec2u) -> vec4f {
    return vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

// The bits of one word, as they were loaded. A kernel can ask for them long before it decodes them.
struct Packed { low: vec4u, high: vec4u }

{% if not quantised %}
// Past the last column, the activations are zero.
fn column_at(panel: u32, col: u32, quad: u32) -> u32 {
    return (panel * COLS + min(col, COLS - 1u)) * 4u + quad;
}

fn column(panel: u32, col: u32, quad: u32) -> vec4f {
    let bits = weights[column_at(panel, col, quad)];
{% if ty == "f32" %}
    return bitcast<vec4f>(bits);
{% elif ty == "f16" %}
    return widen(bits);
{% else %}
    return bitcast<vec4f>(vec4u(bits.x << 16u, bits.x & 0xffff0000u, bits.y << 16u, bits.y & 0xffff0000u));
{% endif %}
}

{% if ty == "f16" %}
// `low` has the even columns, and `high` the odd ones.
fn packed_of(panel: u32, run: u32, quad: u32, half: u32, line: u32) -> Packed {
    let col = run * 32u + half * 16u + line * 4u;
    return Packed(
        vec4u(weights[column_at(panel, col, quad)], weights[column_at(panel, col + 2u, quad)]),
        vec4u(weights[column_at(panel, col + 1u, quad)], weights[column_at(panel, col + 3u, quad)]),
    );
}
{% endif %}

fn scales_of(panel: u32, run: u32, quad: u32) -> Scales {
    return Scales();
}

fn columns_of(panel: u32, run: u32, quad: u32, word: u32, scales: Scales) -> mat4x4f {
    let col = run * 32u + word * 4u;
    return mat4x4f(
        column(panel, col, quad), column(panel, col + 1u, quad),
        column(panel, col + 2u, quad), column(panel, col + 3u, quad),
    );
}
{% else %}
// Sizes are in vectors, of which a line has four.
const GROUP_RUNS = {{ group_runs }}u;
const HEAD_SIZE = {{ head_bytes }}u / 16u;
const RUN_SIZE = {{ run_bytes }}u / 16u;
const GROUPS = (RUNS + GROUP_RUNS - 1u) / GROUP_RUNS;

fn group_at(panel: u32, run: u32) -> u32 {
    return (panel * GROUPS + run / GROUP_RUNS) * (HEAD_SIZE + GROUP_RUNS * RUN_SIZE);
}

{# Where the vectors with a run's scales are, from the start of its group. #}
{% set six_bit_lines = [
    "4u + quad + 2u * index / 5u * 4u", "4u + quad + (2u * index + 1u) / 5u % 3u * 4u", "8u + quad",
] %}
{% set head_places = {
    "q2_k": ["quad / 2u", "2u + quad / 2u", "4u + index / 2u * 4u + quad"],
    "q3_k": six_bit_lines + ["quad / 2u"],
    "q4_k": six_bit_lines + ["quad / 2u", "2u + quad / 2u"],
    "q5_k": six_bit_lines + ["quad / 2u", "2u + quad / 2u"],
    "q6_k": ["quad / 2u", "4u + 2u * index", "5u + 2u * index"],
    "iq4_xs": ["quad / 2u", "2u + quad / 2u", "4u + quad"],
    "mxfp4": ["quad / 2u"],
    "q4_1": ["4u * index + quad / 2u", "4u * index + 2u + quad / 2u"],
    "q5_1": ["4u * index + quad / 2u", "4u * index + 2u + quad / 2u"],
}[ty] | default(["2u * index + quad / 2u"]) %}
// Those vectors, as they were loaded. No branch lies between their loads, so one wait brings them all.
alias Head = array<vec4u, {{ head_places | length }}>;

fn head_of(panel: u32, run: u32, quad: u32) -> Head {
    let at = group_at(panel, run);
    let index = run % GROUP_RUNS;
    return Head({% for place in head_places %}weights[at + {{ place }}], {% endfor %});
}

// A vector has the 16-bit values of two quads.
fn own_halves(eight: vec4u, quad: u32) -> vec2u {
    return select(eight.xy, eight.zw, quad % 2u == 1u);
}

fn half_scales(eight: vec4u, quad: u32) -> vec4f {
    return widen(own_halves(eight, quad));
}

{% if ty in ["q3_k", "q4_k", "q5_k"] %}
// A run's two values. Three lines have five each, and the last of the sixteen is in their top bits.
fn six_bit_pair(head: Head, index: u32) -> array<vec4f, 2> {
    let top = vec4u(30u);
    let last = (head[1] >> top) | (head[2] >> top) * 4u | (head[0] >> top) * 16u;
    let second = (head[1] >> vec4u((2u * index + 1u) % 5u * 6u)) & vec4u(63u);
    return array(vec4f((head[0] >> vec4u(2u * index % 5u * 6u)) & vec4u(63u)), vec4f(select(second, last, index == 7u)));
}
{% endif %}

fn scales_of(panel: u32, run: u32, quad: u32) -> Scales {
    return scales_from(head_of(panel, run, quad), run, quad);
}

fn scales_from(head: Head, run: u32, quad: u32) -> Scales {
    let index = run % GROUP_RUNS;
{% if ty in ["q4_k", "q5_k"] %}
    let pair = six_bit_pair(head, index);
    let scale = half_scales(head[3], quad) * pair[0];
    return Scales(scale, scale, half_scales(head[4], quad) * pair[1]);
{% elif ty == "q6_k" %}
    let scale = half_scales(head[0], quad);
    return Scales(scale * vec4f(unpack4xI8(head[1][quad])), scale * vec4f(unpack4xI8(head[2][quad])), vec4f());
{% elif ty == "q3_k" %}
    let pair = six_bit_pair(head, index);
    let scale = half_scales(head[3], quad);
    return Scales(scale * (pair[0] - 32.0), scale * (pair[1] - 32.0), vec4f());
{% elif ty == "q2_k" %}
    let scale = half_scales(head[0], quad);
    let minimum = half_scales(head[1], quad);
    let packed = head[2] >> vec4u(index % 2u * 16u);
    let parts = array({% for part in range(4) %}vec4f(extractBits(packed, {{ 4 * part }}u, 4u)), {% endfor %});
    return Scales(scale * parts[0], scale * parts[2], minimum * parts[1], minimum * (parts[3] - parts[1]));
{% elif ty == "iq4_xs" %}
    let high = own_halves(head[1], quad).xxyy >> (vec4u(0u, 16u, 0u, 16u) + 2u * index);
    let low = extractBits(head[2], 4u * index, 4u);
    let scale = half_scales(head[0], quad) * (vec4f(low | (high & vec4u(3u)) * 16u) - 32.0);
    return Scales(scale, scale, vec4f());
{% elif ty == "mxfp4" %}
    // Moved to a float's exponent, a byte is the block's scale. It is halved, since the levels are doubled.
    let exponents = own_halves(head[0], quad).xxyy >> (vec4u(0u, 16u, 0u, 16u) + 8u * index);
    let scale = bitcast<vec4f>((exponents & vec4u(255u)) << vec4u(23u)) * 0.5;
    return Scales(scale, scale, vec4f());
{% elif ty in ["q4_1", "q5_1"] %}
    let scale = half_scales(head[0], quad);
    return Scales(scale, scale, -half_scales(head[1], quad));
{% else %}
    let scale = half_scales(head[0], quad);
    return Scales(scale, scale, scale * {{ {"q8_0": 0, "q4_0": 8, "q5_0": 16, "iq4_nl": 0}[ty] }}.0);
{% endif %}
}

// Subtracts from each byte. The set top bits keep one from borrowing from the next.
fn less(codes: vec4u, offset: u32) -> vec4u {
    let signs = vec4u(0x80808080u);
    return ((codes | signs) - offset * 0x01010101u) ^ signs;
}

// A word is four codes of each row, and a run has eight. This is word `4 * half + line`.
fn packed_of(panel: u32, run: u32, quad: u32, half: u32, line: u32) -> Packed {
    let at = group_at(panel, run) + HEAD_SIZE + run % GROUP_RUNS * RUN_SIZE + quad;
    return Packed(
        weights[at + 4u * {{ "(4u * half + line)" if bits == 8 else "half" if bits < 4 else "line" }}],
        {{ {3: "weights[at + 8u]", 5: "weights[at + 16u]", 6: "weights[at + 16u + 4u * half]"}[bits] | default("vec4u()") }},
    );
}

fn codes_of(panel: u32, run: u32, quad: u32, word: u32) -> vec4u {
    return unpacked(packed_of(panel, run, quad, word / 4u, word % 4u), word / 4u, word % 4u);
}

// That word as signed bytes.
fn unpacked(packed: Packed, half: u32, line: u32) -> vec4u {
{% if bits == 8 %}
    return packed.low ^ vec4u(0x80808080u);
{% else %}
{% if bits < 4 %}
    let low = (packed.low >> vec4u(2u * line)) & vec4u(0x03030303u);
{% else %}
    let low = (packed.low >> vec4u(4u * half)) & vec4u(0x0f0f0f0fu);
{% endif %}
{% if bits == 3 %}
    return less(low | ((packed.high >> vec4u(4u * half + line)) & vec4u(0x01010101u)) * 4u, 4u);
{% elif bits == 5 %}
    return low | ((packed.high >> vec4u(4u * half + line)) & vec4u(0x01010101u)) * 16u;
{% elif bits == 6 %}
    return less(low | ((packed.high >> vec4u(2u * line)) & vec4u(0x03030303u)) * 16u, 32u);
{% elif ty == "mxfp4" %}
    // All bytes at once. Codes 0 to 4 stand for themselves, and 5, 6 and 7 for 6, 8 and 12.
    let ones = vec4u(0x01010101u);
    let is_large = (low >> vec4u(2u)) & ones;
    let is_largest = is_large & (low >> vec4u(1u)) & low;
    let size = (low & (ones * 7u)) + (low & (is_large * 3u)) + is_largest * 2u;
    let signs = vec4u(0x80808080u);
    let negated = (signs - size) ^ signs;
    let is_negative = ((low >> vec4u(3u)) & ones) * 255u;
    return size ^ ((size ^ negated) & is_negative);
{% elif ty in ["iq4_nl", "iq4_xs"] %}
    var found = vec4u();
    for (var bit = 0u; bit < 32u; bit += 8u) {
        let code = extractBits(low, bit, 4u);
        let is_odd = (code & vec4u(4u)) != vec4u();
        let negative = select(vec4u({{ levels[0] }}u), vec4u({{ levels[1] }}u), is_odd);
        let four = select(negative, select(vec4u({{ levels[2] }}u), vec4u({{ levels[3] }}u), is_odd), code >= vec4u(8u));
        found |= ((four >> (code % 4u * 8u)) & vec4u(255u)) << vec4u(bit);
    }
    return found;
{% else %}
    return low;
{% endif %}
{% endif %}
}

fn columns_of(panel: u32, run: u32, quad: u32, word: u32, scales: Scales) -> mat4x4f {
    // Converting an unsigned byte takes one instruction less.
    let codes = bitcast<{{ "vec4u" if has_offset else "vec4i" }}>(codes_of(panel, run, quad, word));
    let scale = select(scales.first, scales.second, word >= 4u);
    let offset = scales.offset{{ " + f32(word >= 4u) * scales.further" if ty == "q2_k" else "" }};
    return mat4x4f(
{% for byte in range(4) %}
        vec4f(extractBits(codes, {{ 8 * byte }}u, 8u)) * scale - offset,
{% endfor %}
    );
}

fn dots(codes: vec4u, input: u32) -> vec4i {
    return vec4i(
        dot4I8Packed(codes.x, input), dot4I8Packed(codes.y, input),
        dot4I8Packed(codes.z, input), dot4I8Packed(codes.w, input),
    );
}

// One run of four rows times one token. `input` is that token's scale, and the sum of its values.
fn run_product(codes: array<vec4u, 8>, scales: Scales, first: vec4u, second: vec4u, input: vec2f) -> vec4f {
    let a = dots(codes[0], first.x) + dots(codes[1], first.y) + dots(codes[2], first.z) + dots(codes[3], first.w);
    let b = dots(codes[4], second.x) + dots(codes[5], second.y) + dots(codes[6], second.z) + dots(codes[7], second.w);
{% if ty == "q2_k" %}
    let late_sum = dot(vec4f(dots(second, 0x01010101u)), vec4f(1.0));
    return (vec4f(a) * scales.first + vec4f(b) * scales.second - late_sum * scales.further) * input.x - scales.offset * input.y;
{% elif two_scales %}
    return (vec4f(a) * scales.first + vec4f(b) * scales.second) * input.x;
{% else %}
    return vec4f(a + b) * scales.first * input.x - scales.offset * input.y;
{% endif %}
}
{% endif %}
