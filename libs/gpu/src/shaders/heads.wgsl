// The shapes of attention, and the plan's record of each token.

const HEADS = {{ heads }}u;
const KV_HEADS = {{ kv_heads }}u;
const HEAD = {{ head_size }}u;
// A chunk is eight values of a head: one vector of the KV pool.
const CHUNKS = (HEAD + 7u) / 8u;
// The values of latent attention are the start of its keys.
const VALUE = {{ value_size }}u;
const VALUE_CHUNKS = (VALUE + 7u) / 8u;
const STRIDE = {{ qkv_width }}u;
// A head's sums over some positions, then their largest score and their total weight.
const PARTIAL = 2u * VALUE_CHUNKS + 1u;

var<storage, read> plan: array<u32>;

struct Token { sequence: u32, position: u32 }

fn token_of(token: u32) -> Token {
    let at = token * {{ token_words + inputs_width }}u;
    return Token(plan[at], plan[at + 1u]);
}

fn token_input(token: u32, index: u32) -> f32 {
    return bitcast<f32>(plan[token * {{ token_words + inputs_width }}u + {{ token_words }}u + index]);
}
