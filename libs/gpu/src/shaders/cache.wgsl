// Finds keys and values in the KV pool. The including kernel's `args` have `kv_group` and `kv_groups`.

{% set vector_bytes = 8 if quantised else 16 %}
// The distance between blocks, in vectors.
const BLOCK_VECTORS = {{ block_bytes // vector_bytes }}u;
// The vectors of keys in a head of a block. A latent head has only the form of values.
const KEY_VECTORS = {{ 0 if latent else 32 }}u * CHUNKS;
const SCALES = KEY_VECTORS + 32u * CHUNKS;
{% if quantised %}
// Four chunks are a slab, and share a scale. A word has a key's scale and its value's, or those of two latent slabs.
const CHUNKS_PER_WORD = {{ 8 if latent else 4 }}u;
const HEAD_VECTORS = SCALES + 16u * ((CHUNKS + CHUNKS_PER_WORD - 1u) / CHUNKS_PER_WORD);

// In words. `head` is from `head_at`.
fn scales_at(head: u32, position: u32, chunk: u32) -> u32 {
    return 2u * (head + SCALES) + chunk / CHUNKS_PER_WORD * 32u + position % 32u;
}

// Of the two in that word: the key's, and the value's.
fn own_scales(word: u32, chunk: u32) -> vec2f {
    return {{ "vec2f(unpack2x16float(word)[chunk / 4u % 2u])" if latent else "unpack2x16float(word)" }};
}
{% else %}
const HEAD_VECTORS = SCALES;
{% endif %}

var<storage, read> tables: array<u32>;

// Where the layer's block table starts, for one of the step's sequences. Adding to it may wrap around.
fn table_of(sequence: u32) -> u32 {
    return tables[sequence * args.kv_groups + args.kv_group];
}

// A block has, for each KV head, the keys by chunk and then position, and the values by position and then chunk.
// Any scales follow, by word and then position.
fn head_at(table: u32, position: u32, head: u32) -> u32 {
    return tables[table + position / 32u] * BLOCK_VECTORS + {{ layer_offset // vector_bytes }}u + head * HEAD_VECTORS;
}
