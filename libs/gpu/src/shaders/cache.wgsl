// Finds keys and values in the KV pool. The including kernel's `args` have `kv_group` and `kv_groups`.

// The distance between blocks, in vectors.
const BLOCK_VECTORS = {{ block_vectors }}u;

var<storage, read> tables: array<u32>;

// Where the layer's block table starts, for one of the step's sequences. Adding to it may wrap around.
fn table_of(sequence: u32) -> u32 {
    return tables[sequence * args.kv_groups + args.kv_group];
}

// A block has, for each KV head, the keys by chunk and then position, and the values by position and then chunk.
fn head_at(table: u32, position: u32, head: u32) -> u32 {
    return tables[table + position / 32u] * BLOCK_VECTORS + head * 64u * CHUNKS;
}
