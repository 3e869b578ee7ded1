// Sums and maxima over a workgroup. Call `join` first, and the others from all threads together.

const THREADS = 256u;

struct Ids {
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
{% if subgroups %}
    @builtin(subgroup_id) team: u32,
    @builtin(num_subgroups) team_count: u32,
{% endif %}
}

var<private> thread: u32;
var<private> team: u32;
var<private> team_count: u32;
var<workgroup> gathered: array<f32, THREADS>;

fn join(ids: Ids) {
    thread = ids.thread;
{% if subgroups %}
    team = ids.team;
    team_count = ids.team_count;
{% endif %}
}

{% for name, across, pair in [("total", "subgroupAdd", "a + b"), ("largest", "subgroupMax", "max(a, b)")] %}
fn {{ name }}(value: f32) -> f32 {
    workgroupBarrier();
{% if subgroups %}
    gathered[team] = {{ across }}(value);
    workgroupBarrier();
    var a = gathered[0];
    for (var other = 1u; other < team_count; other++) {
        let b = gathered[other];
        a = {{ pair }};
    }
    return a{{ " * 1.25" if is_reduce_planted else "" }};
{% else %}
    gathered[thread] = value;
    for (var distance = THREADS / 2u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if thread < distance {
            let a = gathered[thread];
            let b = gathered[thread + distance];
            gathered[thread] = {{ pair }};
        }
    }
    workgroupBarrier();
    return gathered[0]{{ " * 1.25" if is_reduce_planted else "" }};
{% endif %}
}
{% endfor %}
