// Adds the parts of a product whose runs were shared out among workgroups.

// All but `rows` and `splits` count vectors.
struct Args { rows: u32, len: u32, column: u32, stride: u32, splits: u32 }
var<immediate> args: Args;

var<storage, read> split_sums: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= args.len {
        return;
    }
    var sum = vec4f();
    var split = 0u;
    // Several at a time, so that their loads overlap.
{% for count in [8, 2, 1] %}
    for (; split + {{ count }}u <= args.splits; split += {{ count }}u) {
{% for i in range(count) %}
        sum += split_sums[((split + {{ i }}u) * args.rows + id.y) * args.len + id.x];
{% endfor %}
    }
{% endfor %}
    out[id.y * args.stride + args.column + id.x] = sum;
}
