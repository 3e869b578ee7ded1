// One panel times up to eight tokens. The threads share out the runs, and each unpacks its weights once.
{% include "product.wgsl" %}

const THREADS = {{ threads }}u;

var<workgroup> partial: array<vec4f, THREADS / {{ [least_subgroup, 16] | min if subgroups else 4 }}u * 4u * TOKENS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
{% with by_subgroups = subgroups %}{% include "threads.wgsl" %}{% endwith %}
{% if not subgroups %}
    let team_size = 4u;
    let team = thread / team_size;
    let member = thread % team_size;
{% endif %}
    let job = job_of(args.first_job + group.y);
    if job.count == 0u {
        return;
    }
    let panel = job.first_panel + group.x;
    let quad = thread % 4u;
{% for t in range(tokens) %}
    let start{{ t }} = first_input_run(job, {{ t }}u);
    var sum{{ t }} = vec4f();
{% endfor %}

    let end = first_run_of(group.z + 1u);
    for (var run = first_run_of(group.z) + thread / 4u; run < end; run += THREADS / 4u) {
        let scales = scales_of(panel, run, quad);
{% if variant == "int8" %}
        let codes = array({% for word in range(8) %}codes_of(panel, run, quad, {{ word }}u), {% endfor %});
{% for t in range(tokens) %}
        let at{{ t }} = start{{ t }} + run;
        sum{{ t }} += run_product(
            codes, scales, input_codes[2u * at{{ t }}], input_codes[2u * at{{ t }} + 1u], input_scales[at{{ t }}],
        );
{% endfor %}
{% else %}
        for (var word = 0u; word < 8u; word++) {
            let columns = columns_of(panel, run, quad, word, scales);
{% for t in range(tokens) %}
            sum{{ t }} += columns * input[(start{{ t }} + run) * 8u + word];
{% endfor %}
        }
{% endif %}
    }

{% if subgroups %}
    for (var distance = 4u; distance < team_size; distance *= 2u) {
{% for t in range(tokens) %}
        sum{{ t }} += subgroupShuffleXor(sum{{ t }}, distance);
{% endfor %}
    }
{% endif %}
    if member < 4u {
{% for t in range(tokens) %}
        partial[(team * TOKENS + {{ t }}u) * 4u + quad] = sum{{ t }};
{% endfor %}
    }
    workgroupBarrier();
    if thread < 4u * job.count {
        var sum = vec4f();
        for (var other = 0u; other < THREADS / team_size; other++) {
            sum += partial[other * TOKENS * 4u + thread];
        }
        put(job, group.z, thread / 4u, group.x * 4u + quad, sum);
    }
}
