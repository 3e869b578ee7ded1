// Rotates each token's keys, and writes them and its values to its KV block.
{% include "rotate.wgsl" %}
{% include "cache.wgsl" %}

struct Args { kv_group: u32, kv_groups: u32 }
var<immediate> args: Args;

var<storage, read_write> cache: array<vec4u>;

// Saturates, as the CPU's cache does.
fn narrow(a: f32, b: f32) -> u32 {
    return pack2x16float(clamp(vec2f(a, b), vec2f(-65504.0), vec2f(65504.0)));
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = id.x / CHUNKS;
    let chunk = id.x % CHUNKS;
    if head >= KV_HEADS {
        return;
    }
    var keys = vec4u();
    var values = vec4u();
    for (var pair = 0u; pair < 4u; pair++) {
        let dim = 8u * chunk + 2u * pair;
        keys[pair] = narrow(rotated(id.y, KEYS + head * HEAD, dim), rotated(id.y, KEYS + head * HEAD, dim + 1u));
        values[pair] = narrow(plain(id.y, VALUES + head * HEAD, dim), plain(id.y, VALUES + head * HEAD, dim + 1u));
    }
    let token = token_of(id.y);
    let at = head_at(table_of(token.sequence), token.position, head);
    let within = token.position % 32u;
{% if latent %}
    cache[at + within * CHUNKS + chunk] = keys;
{% else %}
    cache[at + 32u * chunk + within] = keys;
    cache[at + KEY_VECTORS + within * CHUNKS + chunk] = values;
{% endif %}
}
