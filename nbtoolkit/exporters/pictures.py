"""Sending a picture to an export as training saw it. The checks do, and so does the request in an export's card."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from nbtoolkit.data.images import IMAGE_MARK, ImageFile, images_in
from nbtoolkit.data.messages import ChatMessage, say
from nbtoolkit.exporters.source import ExportSource


def projector_beside(gguf: Path) -> Path:
    """The path of the file with a GGUF file's vision tower, named as in llama.cpp."""
    return gguf.with_name(f"mmproj-{gguf.name}")


def tiling_of(source: ExportSource) -> tuple[int, int]:
    """The size to which SmolVLM scales a picture's longest side, and the side of the tiles that it then cuts."""
    settings = source.processor.image_processor
    size, tile = settings.size["longest_edge"], settings.max_image_size["longest_edge"]
    return size if settings.do_image_splitting else min(size, tile), tile


def image_part(path: str, size: int = 0, tile: int = 0) -> dict[str, object]:
    """A picture as training saw it: upright, on white, and with a size also stretched to whole tiles."""
    stored = Image.open(path)
    stored.getexif()
    stored.info.pop("exif", None)  # Pillow has read it, and would fail to rewrite a mistyped tag.
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # It has 16 bits.
        image = image.point(lambda value: value / 256).convert("L")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if size:  # llama.cpp would pad it with black instead.
        width, height = (max(side * size // max(image.size), 1) for side in image.size)
        image = image.resize((width + width % 2, height + height % 2), Image.Resampling.LANCZOS)
        across, down = (math.ceil(side * math.ceil(size / tile) / max(image.size)) for side in image.size)
        image = image.resize((across * tile, down * tile), Image.Resampling.LANCZOS)
    image.save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def with_image_parts(messages: list[ChatMessage], tiling: Sequence[int]) -> list[ChatMessage]:
    """A conversation as the request in a card sends it."""
    sent = []
    for message in messages:
        if images := images_in([message]):
            parts: list[dict[str, object]] = [image_part(image.path, *tiling) for image in images]
            for index, text in enumerate(message["content"].split(IMAGE_MARK)):
                parts.insert(2 * index, {"type": "text", "text": text})
            others = {key: value for key, value in message.items() if key != "images"}
            message = others | {"content": [part for part in parts if part.get("text") != ""]}
        sent.append(message)
    return sent


def question_about_a_drawing(size: int) -> ChatMessage:
    """A user's message with a drawn picture, which is large enough to be scaled down to `size`."""
    drawing = Image.new("RGB", (3 * size, size), "white")
    pen = ImageDraw.Draw(drawing)
    pen.ellipse((size // 4, size // 8, size, size - size // 8), fill="red")
    pen.rectangle((3 * size // 2, size // 4, 11 * size // 4, size), fill="blue")
    return say("user", f"{IMAGE_MARK}What is in this picture?") | {"images": [ImageFile.of(drawing).to_record()]}
