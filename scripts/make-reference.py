#!/usr/bin/env python3
"""Record what transformers computes, for the integration tests to compare against.

Needs the Python packages torch and transformers (version 5).
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import (
    AutoModelForCausalLM,
    GraniteMoeConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

MAX_TOKENS = 24
TOP_COUNT = 5
# Below this gap between the best two log-probabilities, rounding would decide the greedy token.
MIN_MARGIN = 0.01

PARAGRAPH = (
    "The keeper of the lighthouse wrote in her notebook every evening. She noted the wind, the height of "
    "the tide and the names of the ships that passed the northern rocks. In winter the supply boat came "
    "only once in 14 days, and when the weather was rough it did not come at all. Then she counted the "
    "candles, mended the nets and read the same three books again. One morning she found a wooden box on "
    "the shore, with a map, a brass key and a letter inside. The letter said that the key would open a "
    "door in the old harbour, and that whoever found it should bring a lamp and a good friend. She thought "
    "about this for a long time, while the gulls circled the tower and the kettle went cold on the stove. "
)

CASES: list[dict[str, Any]] = [
    {"prompt": "Bread rises in a warm kitchen because"},
    {"prompt": "LIMITS = [  7,  42, 1024]\n\n\ndef clamp(x):\n\t# at most 3.14159\n    if x >"},
    {"prompt": "Zoë ordered a crème brûlée in São Paulo, wrote 你好，世界 and ありがとう 🦀🎉, and then"},
    {"prompt": f"{PARAGRAPH}\n\nHere is the story once more.\n\n{PARAGRAPH}When spring came, the keeper"},
    {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
    {
        "messages": [
            {"role": "system", "content": "You are a sailor. Answer in one sentence."},
            {"role": "user", "content": "Why does the tide come in?"},
        ]
    },
    {
        "messages": [
            {"role": "user", "content": "My cat is called Pepper."},
            {"role": "assistant", "content": "That is a fine name for a cat."},
            {"role": "user", "content": "What is my cat called?"},
        ]
    },
]

CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

INSTRUCTION_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}[SYS] {{ message.content }} [/SYS]\n"
    "{% elif message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)


def encode_prompt(tokenizer: Any, case: dict[str, Any]) -> list[int]:
    if "prompt" in case:
        return list(tokenizer.encode(case["prompt"]))
    text = tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True, tokenize=False)
    # The template writes BOS itself where the model wants one.
    return list(tokenizer.encode(text, add_special_tokens=False))


def added_text(tokenizer: Any, context: list[int], tokens: list[int]) -> str:
    """SentencePiece drops a text's first space, so a continuation is decoded after its context."""
    before, after = (
        str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        for ids in (context, context + tokens)
    )
    if not after.startswith(before):
        raise ValueError(f"the generated tokens {tokens} change how the prompt decodes")
    return after.removeprefix(before)


def record_case(model: Any, tokenizer: Any, case: dict[str, Any]) -> dict[str, Any]:
    ends = model.generation_config.eos_token_id
    end_tokens = ends if isinstance(ends, list) else [ends]
    prompt_tokens = encode_prompt(tokenizer, case)
    tokens: list[int] = []
    top: list[list[tuple[int, float]]] = []
    pending, cache = prompt_tokens, None
    # Not generate(), which would apply the checkpoint's penalties and other logit processing.
    for _ in range(MAX_TOKENS):
        with torch.inference_mode():
            output = model(torch.tensor([pending]), past_key_values=cache, use_cache=True)
        best = output.logits[0, -1].log_softmax(-1).topk(TOP_COUNT)
        ids, logprobs = best.indices.tolist(), best.values.tolist()
        if logprobs[0] - logprobs[1] <= MIN_MARGIN:
            break
        tokens.append(ids[0])
        top.append([(token, round(logprob, 5)) for token, logprob in zip(ids, logprobs, strict=True)])
        if ids[0] in end_tokens:
            break
        pending, cache = ids[:1], output.past_key_values
    return case | {
        "prompt_tokens": prompt_tokens,
        "tokens": tokens,
        "text": added_text(tokenizer, prompt_tokens if "prompt" in case else [], tokens),
        "logprobs": [step[0][1] for step in top],
        "top": top,
    }


def record(source: str, out: Path) -> None:
    # AutoTokenizer may pick a class that replaces parts of the checkpoint's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    cases = [case for case in CASES if "prompt" in case or tokenizer.chat_template]
    recording = {
        "source": Path(source).resolve().name if Path(source).is_dir() else source,
        "transformers": transformers.__version__,
        "cases": [record_case(model, tokenizer, case) for case in cases],
    }
    out.write_text(json.dumps(recording, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def byte_level_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PARAGRAPH], trainer)
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call, unused-ignore]
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHATML_TEMPLATE,
    )


def sentencepiece_tokenizer() -> Any:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([PARAGRAPH], trainers.BpeTrainer(vocab_size=142, show_progress=False))
    pieces = sorted(learner.get_vocab(), key=learner.get_vocab().__getitem__)

    # Llama 2's layout: control tokens, bytes, merged pieces by rank, single characters.
    specials = ["<unk>", "<s>", "</s>"]
    ordered = (
        specials + [f"<0x{byte:02X}>" for byte in range(256)] + sorted(pieces, key=lambda p: len(p) == 1)
    )
    # SentencePiece joins any two neighbours that spell a piece, so every split is a merge.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    vocabulary = {piece: index for index, piece in enumerate(ordered)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call, unused-ignore]
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=INSTRUCTION_TEMPLATE,
    )


def randomise(model: Any, tokenizer: Any, seed: int) -> None:
    """The default initialisation is so small that wrong attention or RoPE would barely move a logit."""
    generator = torch.Generator().manual_seed(seed)
    config = model.config
    # Granite's multipliers are offset, so that its activations are as large as Llama's.
    branch_gain = 1 / getattr(config, "residual_multiplier", 1)
    embedding_gain = 1 / getattr(config, "embedding_multiplier", 1)
    logit_gain = getattr(config, "logits_scaling", 1) / (embedding_gain if config.tie_word_embeddings else 1)
    gains = {
        "embed_tokens": 2 * embedding_gain,
        "lm_head": 2,
        "q_proj": 2,
        "o_proj": branch_gain,
        "down_proj": branch_gain,
        "router": 3,
    }
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5, generator=generator)
        else:
            gain = next((gain for part, gain in gains.items() if part in name), 1)
            weight.normal_(0, gain * weight.shape[-1] ** -0.5, generator=generator)

    # Mixed signs keep a tied model from predicting its own input over and over.
    final_norm = model.model.norm.weight
    final_norm *= logit_gain
    final_norm[::2] *= -1

    # Decoders differ on broken UTF-8, so keep the tokens that could produce it out of the greedy text.
    for token in range(len(tokenizer)):
        text = tokenizer.decode([token])
        if "\ufffd" in text or not text.isprintable():
            model.lm_head.weight[token] *= 0.3


def make_checkpoint(
    folder: Path, config: PreTrainedConfig, tokenizer: Any, dtype: torch.dtype, seed: int
) -> None:
    config.vocab_size = len(tokenizer)
    config.bos_token_id = tokenizer.bos_token_id
    config.eos_token_id = tokenizer.eos_token_id
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call, unused-ignore]
    with torch.no_grad():
        randomise(model, tokenizer, seed)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # Recorded from the saved files, so that the reference sees the same rounded weights as the tests.
    record(str(folder), folder / "expected.json")


def make_tiny(folder: Path) -> None:
    llama_bpe = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        tie_word_embeddings=True,
    )
    llama_spm = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=60,
        intermediate_size=100,
        num_attention_heads=5,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        rms_norm_eps=1e-6,
        # These put frequencies in each of the three bands: kept, blended and stretched.
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        tie_word_embeddings=False,
    )
    granite_moe = GraniteMoeConfig(
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=6,
        num_experts_per_tok=2,
        attention_multiplier=0.25,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        logits_scaling=2.0,
        max_position_embeddings=1024,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 50000.0},
        tie_word_embeddings=True,
    )
    # With these seeds no case is cut very short by a near tie, and each model reaches its end token.
    make_checkpoint(folder / "llama-bpe", llama_bpe, byte_level_tokenizer(), torch.bfloat16, seed=17)
    make_checkpoint(folder / "llama-spm", llama_spm, sentencepiece_tokenizer(), torch.float16, seed=1)
    make_checkpoint(folder / "granite-moe", granite_moe, byte_level_tokenizer(), torch.bfloat16, seed=12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recorder = commands.add_parser("record", help="record one checkpoint's greedy output")
    recorder.add_argument("source", help="a checkpoint folder or a hub name")
    recorder.add_argument("out", type=Path, help="the JSON file to write")
    tiny = commands.add_parser("tiny", help="make the tiny seeded checkpoints and record each")
    tiny.add_argument("dir", type=Path, help="the folder to put them in")
    arguments = parser.parse_args()
    if arguments.command == "record":
        record(arguments.source, arguments.out)
    else:
        make_tiny(arguments.dir)


if __name__ == "__main__":
    main()
