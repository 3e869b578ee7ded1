//! Tensor names. They follow GGUF's, except that each expert is a tensor of its own, and that
//! matrices which GGUF fuses are apart.

pub const EMBEDDING: &str = "token_embd.weight";
pub const POSITIONS: &str = "position_embd.weight";
pub const TOKEN_TYPE: &str = "token_types.weight";
pub const SECOND_TOKEN_TYPE: &str = "token_types.1.weight";
pub const LAYER_INPUT_TABLE: &str = "per_layer_token_embd.weight";
pub const LAYER_INPUT_PROJECTION: &str = "per_layer_model_proj.weight";
pub const LAYER_INPUT_NORM: &str = "per_layer_proj_norm.weight";
pub const OUTPUT_NORM: &str = "output_norm.weight";
pub const OUTPUT: &str = "output.weight";

pub const ATTN_NORM: &str = "attn_norm";
pub const ATTN_Q: &str = "attn_q";
pub const ATTN_K: &str = "attn_k";
pub const ATTN_V: &str = "attn_v";
pub const ATTN_OUTPUT: &str = "attn_output";
pub const ATTN_Q_NORM: &str = "attn_q_norm";
pub const ATTN_K_NORM: &str = "attn_k_norm";
pub const ATTN_GATE: &str = "attn_gate";
pub const ATTN_SINKS: &str = "attn_sinks";
pub const POST_ATTN_NORM: &str = "post_attention_norm";
pub const POST_FFN_NORM: &str = "post_ffw_norm";
pub const FFN_NORM: &str = "ffn_norm";
pub const FFN_ROUTER: &str = "ffn_gate_inp";
pub const FFN_GATE: &str = "ffn_gate";
pub const FFN_UP: &str = "ffn_up";
pub const FFN_DOWN: &str = "ffn_down";

// Latent attention. The last two are a matrix for each head.
pub const ATTN_Q_LATENT: &str = "attn_q_a";
pub const ATTN_Q_LATENT_NORM: &str = "attn_q_a_norm";
pub const ATTN_KV_LATENT: &str = "attn_kv_a";
pub const ATTN_KV_LATENT_NORM: &str = "attn_kv_a_norm";
pub const ATTN_K_ROTATED: &str = "attn_k_rope";
pub const ATTN_K_HEAD: &str = "attn_k_b";
pub const ATTN_V_HEAD: &str = "attn_v_b";

// Recurrent mixers.
/// What the convolution takes in.
pub const SSM_IN: &str = "ssm_in";
/// What a short convolution's input is multiplied by.
pub const SSM_IN_GATE: &str = "ssm_in_gate";
/// What the mixer's result is multiplied by.
pub const SSM_GATE: &str = "ssm_gate";
/// A vector with the weights of all channels for one token after another, oldest first.
pub const SSM_CONV: &str = "ssm_conv1d";
/// A head's decay is `exp(rate * softplus(step + step bias))`.
pub const SSM_STEP: &str = "ssm_alpha";
pub const SSM_RATE: &str = "ssm_a";
pub const SSM_STRENGTH: &str = "ssm_beta";
/// Mamba-2 adds this much of a head's value to its result.
pub const SSM_SKIP: &str = "ssm_d";
pub const SSM_NORM: &str = "ssm_norm";
pub const SSM_OUT: &str = "ssm_out";

// Mixtures of experts.
pub const ROUTER_CORRECTION: &str = "exp_probs_b";
pub const ROUTER_NORM: &str = "ffn_gate_inp_norm";
pub const EXPERT_SCALES: &str = "ffn_exps_scale";
pub const EXPERTS_NORM: &str = "pre_ffw_norm_2";
pub const POST_EXPERTS_NORM: &str = "post_ffw_norm_2";
pub const SHARED_GATE: &str = "ffn_gate_shexp";
pub const SHARED_UP: &str = "ffn_up_shexp";
pub const SHARED_DOWN: &str = "ffn_down_shexp";
pub const SHARED_ROUTER: &str = "ffn_gate_inp_shexp";
pub const POST_SHARED_NORM: &str = "post_ffw_norm_1";

// The network that takes in a layer's own input.
pub const LAYER_INPUT_GATE: &str = "inp_gate";
pub const LAYER_INPUT_DOWN: &str = "proj";
pub const POST_LAYER_INPUT_NORM: &str = "post_norm";

// A prediction head, beside its layer: the norms of its two inputs, the matrix that joins them, and
// the norm of its result.
pub const PREDICTION_EMBEDDING_NORM: &str = "nextn.enorm";
pub const PREDICTION_HIDDEN_NORM: &str = "nextn.hnorm";
pub const PREDICTION_INPUT: &str = "nextn.eh_proj";
pub const PREDICTION_NORM: &str = "nextn.shared_head_norm";

/// A tower's tensors. Its layers and its positions are named as a model's, and all get the prefix.
pub mod tower {
    pub const PREFIX: &str = "v.";
    pub const PATCHES: &str = "patch_embd.weight";

    pub const PATCH_NORM: &str = "patch_norm";
    /// The scale of a standardisation, whose bias is subtracted before.
    pub const STANDARD: &str = "std";
    pub const NORM: &str = "norm";
    pub const UP: &str = "up";
    pub const OUTPUT: &str = "output";

    /// Merger 0 is the main one, and those of the taps follow.
    pub fn in_merger(index: usize, part: &str) -> String {
        format!("merger.{index}.{part}.weight")
    }
}

/// The matrix of a layer after pooling.
pub fn pooled(layer: usize) -> String {
    format!("pooled.{layer}.weight")
}

pub fn pooled_norm(layer: usize) -> String {
    format!("pooled.{layer}.norm.weight")
}

/// The bias that goes with a matrix or a norm.
pub fn bias_of(name: &str) -> String {
    format!("{}.bias", name.strip_suffix(".weight").unwrap_or(name))
}

pub fn in_layer(layer: usize, part: &str) -> String {
    format!("blk.{layer}.{part}.weight")
}

/// Also for the matrix of one head.
pub fn in_expert(layer: usize, expert: usize, part: &str) -> String {
    format!("blk.{layer}.{part}.{expert}.weight")
}
