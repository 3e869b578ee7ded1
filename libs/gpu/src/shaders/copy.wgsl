// Copies one slot of a KV block. A copy command may not have one buffer at both ends.

struct Args { source: u32, destination: u32, vectors: u32 }
var<immediate> args: Args;

var<storage, read_write> cache: array<vec4u>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < args.vectors {
        cache[args.destination * args.vectors + id.x] = cache[args.source * args.vectors + id.x];
    }
}
