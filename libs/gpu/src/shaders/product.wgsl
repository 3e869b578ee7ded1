// What both matrix products share: their buffers, and which rows a workgroup multiplies.
{% include "weights.wgsl" %}

const TOKENS = {{ tokens }}u;

// `column` and `stride` are those of the output, in vectors. `uses` output rows share an input row.
// With a matrix for each head, `uses` is the distance between their results, and the experts are heads.
struct Args { rows: u32, panels: u32, column: u32, stride: u32, first_expert: u32, experts: u32, uses: u32 }
var<immediate> args: Args;

var<storage, read_write> out: array<vec4f>;
{% if packed %}
var<storage, read> input_codes: array<vec4u>;
var<storage, read> input_scales: array<vec2f>;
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

fn output_at(job: Job, token: u32) -> u32 {
    return output_row(job, token) * args.stride + args.column + job.head * args.uses;
}
