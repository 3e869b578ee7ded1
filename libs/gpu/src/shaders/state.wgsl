// Finds a chunk's tokens, and a piece of its recurrent state before and after the step. `StateShape` has the layout.

struct Args { kv_group: u32, kv_groups: u32, chunks: u32 }
var<immediate> args: Args;

var<storage, read> plan: array<u32>;
var<storage, read> tables: array<u32>;
var<storage, read_write> cache: array<f32>;

// A chunk that starts its sequence has no state before it.
struct Chunk { first_token: u32, end_token: u32, has_state: bool, before: u32, after: u32 }

fn chunk_of(index: u32, piece: u32) -> Chunk {
    let record = args.chunks + 4u * index;
    let entry = tables[index * args.kv_groups + args.kv_group] + piece / {{ pieces_per_block }}u;
    let within = {{ layer_offset // 4 }}u + piece % {{ pieces_per_block }}u * {{ 16 * piece_lines }}u;
    return Chunk(
        plan[record],
        plan[record] + plan[record + 1u],
        plan[record + 2u] > 0u,
        tables[entry] * {{ block_bytes // 4 }}u + within,
        tables[entry + {{ state_blocks }}u] * {{ block_bytes // 4 }}u + within,
    );
}

// With a branch, each load would wait for the last.
fn state_before(chunk: Chunk, at: u32) -> f32 {
    return select(0.0, cache[chunk.before + at], chunk.has_state);
}
