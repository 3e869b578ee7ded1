// Reads a buffer once, to measure the memory's bandwidth.

var<storage, read> weights: array<vec4u>;
var<storage, read_write> out: array<vec4u>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var seen = vec4u();
{% for i in range(16) %}
    seen |= weights[(group.x * 16u + {{ i }}u) * 256u + thread];
{% endfor %}
    // The buffer is all zeros, which the compiler cannot know.
    if any(seen != vec4u()) {
        out[0] = seen;
    }
}
