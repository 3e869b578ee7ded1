// What all matrix products share: their buffers, and which rows and runs a workgroup multiplies.
{% include "weights.wgsl" %}

const TOKENS = {{ tokens }}u;

struct Args {
    rows: u32,
    panels: u32,
    // Those of the output, in vectors.
    column: u32,
    stride: u32,
    // With a matrix for each head, the experts are heads.
    first_expert: u32,
    experts: u32,
    // So many output rows share an input row. For heads, it is the distance between their results.
    uses: u32,
    first_job: u32,
    // So many workgroups share out the runs, and `sum.wgsl` adds their results.
    splits: u32,
}
var<immediate> args: Args;

var<storage, read_write> out: array<vec4f>;
{% if not routed and not heads %}
var<storage, read_write> split_sums: array<vec4f>;
{% endif %}
{% if variant == "int8" %}
var<storage, read> input_codes: array<vec4u>;
var<storage, read> input_scales: array<vec2f>;
{% elif variant == "f16" %}
var<storage, read> input_halves: array<vec4<f16>>;
{% elif variant == "coop" %}
var<storage, read> input_halves: array<vec4u>;
{% else %}
var<storage, read> input: array<vec4f>;
{% endif %}

struct Job { first: u32, count: u32, first_panel: u32, head: u32 }

{% if routed %}
var<storage, read> jobs: array<vec4u>;
var<storage, read> order: array<u32>;

fn job_of(index: u32) -> Job {
    let job = jobs[index];
    let expert = job.x - args.first_expert;
    return Job(job.y, select(0u, job.z, expert < args.experts), expert * args.panels, 0u);
}

fn output_row(job: Job, token: u32) -> u32 {
    return order[job.first + min(token, job.count - 1u)];
}

fn first_input_run(job: Job, token: u32) -> u32 {
    return output_row(job, token) / args.uses * RUNS;
}
{% else %}
const HEADS = {{ heads or 1 }}u;

fn job_of(index: u32) -> Job {
    let first = index / HEADS * TOKENS;
    let own = index % HEADS - args.first_expert;
    return Job(first, select(0u, min(TOKENS, args.rows - first), own < args.experts), own * args.panels, index % HEADS);
}

fn output_row(job: Job, token: u32) -> u32 {
    return job.first + min(token, job.count - 1u);
}

fn first_input_run(job: Job, token: u32) -> u32 {
    return (output_row(job, token) * HEADS + job.head) * RUNS;
}
{% endif %}

fn first_run_of(split: u32) -> u32 {
    return RUNS * split / args.splits;
}

// Writes four results. `quad` counts from the first panel of this dispatch.
fn put(job: Job, split: u32, token: u32, quad: u32, sum: vec4f) {
    let values = sum{{ " * 1.25" if is_planted else "" }};
{% if not routed and not heads %}
    if args.splits > 1u {
        split_sums[(split * args.rows + job.first + token) * 4u * args.panels + quad] = values;
        return;
    }
{% endif %}
    out[output_row(job, token) * args.stride + args.column + job.head * args.uses + quad] = values;
}
