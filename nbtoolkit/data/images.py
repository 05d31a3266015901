"""`ImageFile`: how a row refers to an image, and opening that image when it is needed.

A message with images has an `IMAGE_MARK` in its content where each one stands, and their records under "images":

    {"role": "user", "content": IMAGE_MARK + "What is the total?", "images": [{"path", "digest", "size"}]}

So rows stay small, and content stays text. Two images are the same if their digests are, wherever their files lie.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data.records import BadRecord, CellValue, shortened

IMAGE_MARK = "\ufffc"
"""Unicode's object replacement character. In a message without "images" it is only text."""
MOST_PIXELS = 80_000_000

# Pillow reads others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_ACCEPTED = "the file of an image, its bytes, a data URL or a PIL image"
_EXIF_QUARTER_TURNS = (5, 6, 7, 8)


class ImageFile(NamedTuple):
    """An image on this computer, which was whole when it was read."""

    path: str
    """Absolute. An image that came as bytes lies in a temporary folder, which lasts as long as this process."""
    digest: str
    """The SHA-256 of the file."""
    size: tuple[int, int]
    """The width and the height, once it is turned upright."""

    @classmethod
    def of(cls, source: object, folder: str | os.PathLike[str] = "") -> ImageFile:
        """Check an image and refer to it. A relative path starts in `folder`. Raises `BadRecord` if it is no image.

        `source` may also be a record, or what a data set's image column holds: a dict of "bytes" and "path".
        """
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path")
        if isinstance(source, Image.Image):
            source = _as_png(source)
        elif isinstance(source, str) and source.startswith("data:"):
            source = _from_data_url(source)
        if isinstance(source, bytes | bytearray | memoryview):
            digest = hashlib.sha256(source).hexdigest()
            size, suffix = _inspect(io.BytesIO(source), "the image")
            file = Path(_temporary_folder().name, digest + suffix)
            file.write_bytes(source)
            return cls(str(file), digest, size)
        if not isinstance(source, str | os.PathLike):
            raise BadRecord(f"an image must be {_ACCEPTED}, not {shortened(repr(source))}")
        name = os.fspath(source)
        if "://" in name:
            raise BadRecord(
                f"the image {shortened(name)} is a URL, which is not fetched (download it, and give its file)"
            )
        path = os.path.abspath(os.path.join(folder, os.path.expanduser(name)))
        if not os.path.isfile(path):
            raise BadRecord(f"the image {shortened(name, width=200)!r} is not at {shortened(path, width=300)}")
        size, _ = _inspect(path, f"the image {name!r}")
        return cls(path, _digest_of(path), size)

    @classmethod
    def from_record(cls, record: Mapping[str, CellValue]) -> ImageFile:
        return cls(record["path"], record["digest"], tuple(record["size"]))

    def to_record(self) -> dict[str, CellValue]:
        return {"path": self.path, "digest": self.digest, "size": list(self.size)}

    def require_unchanged(self) -> None:
        """Refuse a file that is gone or was replaced, since all that is known of its row goes by the digest."""
        if not os.path.isfile(self.path) or _digest_of(self.path) != self.digest:
            raise ToolkitError(
                f"The image {self.path} has changed or gone since its row was read. Read the data again."
            )

    def open(self) -> Image.Image:
        """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
        self.require_unchanged()
        with Image.open(self.path, formats=_FORMATS) as stored:
            return _in_rgb(ImageOps.exif_transpose(stored))


def images_in(messages: Iterable[Mapping[str, CellValue]]) -> list[ImageFile]:
    """The images of a conversation, in the order of their marks."""
    return [ImageFile.from_record(record) for message in messages for record in message.get("images", ())]


def _inspect(file: str | io.BytesIO, name: str) -> tuple[tuple[int, int], str]:
    """An image's upright size and its file ending. It is decoded once, because only that shows that it is whole."""
    too_large = BadRecord(f"{name} has more than {MOST_PIXELS:,} pixels (scale it down)")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MOST_PIXELS:
                raise too_large
            is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _EXIF_QUARTER_TURNS
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
            return (height, width) if is_turned else (width, height), f".{image.format}".lower()
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRecord(f"{name} is in none of the formats {', '.join(_FORMATS)} (save it as one of them)") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadRecord(f"{name} cannot be read ({error})") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB. Pillow's `convert` alone would clip 16 bits to white, and show what transparency hides."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_png(image: Image.Image) -> bytes:
    if image.width * image.height > MOST_PIXELS:
        raise BadRecord(f"the image has more than {MOST_PIXELS:,} pixels (scale it down)")
    content = io.BytesIO()
    try:
        _in_rgb(ImageOps.exif_transpose(image)).save(content, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise BadRecord(f"the image cannot be read ({error})") from None
    return content.getvalue()


def _from_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError as error:
        raise BadRecord(f"the image's data URL is not base64 ({error})") from None


def _digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="nbtoolkit-images-")
