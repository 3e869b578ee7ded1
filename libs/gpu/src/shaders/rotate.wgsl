// Reads heads from the QKV product, with the rotary embedding applied from the plan's table.
{% include "heads.wgsl" %}

const ROTATED = {{ rope_dims }}u;
const KEYS = {{ keys_column }}u;
const VALUES = {{ values_column }}u;
const STRIDE = {{ qkv_width }}u;

var<storage, read> hidden: array<f32>;

fn plain(token: u32, column: u32, dim: u32) -> f32 {
    return select(0.0, hidden[token * STRIDE + column + min(dim, HEAD - 1u)], dim < HEAD);
}

fn rotated(token: u32, column: u32, dim: u32) -> f32 {
    let value = plain(token, column, dim);
{% if rope_dims %}
    if dim >= ROTATED {
        return value;
    }
    let partner = plain(token, column, {{ "dim ^ 1u" if adjacent else "(dim + ROTATED / 2u) % ROTATED" }});
    let at = record_of(token) + 4u + {{ rope_table }}u + dim;
    return value * bitcast<f32>(plan[at]) + partner * bitcast<f32>(plan[at + ROTATED]);
{% else %}
    return value;
{% endif %}
}
