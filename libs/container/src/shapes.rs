//! The shapes of published models, for benchmarks with seeded weights.

use jitllm_model::*;

pub const SHAPES: [&str; 5] = ["1b", "8b", "hybrid", "moe", "latent"];

/// `1b` is Llama 3.2 1B, `8b` is Llama 3.1 8B, and `hybrid` is Qwen3.5 4B. `moe` has the first
/// quarter of Qwen3 30B-A3B's layers, and `latent` the first quarter of GLM-4.7-Flash's.
pub fn shape(name: &str) -> Option<ModelSpec> {
    let mut spec = match name {
        "1b" => tied(llama(16, 2048, 8192, [32, 8, 64], 128_256)),
        "8b" => llama(32, 4096, 14336, [32, 8, 128], 128_256),
        "hybrid" => hybrid(),
        "moe" => moe(),
        "latent" => latent(),
        _ => return None,
    };
    spec.name = format!("synthetic-{name}");
    Some(spec)
}

fn llama(
    layers: usize,
    width: usize,
    ffn_width: usize,
    [heads, kv_heads, head_size]: [usize; 3],
    vocab_size: usize,
) -> ModelSpec {
    let shape = LlamaShape {
        layers,
        width,
        ffn_width,
        heads,
        kv_heads,
        head_size,
        vocab_size,
        context: 131_072,
        norm_epsilon: 1e-5,
        rope: Rope::plain(500_000.0, head_size, RopePairing::Adjacent),
    };
    ModelSpec::llama(String::new(), shape)
}

fn tied(mut spec: ModelSpec) -> ModelSpec {
    spec.head.output = HeadOutput::Logits {
        tied: true,
        scale: 1.0,
    };
    spec
}

fn hybrid() -> ModelSpec {
    let mut spec = tied(llama(32, 2560, 9216, [16, 4, 256], 248_320));
    spec.ropes[0].dims = 64;
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::PerHead);
        attention.is_gated = true;
    }
    for period in spec.layers.chunks_mut(4) {
        for layer in &mut period[..3] {
            layer.mixer = Mixer::GatedDelta(ScanSpec {
                heads: 32,
                key_heads: 16,
                key_size: 128,
                value_size: 128,
                head_order: HeadOrder::Grouped,
                taps: 4,
                has_conv_bias: false,
            });
        }
    }
    spec
}

fn moe() -> ModelSpec {
    let mut spec = llama(12, 2048, 768, [32, 4, 128], 151_936);
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::PerHead);
    }
    spec.use_experts(
        Experts {
            count: 128,
            used: 8,
        },
        Routing::SoftmaxOverUsed,
    );
    spec
}

fn latent() -> ModelSpec {
    let mut spec = llama(12, 2048, 1536, [20, 1, 256], 154_880);
    spec.ropes[0].dims = 64;
    for attention in spec.attentions_mut() {
        attention.latent = Some(Latent {
            query_rank: Some(768),
            kv_rank: 512,
            rope_size: 64,
            value_size: 256,
        });
    }
    spec.use_experts(
        Experts { count: 64, used: 4 },
        Routing::Sigmoid(SigmoidRouting::PLAIN),
    );
    for moe in spec.mixtures_mut() {
        moe.shared = Some(SharedExpert {
            width: 1536,
            is_weighed: false,
        });
    }
    spec.layers[0].ffn = FeedForward::Dense(MlpSpec {
        width: 10_240,
        ..*spec.layers[0].ffn.mlp()
    });
    spec
}
