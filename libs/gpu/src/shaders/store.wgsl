// Rotates each token's keys, and writes them and its values to its KV block.
{% include "rotate.wgsl" %}
{% include "cache.wgsl" %}

struct Args { kv_group: u32, kv_groups: u32 }
var<immediate> args: Args;

// Four values of a token's key or value. They saturate, as in the CPU's cache.
fn four_of(token: u32, head: u32, four: u32, is_key: bool) -> vec4f {
    var floats: vec4f;
    if is_key {
        floats = vec4f({% for i in range(4) %}rotated(token, KEYS + head * HEAD, 4u * four + {{ i }}u), {% endfor %});
    } else {
        floats = vec4f({% for i in range(4) %}plain(token, VALUES + head * HEAD, 4u * four + {{ i }}u), {% endfor %});
    }
    return clamp(floats, vec4f(-{{ largest }}), vec4f({{ largest }}));
}

{% if quantised %}
var<storage, read_write> cache: array<u32>;

// All four threads of a slab work it out, which spares them a barrier.
fn scale_of(token: u32, head: u32, slab: u32, is_key: bool) -> f32 {
    var reach = vec4f();
    for (var four = 8u * slab; four < 8u * slab + 8u; four++) {
        reach = max(reach, abs(four_of(token, head, four, is_key)));
    }
    return max(max(reach.x, reach.y), max(reach.z, reach.w)) / 127.0;
}

fn put(vector: u32, token: u32, head: u32, chunk: u32, is_key: bool, scale: f32) {
    let inverse = select(0.0, 1.0 / scale, scale > 0.0);
    for (var half = 0u; half < 2u; half++) {
        let levels = round(four_of(token, head, 2u * chunk + half, is_key) * inverse);
        cache[2u * vector + half] = pack4xI8(vec4i(clamp(levels, vec4f(-127.0), vec4f(127.0))));
    }
}
{% else %}
var<storage, read_write> cache: array<vec4u>;

fn put(vector: u32, token: u32, head: u32, chunk: u32, is_key: bool, scale: f32) {
    let low = four_of(token, head, 2u * chunk, is_key);
    let high = four_of(token, head, 2u * chunk + 1u, is_key);
    cache[vector] = vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
{% endif %}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = id.x / CHUNKS;
    let chunk = id.x % CHUNKS;
    if head >= KV_HEADS {
        return;
    }
    let token = token_of(id.y);
    let at = head_at(table_of(token.sequence), token.position, head);
    let within = token.position % 32u;
{% if quantised %}
    let slab = chunk / CHUNKS_PER_WORD * CHUNKS_PER_WORD / 4u;
    let second = scale_of(id.y, head, {{ "slab + 1u, true" if latent else "slab, false" }});
    let word = pack2x16float(vec2f(scale_of(id.y, head, slab, true), second));
    if chunk % CHUNKS_PER_WORD == 0u {
        cache[scales_at(at, within, chunk)] = word;
    }
    let scales = own_scales(word, chunk);
{% else %}
    let scales = vec2f(1.0);
{% endif %}
{% if latent %}
    put(at + within * CHUNKS + chunk, id.y, head, chunk, true, scales.x);
{% else %}
    put(at + 32u * chunk + within, id.y, head, chunk, true, scales.x);
    put(at + KEY_VECTORS + within * CHUNKS + chunk, id.y, head, chunk, false, scales.y);
{% endif %}
}
