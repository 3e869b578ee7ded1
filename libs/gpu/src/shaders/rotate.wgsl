// Reads heads from the QKV product, with the rotary embedding applied from the plan's table.
{% include "heads.wgsl" %}

const KEYS = {{ keys_column }}u;
const VALUES = {{ values_column }}u;
const STRIDE = {{ qkv_width }}u;

var<storage, read> wide: array<f32>;

fn plain(token: u32, column: u32, dim: u32) -> f32 {
    return select(0.0, wide[token * STRIDE + column + min(dim, HEAD - 1u)], dim < HEAD);
}

fn rotated(token: u32, column: u32, dim: u32) -> f32 {
    let value = plain(token, column, dim);
    if dim >= {{ "ROTATED" if rotates else "0u" }} {
        return value;
    }
    let partner = plain(token, column, {{ "dim ^ 1u" if adjacent else "(dim + ROTATED / 2u) % ROTATED" }});
    let at = record_of(token) + 4u + {{ rope_table }}u + dim;
    return value * bitcast<f32>(plan[at]) + partner * bitcast<f32>(plan[at + ROTATED]);
}
