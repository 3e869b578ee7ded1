#!/usr/bin/env python3
"""Make a tiny checkpoint and GGUF of each family, and record what transformers and gguf compute.

Needs the Python packages torch and transformers (version 5), and llama.cpp's source for its converter and gguf package.
"""

import argparse
import importlib
import json
import shutil
import string
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, BertTokenizer
from transformers.modeling_layers import MtpModel

ROOT = Path(__file__).parent.parent
OUT = ROOT / "integration-tests/families"
SHARED_TOKENIZER = ROOT / "integration-tests/reference/llama-bpe"
# Past every window and original context, and past the 256 positions of a span.
POSITIONS, ORIGINAL, WINDOW = 300, 64, 37
# A recurrent state has time to drift, and attention merges three spans.
MORE_POSITIONS = 620
TEXTS = [
    "A cat.",
    "Zoë's café in São Paulo sells 12 teas, 你好!",
    "The tide came in, and the boats rose with it. " * 7,
]
PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2"
QUANTISED = [
    "q8_0",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
]
SIZES = {
    "vocab_size": 384, "hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3,
    "max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1,
}  # fmt: skip


def rope(kind: str, theta: float = 1e4, **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


@dataclass
class Family:
    model_type: str
    settings: dict[str, Any]
    # Each breaks one feature: a change to config.json, or a part of the names of tensors to fill with zeros.
    breaks: list[dict[str, Any] | str]
    pooling: str = ""
    has_gguf: bool = True
    sizes: dict[str, Any] = field(default_factory=lambda: {**SIZES, "num_key_value_heads": 1})
    positions: int = POSITIONS
    # With it, keeping KV in f16 decides no tie of a router, and moves no result by the tests' tolerance.
    seed: int = 2
    # The settings of a model whose only layer is like the prediction head's.
    head: dict[str, Any] | None = None


def longer(
    model_type: str, settings: dict[str, Any], breaks: list[dict[str, Any] | str], seed: int = 2
) -> Family:
    settings = {"max_position_embeddings": 1024, **settings}
    return Family(model_type, settings, breaks, positions=MORE_POSITIONS, seed=seed)


YARN = rope("yarn", factor=8.0, original_max_position_embeddings=ORIGINAL)
LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=ORIGINAL
)
FACTORS: dict[str, Any] = {
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.2, 3.0, 7.0],
    "partial_rotary_factor": 0.5,
}
LONG_ROPE = rope("longrope", original_max_position_embeddings=ORIGINAL, **FACTORS)
GLOBAL, LOCAL = (
    rope("linear", 1e5, factor=4.0)["rope_parameters"],
    rope("default", 500.0)["rope_parameters"],
)
GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
PLAIN, NO_WINDOW = rope("default"), {"sliding_window": 512}
DELTA = {
    "num_hidden_layers": 5, "head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_key_head_dim": 11, "linear_value_head_dim": 19, "linear_conv_kernel_dim": 4,
}  # fmt: skip
DELTA_BREAKS: list[dict[str, Any] | str] = ["A_log", "dt_bias", rope("default", partial_rotary_factor=0.5)]
SHARED = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 26,
}
GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 10,
    "global_head_dim": 24, "sliding_window": WINDOW, "final_logit_softcapping": 4.0,
    "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 384,
}  # fmt: skip
KEYS_AS_VALUES = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1, "attention_k_eq_v": True}  # fmt: skip
SIGMOID = {
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 22, "n_routed_experts": 6,
    "num_experts_per_tok": 2, "routed_scaling_factor": 1.7,
}  # fmt: skip
SIGMOID_BREAKS: list[dict[str, Any] | str] = ["correction", "shared_experts", {"routed_scaling_factor": 1.0}]
LATENT = {
    "num_key_value_heads": 3, "q_lora_rank": 17, "kv_lora_rank": 21, "qk_rope_head_dim": 6, "qk_nope_head_dim": 9,
    "v_head_dim": 13,
}  # fmt: skip
WEIGHTED_YARN = {**YARN["rope_parameters"], "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
CONVOLUTIONS = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
MAMBA = {
    **GRANITE, "num_hidden_layers": 4, "layer_types": ["mamba", "mamba", "attention", "mamba"], "mamba_n_heads": 4,
    "mamba_n_groups": 2, "mamba_d_state": 7, "shared_intermediate_size": 26, "position_embedding_type": "nope",
}  # fmt: skip
ALL_EXPERTS = {"first_k_dense_replace": 0}
FAMILIES = {
    "llama2": Family("llama", {**rope("linear", factor=4.0), "attention_bias": True, "mlp_bias": True}, [PLAIN, "up_proj.bias", "o_proj.bias"]),
    "llama3": Family("llama", {**LLAMA3, "tie_word_embeddings": True}, [PLAIN]),
    "mistral": Family("mistral", {"sliding_window": WINDOW, "head_dim": 10}, [{"sliding_window": WINDOW + 1}]),
    "mixtral": Family("mixtral", {"num_local_experts": 5}, [{"num_experts_per_tok": 3}]),
    "qwen2": Family("qwen2", YARN, [PLAIN, "k_proj.bias"]),
    "qwen2-window": Family(
        "qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}, [NO_WINDOW], has_gguf=False
    ),
    "qwen3": Family("qwen3", {**YARN, "head_dim": 20}, [PLAIN, "q_norm"]),
    "qwen3-moe": Family(
        "qwen3_moe",
        {"head_dim": 14, "moe_intermediate_size": 22, "num_experts": 7, "num_experts_per_tok": 3, "norm_topk_prob": True},
        [{"norm_topk_prob": False}, "k_norm"],
    ),
    "qwen3-moe-unnormalised": Family(
        "qwen3_moe", {"moe_intermediate_size": 22, "num_experts": 4, "num_experts_per_tok": 2}, [{"norm_topk_prob": True}], has_gguf=False
    ),
    "gemma3": Family(
        "gemma3_text",
        {
            "num_hidden_layers": 7, "head_dim": 20, "query_pre_attn_scalar": 20, "sliding_window": WINDOW,
            "rope_parameters": {"full_attention": GLOBAL, "sliding_attention": LOCAL},
        },
        [
            NO_WINDOW, {"hidden_activation": "silu"}, {"query_pre_attn_scalar": 12}, "post_feedforward",
            {"rope_parameters": {"full_attention": GLOBAL}},
        ],
    ),
    "phi3": Family(
        "phi3",
        {**LONG_ROPE, "original_max_position_embeddings": ORIGINAL, "sliding_window": WINDOW},
        [NO_WINDOW, {"original_max_position_embeddings": 512}, rope("default", partial_rotary_factor=0.5)],
    ),
    "granite": Family("granite", GRANITE, [{name: 1.0} for name in GRANITE]),
    "granite-moe": Family("granitemoe", {**GRANITE, "num_local_experts": 5}, [{"num_experts_per_tok": 1}]),
    "smollm3": Family("smollm3", {"num_hidden_layers": 5}, [{"no_rope_layers": [1] * 5}]),
    # With only one KV head, a norm of the keys over all heads would equal a norm of each head.
    "olmo2": Family(
        "olmo2", {"num_attention_heads": 6, "num_key_value_heads": 2}, ["q_norm", "k_norm", "post_attention", "post_feedforward"]
    ),
    "qwen35": longer("qwen3_5_text", DELTA, [*DELTA_BREAKS, "in_proj_b"]),
    "qwen35-moe": longer("qwen3_5_moe_text", {**DELTA, **SHARED}, ["shared_expert_gate", "shared_expert.up"]),
    "qwen3-next": longer("qwen3_next", {**DELTA, **SHARED}, [*DELTA_BREAKS, "in_proj_ba"], seed=4),
    "gemma4-edge": longer(
        "gemma4_text",
        {
            **GEMMA4, "num_hidden_layers": 7, "num_kv_shared_layers": 3, "use_double_wide_mlp": True,
            "layer_types": ["sliding_attention"] * 3 + ["full_attention"] + ["sliding_attention"] * 2 + ["full_attention"],
            "hidden_size_per_layer_input": 7,
        },
        ["embed_tokens_per_layer", "per_layer_model_projection", {"final_logit_softcapping": None}, NO_WINDOW],
        seed=8,
    ),
    "gemma4": longer("gemma4_text", {**GEMMA4, **KEYS_AS_VALUES}, [{"final_logit_softcapping": 30.0}, NO_WINDOW]),
    "gemma4-moe": longer(
        "gemma4_text",
        {**GEMMA4, **KEYS_AS_VALUES, "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
        ["per_expert_scale", "router.scale", "layernorm_1"],
        seed=5,
    ),
    "gpt-oss": longer(
        "gpt_oss",
        {
            "num_hidden_layers": 3, "head_dim": 10, "sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2,
            "rope_parameters": {**YARN["rope_parameters"], "truncate": False},
        },
        ["sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias", {"swiglu_limit": 70.0}, NO_WINDOW],
    ),
    "glm4-moe": longer("glm4_moe", {**SIGMOID, "head_dim": 20, "attention_bias": True, "use_qk_norm": True}, [*SIGMOID_BREAKS, "q_norm"]),
    "glm4-moe-lite": longer("glm4_moe_lite", {**SIGMOID, **LATENT}, [*SIGMOID_BREAKS, {"rope_interleave": False}]),
    "deepseek-v3": longer(
        "deepseek_v3",
        {**SIGMOID, **LATENT, "n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2, "rope_parameters": WEIGHTED_YARN},
        [*SIGMOID_BREAKS, {"topk_group": 3}, {"norm_topk_prob": False}, YARN],
        seed=3,
    ),
    "minimax-m2": longer(
        "minimax_m2",
        {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "rotary_dim": 6, "num_local_experts": 5, "num_experts_per_tok": 2},
        ["correction", "k_norm"],
    ),
    "ministral3": longer(
        "ministral3",
        {"head_dim": 10, "rope_parameters": {**WEIGHTED_YARN, "llama_4_scaling_beta": 0.1}},
        [{"rope_parameters": {**WEIGHTED_YARN, "llama_4_scaling_beta": 0.0}}],
    ),
    "lfm2": longer("lfm2", {**CONVOLUTIONS, "block_multiple_of": 5}, ["conv.conv", "q_layernorm"]),
    "lfm2-moe": longer(
        "lfm2_moe", {**CONVOLUTIONS, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}, ["expert_bias"]
    ),
    "granite4": longer("granitemoehybrid", {**MAMBA, "num_local_experts": 0, "num_experts_per_tok": 0}, ["A_log", "dt_bias", "mamba.D", "conv1d.bias", {"position_embedding_type": "rope"}]),
    "granite4-moe": longer("granitemoehybrid", {**MAMBA, "num_local_experts": 5}, ["shared_mlp"]),
    "qwen35-mtp": Family(
        "qwen3_5_text", {**DELTA, "num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2, "mtp_num_hidden_layers": 1}, [], head={"layer_types": ["full_attention"]}
    ),
    "glm4-moe-mtp": Family("glm4_moe", {**SIGMOID, "head_dim": 20, "attention_bias": True, "use_qk_norm": True}, [], head=ALL_EXPERTS),
    "deepseek-v3-mtp": Family("deepseek_v3", {**SIGMOID, **LATENT, "n_group": 1, "topk_group": 1}, [], has_gguf=False, head=ALL_EXPERTS),
    "qwen3-embedding": Family("qwen3", {"head_dim": 20}, ["q_norm"], "lasttoken"),
    "bert": Family("bert", {}, ["token_type", "LayerNorm.bias", {"hidden_act": "silu"}], "mean_tokens", sizes=SIZES),
    "roberta": Family("roberta", {"max_position_embeddings": 514}, [{"pad_token_id": 0}], "cls_token", False, SIZES),
    "distilbert": Family("distilbert", {"hidden_dim": 50}, ["position_embeddings"], "mean_tokens", False, SIZES),
}  # fmt: skip


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def randomise(model: Any) -> None:
    """The default initialisation is so small that wrong attention or RoPE would barely move a logit."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            is_router = "router" in name or name.endswith(".gate.weight")
            weight.normal_(0, (4 if is_router else 1) * weight.shape[-1] ** -0.5)
            # Large enough to be clamped, with results of the usual size.
            if model.config.model_type == "gpt_oss" and ".experts." in name:
                weight.mul_(5 if name.endswith("gate_up_proj") else 1 if name.endswith("bias") else 0.04)
        elif name.endswith("A_log"):
            # Some heads forget within a few tokens, and others take hundreds.
            weight.uniform_(-6, 0)
        elif name.endswith("bias") or model.config.model_type == "gemma3_text":
            weight.uniform_(-0.5, 0.5)
        elif model.config.model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name:
            # llama.cpp's converter adds one to these norms in f16, which must not round them.
            weight.uniform_(-0.5, 0.5).mul_(512).round_().div_(512)
        else:
            weight.uniform_(0.5, 1.5)
            # Gemma 4 has no other scale for its scores, and its trained weights are as small.
            if model.config.model_type == "gemma4_text" and "k_norm" in name:
                weight.mul_(len(weight) ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.uniform_(-0.3, 0.3)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def write_tokenizer(folder: Path, family: Family) -> None:
    if family.model_type in ("bert", "distilbert"):
        pieces = [start + letter for start in ("", "##") for letter in string.ascii_lowercase + string.digits]
        words = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *pieces,
            *".,'!你",
            "the",
            "tide",
            "boat",
            "##ose",
        ]
        BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
        return
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(SHARED_TOKENIZER / name, folder)
    if family.pooling:
        tokenizer, end = json.loads((folder / "tokenizer.json").read_text()), ["<|im_end|>", 2]
        tokenizer["post_processor"] = {"type": "RobertaProcessing", "cls": ["<|endoftext|>", 0], "sep": end}
        tokenizer["post_processor"] |= {"trim_offsets": True, "add_prefix_space": False}
        write_json(folder / "tokenizer.json", tokenizer)


def write_gguf(folder: Path, family: Family, out: Path) -> None:
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    config = json.loads((folder / "config.json").read_text())
    if family.model_type == "granitemoehybrid":
        # It knows the layers by the names that published checkpoints have for them.
        write_json(folder / "config.json", {**config, "layer_types": family.settings["layer_types"]})
    kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    kind.no_mtp = family.head is None
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_F16, out)
    converter = getattr(converter, "impl", converter)
    # It knows only published tokenizers, and expects each family's own.
    converter.get_vocab_base_pre = lambda _: "bert-bge" if family.model_type == "bert" else "smollm"
    if family.model_type != "bert":
        converter.set_vocab = converter._set_vocab_gpt2
    # It leaves these out.
    if family.model_type == "mistral":
        converter.gguf_writer.add_sliding_window(config["sliding_window"])
    converter.write()


def logprobs(model: Any, tokens: list[int]) -> list[float]:
    scores = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return [round(float(scores[position, token]), 4) for position, token in enumerate(tokens[1:])]


def add_head(folder: Path, family: Family) -> None:
    """Adds a prediction head to the checkpoint, under the names that published ones have."""
    settings = {**family.sizes, **family.settings, **(family.head or {}), "num_hidden_layers": 1}
    donor = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.model_type, **settings))
    randomise(donor)
    donor.to(torch.float16).save_pretrained(folder / "donor")
    own = load_file(folder / "donor/model.safetensors")
    shutil.rmtree(folder / "donor")
    tensors = load_file(folder / "model.safetensors")
    width = family.sizes["hidden_size"]
    norm = own["model.norm.weight"]
    parts = [norm.roll(1), norm.roll(2), (torch.randn(width, 2 * width) * (2 * width) ** -0.5).half(), norm]
    if family.model_type.startswith("qwen"):
        start, layer = "mtp.", "mtp.layers.0."
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    else:
        start = layer = f"model.layers.{family.settings['num_hidden_layers']}."
        names = ["enorm", "hnorm", "eh_proj", "shared_head.norm", "embed_tokens", "shared_head.head"]
        parts += [tensors["model.embed_tokens.weight"].clone(), tensors["lm_head.weight"].clone()]
    tensors |= {f"{start}{name}.weight": part for name, part in zip(names, parts, strict=True)}
    tensors |= {name.replace("model.layers.0.", layer): own[name] for name in own if ".layers." in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def draft_logprobs(model: Any, tokens: list[int]) -> list[float]:
    """Of each token from the third on. The last comes from the head's own state, as a second guess does."""
    model.config.num_mtp_layers = 1
    if getattr(model.config, "layer_types", None):
        model.config.mtp_layer_types = ["full_attention"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{model.config.num_hidden_layers}\."]
    head = MtpModel.from_pretrained(model)

    def follow(states: Any) -> Any:
        positions = torch.arange(1, states.shape[1] + 1)[None]
        return head.forward_layer(0, states, positions, None, input_ids=torch.tensor(tokens)[positions])

    states = model.model(torch.tensor([tokens[:-3]])).last_hidden_state
    states = torch.cat([states, follow(states)[:, -1:]], 1)
    scores = model.lm_head(follow(states))[0].log_softmax(-1)
    return [round(float(scores[position, token]), 4) for position, token in enumerate(tokens[2:])]


def embeddings(source: str, pooling: str) -> dict[str, Any]:
    model, tokenizer = (
        AutoModel.from_pretrained(source, dtype=torch.float32),
        AutoTokenizer.from_pretrained(source),
    )
    tokens, vectors = [tokenizer.encode(text) for text in TEXTS], []
    for ids in tokens:
        states = model(torch.tensor([ids])).last_hidden_state[0]
        pooled = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[pooling]
        vectors.append([round(value, 5) for value in (pooled / pooled.norm()).tolist()])
    return {"texts": TEXTS, "counts": [len(ids) for ids in tokens], "vectors": vectors}


def make(name: str, family: Family, folder: Path) -> None:
    torch.manual_seed(family.seed)
    config = AutoConfig.for_model(
        family.model_type, **json.loads(json.dumps({**family.sizes, **family.settings}))
    )
    is_encoder = "bert" in family.model_type
    model = (AutoModel if is_encoder else AutoModelForCausalLM).from_config(config)
    randomise(model)
    model.to(torch.float16).save_pretrained(folder)
    if family.head is not None:
        add_head(folder, family)
    write_tokenizer(folder, family)
    if family.pooling:
        write_json(
            folder / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
        )
        write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{family.pooling}": True})
        expected = embeddings(str(folder), family.pooling)
    else:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        tokens = torch.randint(3, 384, [family.positions]).tolist()
        expected = {
            "tokens": tokens,
            "logprobs": logprobs(model, tokens),
            "early": logprobs(model, tokens[: ORIGINAL - 1]),
        }
        if family.head is not None:
            expected["draft_logprobs"] = draft_logprobs(model, tokens)
    shutil.rmtree(OUT / name, ignore_errors=True)
    shared = [] if family.pooling else ["tokenizer*"]
    shutil.copytree(folder, OUT / name, ignore=shutil.ignore_patterns("generation_config.json", *shared))
    write_json(OUT / name / "expected.json", {**expected, "breaks": family.breaks})
    if family.has_gguf:
        write_gguf(folder, family, OUT / name / "model.gguf")


def record_blocks() -> None:
    """Random bytes of each weight type, as the gguf package decodes them."""
    gguf, random, cases = importlib.import_module("gguf"), numpy.random.default_rng(1), {}
    for name in QUANTISED:
        kind = gguf.GGMLQuantizationType[name.upper()]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        while name not in cases:
            blocks = random.integers(0, 256, size * (2 if weights == 32 else 1), dtype=numpy.uint8)
            values = gguf.dequantize(blocks, kind)
            if numpy.isfinite(values).all():
                cases[name] = {"bytes": blocks.tolist(), "bits": values.view(numpy.uint32).tolist()}
    write_json(ROOT / "libs/container/tests/blocks.json", cases)


def read_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("llama_cpp", type=Path, help="its source folder")
    parser.add_argument("only", nargs="*", help="names of families (default: everything)")
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    torch.set_grad_enabled(False)
    return arguments


def make_each(
    arguments: argparse.Namespace, families: dict[str, Any], make_one: Callable[[str, Any, Path], None]
) -> None:
    for name in arguments.only or families:
        with tempfile.TemporaryDirectory() as folder:
            make_one(name, families[name], Path(folder))


def main() -> None:
    arguments = read_arguments(__doc__)
    if not arguments.only:
        record_blocks()
        write_json(OUT / "published.json", {"source": PUBLISHED, **embeddings(PUBLISHED, "mean_tokens")})
    make_each(arguments, FAMILIES, make)


if __name__ == "__main__":
    main()
