#!/usr/bin/env python3
"""Records for the tests of libs/image how Pillow reads images, and how transformers cuts them into tiles.

Run it with pillow, torchvision and transformers installed.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

FILES = Path(__file__).parent.parent / "libs/image/tests/files"
SHAPES = [(97, 61), (61, 97), (64, 64), (300, 7), (5, 3), (40, 24), (211, 640), (1000, 333), (96, 96)]


def pattern(width: int, height: int) -> Any:
    """It has sharp edges, so that filters differ. The test computes the same."""
    y, x, channel = np.indices((height, width, 3))
    return ((x * x * 3 + y * 7 + x * y * (channel + 1) + channel * 90) % 256).astype(np.uint8)


def save_files() -> None:
    y, x = np.indices((24, 40))
    rgb = Image.fromarray(np.stack([x * 6, y * 10, 250 - x * 3 - y * 4], -1).astype(np.uint8))
    rgba = rgb.copy()
    rgba.putalpha(Image.fromarray((x * 6).astype(np.uint8)))
    turned = Image.Exif()
    turned[0x0112] = 6
    mirrored = Image.Exif()
    mirrored[0x0112] = 7
    forms: dict[str, tuple[Any, dict[str, Any]]] = {
        "alpha.png": (rgba, {}),
        "grey-alpha.png": (rgba.convert("LA"), {}),
        "palette.png": (rgb.quantize(16), {"transparency": 3}),
        "turned.png": (rgb, {"exif": turned}),
        "turned.jpg": (rgb, {"exif": turned}),
        "mirrored.jpg": (rgb, {"exif": mirrored}),
        "grey.jpg": (rgb.convert("L"), {}),
        "cmyk.jpg": (rgb.convert("CMYK"), {}),
        "progressive.jpg": (rgb, {"progressive": True}),
        "restarts.jpg": (rgb, {"restart_marker_blocks": 1}),
        "lossy.webp": (rgb, {}),
        "alpha.webp": (rgba, {"lossless": True, "exif": turned}),
        "animated.webp": (rgb, {"save_all": True, "append_images": [ImageOps.invert(rgb)]}),
        "animated.gif": (
            rgb.quantize(32),
            {"save_all": True, "append_images": [rgb.convert("L")], "transparency": 3},
        ),
    }
    for name, (image, options) in forms.items():
        image.save(FILES / name, **options)
        upright = ImageOps.exif_transpose(Image.open(FILES / name))
        Image.fromarray(convert_to_rgb(upright, return_numpy=True)).save(FILES / f"{name}.expected.png")
    # Pillow clips these values where it should scale them, so the original is what to expect.
    Image.fromarray(np.array(rgb.convert("L")).astype(np.uint16) * 257).save(FILES / "16-bit.png")
    rgb.convert("L").convert("RGB").save(FILES / "16-bit.png.expected.png")


def tiles(family: str, image: Any) -> Any:
    """They are indexed by tile, row, column and channel."""
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    if family in ("split", "whole"):
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        out = transformers.Idefics3ImageProcessor(**sizes, do_image_splitting=family == "split")(
            [image], **raw
        )
        return out["pixel_values"][0].permute(0, 2, 3, 1)
    if family == "gemma3":
        out = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})([image], **raw)
        return out["pixel_values"].permute(0, 2, 3, 1)
    if family == "gemma4":
        out = transformers.Gemma4ImageProcessor(patch_size=8, pooling_kernel_size=2, max_soft_tokens=70)(
            [image], **raw
        )
        columns, rows = (out["image_position_ids"][0].max(0).values + 1).tolist()
        patches = out["pixel_values"][0, : rows * columns].reshape(rows, columns, 8, 8, 3)
        return patches.permute(0, 2, 1, 3, 4).reshape(1, rows * 8, columns * 8, 3)
    area = {"shortest_edge": 1024, "longest_edge": 16384}
    out = transformers.Qwen2VLImageProcessor(size=area, patch_size=16, merge_size=1, temporal_patch_size=1)(
        [image], **raw
    )
    _, rows, columns = out["image_grid_thw"][0].tolist()
    patches = out["pixel_values"].reshape(rows, columns, 3, 16, 16)
    return patches.permute(0, 3, 1, 4, 2).reshape(1, rows * 16, columns * 16, 3)


def main() -> None:
    save_files()
    cases = []
    for family in ["split", "whole", "gemma3", "gemma4", "qwen"]:
        for width, height in SHAPES:
            made = tiles(family, Image.fromarray(pattern(width, height))).numpy().astype(np.uint8)
            case = {"family": family, "size": [width, height], "shape": made.shape[:3]}
            cases.append(json.dumps({**case, "adler32": zlib.adler32(made.tobytes())}) + "\n")
    (FILES / "tiles.jsonl").write_text("".join(cases))


if __name__ == "__main__":
    main()
