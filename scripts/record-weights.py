#!/usr/bin/env python3
"""Record how gguf and transformers decode IQ, FP8 and MXFP4 weights, and write the IQ code books.

Needs the Python packages torch, transformers (version 5) and gguf, and llama.cpp's libggml-base.
"""

import argparse
import ctypes
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

CRATE = Path(__file__).parent.parent / "libs/convert"
RECORDED = CRATE / "tests/recorded"
CODE_BOOKS = CRATE / "src/published/iq/code_books"
IQ_TYPES = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
BLOCK_LEN = 256
RANDOM_BLOCKS = 4
QUANTISED_BLOCKS = 8
FP8_BLOCK = [8, 16]
# The name of the scales, their shape and their type, and the shape of the weights.
FP8_CASES = [
    ("blocks.weight_scale_inv", [3, 3], torch.float32, [19, 37]),
    ("exponents.weight_scale_inv", [2, 2], torch.float8_e8m0fnu, [16, 32]),
    ("rows.weight_scale", [7, 1], torch.bfloat16, [7, 37]),
    ("flat_rows.weight_scale", [7], torch.float16, [7, 37]),
    ("scalar.weight_scale_inv", [], torch.bfloat16, [7, 37]),
    ("one.weight_scale", [1], torch.float32, [7, 37]),
    ("expert_blocks.down_proj_scale_inv", [3, 2, 2], torch.float32, [3, 11, 21]),
    ("expert_rows.down_proj_scale", [3, 5, 1], torch.float32, [3, 5, 21]),
    ("experts.down_proj_scale_inv", [3, 1, 1], torch.bfloat16, [3, 5, 21]),
    ("flat_experts.down_proj_scale", [3], torch.float32, [3, 5, 21]),
    ("whole_stack.down_proj_scale", [1], torch.float32, [3, 5, 21]),
]


def write_code_book(name: str) -> None:
    """Each entry is a u16 of indexes into the type's levels, from the lowest bits up."""
    quant = getattr(gguf.quants, name.upper())
    quant.init_grid()
    indexes = numpy.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape))
    shifts = numpy.arange(0, 16, 16 // quant.grid_shape[1])
    (CODE_BOOKS / f"{name}.bin").write_bytes((indexes << shifts).sum(axis=1).astype("<u2").tobytes())


def quantise(ggml: ctypes.CDLL, kind: Any, values: Any) -> bytes:
    out = ctypes.create_string_buffer(len(values) * gguf.GGML_QUANT_SIZES[kind][1])
    importance = numpy.ones(BLOCK_LEN, dtype=numpy.float32)
    start, rows, cols = (ctypes.c_int64(number) for number in (0, *values.shape))
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, out, start, rows, cols, importance.ctypes)
    return out.raw


def record_iq(ggml: ctypes.CDLL, name: str) -> None:
    """Blocks of random bytes, then blocks that ggml made of normal values, then the values of all."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    random = numpy.random.default_rng(1)
    blocks = b""
    while len(blocks) < RANDOM_BLOCKS * size:
        block = random.integers(0, 256, size, dtype=numpy.uint8)
        if numpy.abs(gguf.dequantize(block, kind)).max() < 100:
            blocks += block.tobytes()
    blocks += quantise(ggml, kind, random.normal(0, 0.02, (QUANTISED_BLOCKS, BLOCK_LEN)).astype("f4"))
    values = gguf.dequantize(numpy.frombuffer(blocks, dtype=numpy.uint8), kind)
    (RECORDED / f"{name}.bin").write_bytes(blocks + values.astype("<f4").tobytes())


def record_checkpoint() -> None:
    """Weights with their scales in one file, and as floats in another."""
    torch.manual_seed(1)
    quantised = {"blocks.activation_scale": torch.ones([]), "rows.input_scale": torch.ones(1)}
    floats = {}
    finite_codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    for scale_name, scale_shape, scale_type, shape in FP8_CASES:
        name = scale_name.split("_scale")[0]
        picks = torch.randperm(torch.Size(shape).numel()) % len(finite_codes)
        quantised[name] = finite_codes[picks].view(torch.float8_e4m3fn).reshape(shape)
        quantised[scale_name] = (torch.rand(scale_shape) / 100).to(scale_type)
        scale = quantised[scale_name].float().reshape(scale_shape + [1] * (len(shape) - len(scale_shape)))
        block = FP8_BLOCK if scale.shape[-1] > 1 else None
        floats[name] = _dequantize_fp8_weight(quantised[name], scale, block, torch.float32)

    codes = torch.randint(0, 256, [2, 5, 3, 16], dtype=torch.uint8)
    exponents = torch.randint(110, 135, [2, 5, 3], dtype=torch.uint8)
    quantised["mxfp4.gate_up_proj_blocks"] = codes
    quantised["mxfp4.gate_up_proj_scales"] = exponents
    # transformers holds each expert transposed.
    transposed = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
    floats["mxfp4.gate_up_proj"] = transposed.transpose(1, 2).contiguous()
    save_file(quantised, RECORDED / "quantised.safetensors")
    save_file(floats, RECORDED / "dequantised.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the path of libggml-base.so")
    ggml = ctypes.CDLL(parser.parse_args().library)
    for name in IQ_TYPES:
        # IQ1_M shares the code book of IQ1_S.
        if name != "iq1_m":
            write_code_book(name)
        record_iq(ggml, name)
    record_checkpoint()


if __name__ == "__main__":
    main()
