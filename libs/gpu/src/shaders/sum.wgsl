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
    for (var split = 0u; split < args.splits; split++) {
        sum += split_sums[(split * args.rows + id.y) * args.len + id.x];
    }
    out[id.y * args.stride + args.column + id.x] = sum;
}
