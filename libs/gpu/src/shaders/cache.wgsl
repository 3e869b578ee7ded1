// Finds keys and values in the KV pool. The including kernel's `args` have `kv_group` and `kv_groups`.

// The distance between blocks, in vectors.
const BLOCK_VECTORS = {{ block_bytes // 16 }}u;
// The vectors of keys in a head of a block. A latent head has only the form of values.
const KEY_VECTORS = {{ 0 if latent else 32 }}u * CHUNKS;

var<storage, read> tables: array<u32>;

// Where the layer's block table starts, for one of the step's sequences. Adding to it may wrap around.
fn table_of(sequence: u32) -> u32 {
    return tables[sequence * args.kv_groups + args.kv_group];
}

// A block has, for each KV head, the keys by chunk and then position, and the values by position and then chunk.
fn head_at(table: u32, position: u32, head: u32) -> u32 {
    return tables[table + position / 32u] * BLOCK_VECTORS + {{ layer_offset // 16 }}u + head * (KEY_VECTORS + 32u * CHUNKS);
}
