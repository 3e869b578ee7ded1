//! Tensor names. They follow GGUF's, except that each expert is a tensor of its own.

pub const EMBEDDING: &str = "token_embd.weight";
pub const POSITIONS: &str = "position_embd.weight";
pub const TOKEN_TYPE: &str = "token_types.weight";
pub const OUTPUT_NORM: &str = "output_norm.weight";
pub const OUTPUT: &str = "output.weight";

pub const ATTN_NORM: &str = "attn_norm";
pub const ATTN_Q: &str = "attn_q";
pub const ATTN_K: &str = "attn_k";
pub const ATTN_V: &str = "attn_v";
pub const ATTN_OUTPUT: &str = "attn_output";
pub const ATTN_Q_NORM: &str = "attn_q_norm";
pub const ATTN_K_NORM: &str = "attn_k_norm";
pub const POST_ATTN_NORM: &str = "post_attention_norm";
pub const POST_FFN_NORM: &str = "post_ffw_norm";
pub const FFN_NORM: &str = "ffn_norm";
pub const FFN_ROUTER: &str = "ffn_gate_inp";
pub const FFN_GATE: &str = "ffn_gate";
pub const FFN_UP: &str = "ffn_up";
pub const FFN_DOWN: &str = "ffn_down";

/// The bias that goes with a matrix or a norm.
pub fn bias_of(name: &str) -> String {
    format!("{}.bias", name.strip_suffix(".weight").unwrap_or(name))
}

pub fn in_layer(layer: usize, part: &str) -> String {
    format!("blk.{layer}.{part}.weight")
}

pub fn in_expert(layer: usize, expert: usize, part: &str) -> String {
    format!("blk.{layer}.{part}.{expert}.weight")
}
