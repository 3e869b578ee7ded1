// Merges the spans of each head's attention, and makes the result the input. That of latent attention
// replaces the queries.
{% include "heads.wgsl" %}
{% include "emit.wgsl" %}

// A workgroup has `WIDTH` vectors of a token's result, and `LANES` threads share out the spans of each.
const WIDTH = {{ width }}u;
const LANES = {{ lanes }}u;
const THREADS = WIDTH * LANES;

// Where the plan has each token's first part, and how many it has.
struct Args { parts: u32 }
var<immediate> args: Args;

var<storage, read> partials: array<vec4f>;
{% if has_sinks %}
var<storage, read> sinks: array<f32>;
{% endif %}
{% if gated or latent %}
var<storage, read_write> hidden: array<vec4f>;
{% endif %}

// Four values over some spans, with the largest score and the total weight.
struct Span { sum: vec4f, top: f32, weight: f32 }

fn joined(a: Span, b: Span) -> Span {
    let top = max(a.top, b.top);
    let shares = exp(max(vec2f(a.top, b.top) - top, vec2f(-100.0)));
    return Span(a.sum * shares.x + b.sum * shares.y, top, a.weight * shares.x + b.weight * shares.y);
}

fn span_of(part: u32, end: u32, head: u32, col: u32) -> Span {
    let at = (min(part, end - 1u) * HEADS + head) * PARTIAL;
    let totals = partials[at + 2u * VALUE_CHUNKS];
    let weight = select(0.0, totals.y, part < end);
    return Span(select(partials[at + col % VALUE / 4u], vec4f(), weight == 0.0), totals.x, weight);
}

{% if lanes > 1 %}
var<workgroup> spans: array<Span, THREADS>;
{% endif %}

// The four values of a head among which `col` is. Only the first lane gets them. All threads call this together.
fn merged(token: u32, col: u32, thread: u32) -> vec4f {
    let head = min(col / VALUE, HEADS - 1u);
    let first = plan[args.parts + 2u * token];
    let end = first + plan[args.parts + 2u * token + 1u];
    var all = Span(vec4f(), -1e30, 0.0);
    // Four at a time, so that their loads overlap.
    for (var part = first + thread / WIDTH; part < end; part += 4u * LANES) {
{% for i in range(4) %}
        let span{{ i }} = span_of(part + {{ i }}u * LANES, end, head, col);
{% endfor %}
        all = joined(all, joined(joined(span0, span1), joined(span2, span3)));
    }
{% if lanes > 1 %}
    workgroupBarrier();
    spans[thread] = all;
    workgroupBarrier();
    if thread < WIDTH {
        for (var other = WIDTH; other < THREADS; other += WIDTH) {
            all = joined(all, spans[thread + other]);
        }
    }
{% endif %}
{% if has_sinks %}
    all = joined(all, Span(vec4f(), sinks[head], 1.0));
{% endif %}
    return all.sum / all.weight;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = group.y;
    let index = group.x * WIDTH + thread % WIDTH;
{% if value_size % 4 == 0 %}
    var values = merged(token, 4u * index, thread);
{% else %}
    var values = vec4f();
    for (var i = 0u; i < 4u; i++) {
        values[i] = merged(token, 4u * index + i, thread)[(4u * index + i) % VALUE % 4u];
    }
{% endif %}
{% if gated %}
    let gates = hidden[(token * STRIDE + {{ gate_column }}u) / 4u + min(index, (COLS - 1u) / 4u)];
    values /= 1.0 + exp(min(-gates, vec4f(80.0)));
{% endif %}
{% if latent %}
    if thread < WIDTH && 4u * index < COLS {
        hidden[token * STRIDE / 4u + index] = values;
    }
{% else %}
    // The further lanes are put past the row's end, where nothing is written.
    emit(token, group.x * WIDTH + thread + u32(thread >= WIDTH) * VECTORS * THREADS, values);
{% endif %}
}
