// Reads heads from the QKV product, with the rotary embedding applied from the plan's table.
{% include "heads.wgsl" %}

const ROTATED_FROM = {{ rope_start }}u;
const ROTATED = {{ rope_dims }}u;
const KEYS = {{ keys_column }}u;
const VALUES = {{ values_column }}u;

var<storage, read> hidden: array<f32>;

fn plain(token: u32, column: u32, dim: u32) -> f32 {
    return select(0.0, hidden[token * STRIDE + column + min(dim, HEAD - 1u)], dim < HEAD);
}

fn rotated(token: u32, column: u32, dim: u32) -> f32 {
    let value = plain(token, column, dim);
{% if rope_dims %}
    // Before the rotated part, the difference wraps around. With a branch, each load would wait for the last.
    let turn = min(dim - ROTATED_FROM, ROTATED - 1u);
    let partner = plain(token, column, ROTATED_FROM + {{ "(turn ^ 1u)" if adjacent else "(turn + ROTATED / 2u) % ROTATED" }});
    let at = {{ rope_table }}u + turn;
    let turned = value * token_input(token, at) + partner * token_input(token, at + ROTATED);
    return select(value, turned, dim - ROTATED_FROM < ROTATED);
{% else %}
    return value;
{% endif %}
}
