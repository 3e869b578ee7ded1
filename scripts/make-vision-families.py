#!/usr/bin/env python3
"""Make a tiny checkpoint and GGUF files of each family that takes images, and record what transformers replies.

Needs what make-families.py needs, and torchvision and Pillow.
"""

import base64
import importlib
import io
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

base = importlib.import_module("make-families")

REPLY_TOKENS = 8
TOWER = {"hidden_size": 40, "intermediate_size": 46, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}  # fmt: skip
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Kind:
    """What the families with one processor share."""

    processor: str
    image_processor: str
    # What the template writes for an image.
    written: str
    # The tokenizer's names for the markers, and config.json's keys for their ids.
    markers: dict[str, str]
    ids: dict[str, str]


SMOLVLM = Kind(
    "Idefics3Processor", "Idefics3ImageProcessor", "<image>",
    {
        "image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
        **{f"place_{row}_{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)},
    },
    {"image_token_id": "<image>"},
)  # fmt: skip
GEMMA3 = Kind(
    "Gemma3Processor", "Gemma3ImageProcessor", "<start_of_image>",
    {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>", "image_token_index": "<image_soft_token>"},
)  # fmt: skip
GEMMA4 = Kind(
    "Gemma4Processor", "Gemma4ImageProcessor", "<|image|>",
    {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>", "video_token": "<|video|>"},
    {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"},
)  # fmt: skip
QWEN = Kind(
    "Qwen3VLProcessor", "Qwen2VLImageProcessor", "<|vision_start|><|image_pad|><|vision_end|>",
    {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>", "image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>", "image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
)  # fmt: skip


@dataclass
class Family:
    model_type: str
    kind: Kind
    text: dict[str, Any]
    vision: dict[str, Any]
    processor: dict[str, Any]
    # As in make-families.py.
    breaks: list[dict[str, Any] | str]
    settings: dict[str, Any] = field(default_factory=dict)
    has_gguf: bool = True
    seed: int = 2


SQUARE = {**TOWER, "image_size": 32}
TILES = {**COLOURS, "size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
GEMMA3_TEXT = {"num_hidden_layers": 7, "head_dim": 20, "query_pre_attn_scalar": 20, "sliding_window": 11}
GEMMA4_TOWER = {**TOWER, "num_key_value_heads": 2, "head_dim": 20, "position_embedding_size": 64}
GEMMA4_TEXT = {**base.GEMMA4, "vocab_size_per_layer_input": 394, "pad_token_id": 0}
GEMMA4_IMAGES = {"patch_size": 4, "max_soft_tokens": 70}
QWEN_TOWER = {
    "hidden_size": 40, "intermediate_size": 46, "depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": 36,
    "num_position_embeddings": 25,
}  # fmt: skip
QWEN_TAPS = {**QWEN_TOWER, "deepstack_visual_indexes": [0, 2]}
QWEN_IMAGES: dict[str, Any] = {
    **COLOURS,
    "patch_size": 4,
    "size": {"shortest_edge": 1024, "longest_edge": 4096},
}
QWEN_TEXT = {"num_hidden_layers": 3, "head_dim": 20, **base.rope("default", 100.0, mrope_section=[5, 3, 2])}
FAMILIES = {
    "smolvlm": Family("idefics3", SMOLVLM, {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}, SQUARE, TILES, ["position_embedding", "post_layernorm.bias"], {"scale_factor": 2}, seed=5),
    "smolvlm2": Family(
        "smolvlm", SMOLVLM, {"model_type": "llama"}, SQUARE, {**TILES, "do_image_splitting": False}, ["patch_embedding.bias"],
        {"scale_factor": 2}, has_gguf=False,
    ),
    "gemma3-vision": Family(
        "gemma3", GEMMA3, GEMMA3_TEXT, {**SQUARE, "vision_use_head": False}, {**COLOURS, "size": {"height": 32, "width": 32}, "image_seq_length": 16},
        ["mm_soft_emb_norm", "post_layernorm.bias"], {"mm_tokens_per_image": 16},
    ),
    "gemma4-vision": Family(
        "gemma4", GEMMA4, {**GEMMA4_TEXT, "use_bidirectional_attention": "vision"}, {**GEMMA4_TOWER, "standardize": True}, GEMMA4_IMAGES,
        ["std_bias", "position_embedding_table"],
    ),
    "gemma4-edge-vision": Family(
        "gemma4", GEMMA4, {**GEMMA4_TEXT, "hidden_size_per_layer_input": 7}, {**GEMMA4_TOWER, "use_clipped_linears": True}, GEMMA4_IMAGES,
        ["k_proj.input_min", "down_proj.output_max"],
    ),
    "qwen3-vl": Family("qwen3_vl", QWEN, QWEN_TEXT, QWEN_TAPS, QWEN_IMAGES, ["pos_embed", "deepstack_merger_list.1.linear_fc2"]),
    "qwen3-vl-moe": Family(
        "qwen3_vl_moe", QWEN, {**QWEN_TEXT, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 22}, QWEN_TAPS, QWEN_IMAGES,
        ["deepstack_merger_list.0.norm"], seed=3,
    ),
    "qwen35-vision": Family(
        "qwen3_5", QWEN, {**base.DELTA, "num_hidden_layers": 4, **base.rope("default", 100.0, partial_rotary_factor=0.5, mrope_section=[2, 2, 2])},
        QWEN_TOWER, QWEN_IMAGES, ["merger.norm.bias"],
    ),
}  # fmt: skip


def picture(width: int, height: int) -> Image.Image:
    """Smooth, so that a resizer's rounding matters little."""
    spots = numpy.random.default_rng(width).integers(0, 256, (4, 4, 3), dtype=numpy.uint8)
    return Image.fromarray(spots).resize((width, height), Image.Resampling.BICUBIC)


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", optimize=True)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def randomise(model: Any) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            inputs = weight.shape[-1] if "position" in name else weight[0].numel()
            weight.normal_(0, inputs**-0.5)
        elif name.endswith("bias"):
            weight.uniform_(-0.3, 0.3)
        else:
            weight.uniform_(0.5, 1.5).mul_(len(weight) ** -0.5 if "k_norm" in name else 1)
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(0.8, 2).mul_(-1 if name.endswith("min") else 1)
            # A published model may leave a matrix without limits.
            buffer.mul_(torch.inf if "1.self_attn.v_proj" in name else 1)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 3)
    base.randomise(getattr(model.model, "language_model", None) or model.model.text_model)


def make_processor(family: Family) -> Any:
    kind = family.kind
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        base.SHARED_TOKENIZER, pad_token="<|endoftext|>", extra_special_tokens=kind.markers
    )
    parts = {
        "image_processor": getattr(transformers, kind.image_processor)(**family.processor),
        "tokenizer": tokenizer,
        "chat_template": TEMPLATE.replace("IMAGE", kind.written),
    }
    if kind is SMOLVLM:
        parts["image_seq_len"] = 16
    elif kind is GEMMA3:
        parts["image_seq_length"] = 16
    elif kind is GEMMA4:
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
        parts["video_processor"] = transformers.Gemma4VideoProcessor()
    else:
        parts["video_processor"] = transformers.Qwen3VLVideoProcessor()
    return getattr(transformers, kind.processor)(**parts)


def save(model: Any, processor: Any, family: Family, folder: Path) -> None:
    model.to(torch.float16).save_pretrained(folder)
    processor.save_pretrained(folder)
    if family.kind is not GEMMA4:
        # The others were published before processor_config.json held these settings.
        (folder / "processor_config.json").unlink()
        processor.image_processor.save_pretrained(folder)
    base.write_json(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))
    tensors = load_file(folder / "model.safetensors")
    for name, held in model.state_dict().items():
        # Qwen3-VL's experts are published transposed.
        if ".experts." in name:
            tensors[name] = held.transpose(1, 2).contiguous()
    if family.kind is GEMMA3:
        # The published names have one more level.
        tensors = {
            name.replace("vision_tower.", "vision_tower.vision_model."): own for name, own in tensors.items()
        }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def reply(folder: Path, processor: Any) -> dict[str, Any]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    images = [picture(64, 32), picture(45, 70)]
    first, second = ({"type": "image_url", "image_url": {"url": data_url(image)}} for image in images)
    before, between, after = ({"type": "text", "text": text} for text in ("Is this", "the tide, or", "that?"))
    messages = [{"role": "user", "content": [before, first, between, second, after]}]
    prompt = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, tokenize=False, add_generation_prompt=True
    )
    inputs = processor(text=[prompt], images=[images], return_tensors="pt")
    result = model.generate(
        **inputs,
        max_new_tokens=REPLY_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(result.logits).log_softmax(-1).topk(2).values
    if len(best) < REPLY_TOKENS or (best[:, 0] - best[:, 1]).min() < 0.02:
        raise SystemExit("the reply ends early or has a near tie; give this family another seed")
    return {
        "messages": messages,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "reply_logprobs": [round(value, 4) for value in best[:, 0].tolist()],
    }


def write_projector(folder: Path, family: Family, out: Path) -> None:
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind = conversion.get_model_class(architecture, mmproj=True)
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_F16, out)
    # It leaves these out, since llama.cpp knows the sizes that the published models use.
    if family.kind is QWEN:
        converter.gguf_writer.add_vision_min_pixels(QWEN_IMAGES["size"]["shortest_edge"])
        converter.gguf_writer.add_vision_max_pixels(QWEN_IMAGES["size"]["longest_edge"])
    elif family.kind is GEMMA4:
        converter.gguf_writer.add_vision_max_pixels(GEMMA4_IMAGES["max_soft_tokens"] * 12 * 12)
    converter.write()


def make(name: str, family: Family, folder: Path) -> None:
    torch.manual_seed(family.seed)
    processor = make_processor(family)
    ids = {key: processor.tokenizer.convert_tokens_to_ids(token) for key, token in family.kind.ids.items()}
    # llama.cpp's converter cuts Gemma's embedding to this, counting the three control tokens twice.
    vocab_size = len(processor.tokenizer) + 3
    text = {**base.SIZES, "vocab_size": vocab_size, "num_key_value_heads": 1, **family.text}
    settings = {
        "text_config": text,
        "vision_config": family.vision,
        "pad_token_id": 1,
        **ids,
        **family.settings,
    }
    config = transformers.AutoConfig.for_model(family.model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    save(model, processor, family, folder)
    expected = reply(folder, processor)
    out = base.OUT / name
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("generation_config.json"))
    base.write_json(out / "expected.json", {**expected, "breaks": family.breaks})
    if family.has_gguf:
        base.write_gguf(folder, base.Family(family.model_type, {}, []), out / "model.gguf")
        write_projector(folder, family, out / "mmproj.gguf")


if __name__ == "__main__":
    base.make_each(base.read_arguments(__doc__), FAMILIES, make)
