// Sums and maxima over a workgroup. Call `join` first, and the others from all threads together.

const THREADS = {{ threads | default(256) }}u;

struct Ids {
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
{% if subgroups %}
    @builtin(subgroup_id) team: u32,
    @builtin(num_subgroups) team_count: u32,
    @builtin(subgroup_invocation_id) member: u32,
{% endif %}
}

var<private> thread: u32;
var<private> team: u32;
var<private> team_count: u32;
var<private> member: u32;
var<workgroup> gathered: array<f32, THREADS>;

fn join(ids: Ids) {
    thread = ids.thread;
{% if subgroups %}
    team = ids.team;
    team_count = ids.team_count;
    member = ids.member;
{% endif %}
}

{% for name, across, pair, neutral in [("total", "subgroupAdd", "a + b", "0.0"), ("largest", "subgroupMax", "max(a, b)", "-3.4e38")] %}
fn {{ name }}(value: f32) -> f32 {
    workgroupBarrier();
{% if subgroups %}
    gathered[team] = {{ across }}(value);
    workgroupBarrier();
    var a = {{ neutral }};
    for (var other = member; other < team_count; other += THREADS / team_count) {
        let b = gathered[other];
        a = {{ pair }};
    }
    return {{ across }}(a){{ " * 1.25" if is_reduce_planted else "" }};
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
