"""`ImageFile`: how a row refers to an image, and opening that image when it is needed.

A message with images has an `IMAGE_MARK` in its content where each one stands, and their records under "images":

    {"role": "user", "content": IMAGE_MARK + "What is the total?", "images": [{"path", "digest", "size"}]}

So rows stay small, and content stays text. Two images are the same if their digests are, wherever their files lie.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import io
import itertools
import os
import re
import shutil
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import staged
from nbtoolkit.data.records import BadRecord, CellValue, as_text, counted, is_filled, shortened

IMAGE_MARK = "\ufffc"
"""Unicode's object replacement character. In a message without "images" it is only text."""
WRITTEN_MARK = "<image>"
"""How LLaVA's and LLaMA-Factory's files mark an image's place, and how one is shown in text."""
WRITTEN_MARKS = re.compile(WRITTEN_MARK + r"\n?")
MOST_PIXELS = 80_000_000
_USUAL_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
IMAGE_ENDINGS = (*_USUAL_ENDINGS, ".heic", ".heif")
"""The last two cannot be opened. They are here so that such a file is refused by its name, and not passed over."""

# Pillow reads others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_ACCEPTED = "the file of an image, its bytes, a data URL or a PIL image"
# What makes a picture upright, for each of EXIF's orientations from 2 on.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_BASE64 = re.compile(r"[A-Za-z0-9+/\n]{60,}={0,2}\s*")
# Under these keys, the formats of messages have an image, or the object that holds it.
_SOURCE_KEYS = ("bytes", "data", "base64", "image", "imageurl", "source", "path", "url", "s3location", "uri", "fileuri")
_DEEPEST_SOURCE = 4
_TEMPORARY_PREFIX = "nbtoolkit-images-"
_MOST_REMEMBERED = 4096
_inspected: dict[str, tuple[tuple[int, int], str]] = {}


class BadImage(BadRecord):
    """A record's image is missing, cannot be used, or has no place in its messages."""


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
        """Check an image and refer to it. A relative path starts in `folder`. Raises `BadImage` if it is no image.

        `source` may also be a record, a part of a message, or a data set's dict of "bytes" and "path".
        """
        source = source_in(source)
        if isinstance(source, Image.Image):
            source = _file_content(source)
        elif isinstance(source, str) and _is_base64(source) and not os.path.isfile(path_of(source, folder)):
            source = _from_base64(source)
        if isinstance(source, bytes | bytearray | memoryview):
            return cls._of_bytes(bytes(source))
        if not isinstance(source, str | os.PathLike):
            raise BadImage(f"an image must be {_ACCEPTED}, not {shortened(repr(source))}")
        name = shortened(os.fspath(source), width=200)
        if "://" in name and not name.startswith("file://"):
            raise BadImage(f"the image {name} is a URL, which is not fetched (download it, and give its file)")
        path = path_of(os.fspath(source), folder)
        if not os.path.isfile(path):
            raise BadImage(f"the image {name!r} is not at {shortened(path, width=300)}")
        try:
            digest = _digest_of(path)
        except OSError as error:
            raise BadImage(f"the image {name!r} cannot be read ({error.strerror})") from None
        return cls(path, digest, _inspect(path, digest, f"the image {name!r}")[0])

    @classmethod
    def _of_bytes(cls, content: bytes) -> ImageFile:
        digest = hashlib.sha256(content).hexdigest()
        size, ending = _inspect(io.BytesIO(content), digest, "the image")
        file = Path(_temporary_folder().name, digest + ending)
        try:
            if not (file.exists() and file.stat().st_size == len(content)):
                file.write_bytes(content)
        except OSError as error:
            raise ToolkitError(
                f"Cannot keep the images in {file.parent}: {error.strerror}. Free some space, or set TMPDIR to another "
                "folder and restart."
            ) from None
        return cls(str(file), digest, size)

    @classmethod
    def from_record(cls, record: Mapping[str, CellValue]) -> ImageFile:
        return cls(record["path"], record["digest"], tuple(record["size"]))

    def to_record(self) -> dict[str, CellValue]:
        return {"path": self.path, "digest": self.digest, "size": list(self.size)}

    def in_this_process(self) -> ImageFile:
        """A stored image. One that came as bytes is on disk again once this process has read its data."""
        return (
            self._replace(path=str(Path(_temporary_folder().name, Path(self.path).name))) if self.is_temporary else self
        )

    def record_for(self, file: Path, *, copies: bool) -> dict[str, CellValue]:
        """Its record in a saved file, with a relative path. A temporary image is always copied beside that file."""
        self.require_unchanged()
        folder = os.path.realpath(file.parent)
        path = Path(self.path)
        if copies or self.is_temporary:
            path = Path(folder, f"{file.stem}_images", self.digest + path.suffix)
            if not self._replace(path=str(path)).is_unchanged:
                with staged(path) as scratch:
                    shutil.copyfile(self.path, scratch)
        with contextlib.suppress(ValueError):  # On Windows, no relative path leads to another drive.
            path = Path(os.path.relpath(path, folder))
        return self._replace(path=path.as_posix()).to_record()

    @property
    def is_unchanged(self) -> bool:
        return os.path.isfile(self.path) and _digest_of(self.path) == self.digest

    @property
    def is_temporary(self) -> bool:
        return Path(self.path).parent.name.startswith(_TEMPORARY_PREFIX)

    def require_unchanged(self) -> None:
        """Refuse a file that is gone or was replaced, since all that is known of its row goes by the digest."""
        if not self.is_unchanged:
            raise ToolkitError(
                f"The image {self.path} has changed or gone since its row was read. Read the data again."
            )

    def open(self, *, draft: int | None = None) -> Image.Image:
        """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent.

        With `draft`, a JPEG is decoded faster, at any size whose sides have at least so many pixels.
        """
        self.require_unchanged()
        with Image.open(self.path, formats=_FORMATS) as stored:
            if draft:
                stored.draft(None, (draft, draft))
            return _as_shown(stored)


def images_in(messages: Iterable[Mapping[str, CellValue]]) -> list[ImageFile]:
    """The images of a conversation, in the order of their marks."""
    return [ImageFile.from_record(record) for message in messages for record in message.get("images", ())]


def image_digests(messages: Iterable[Mapping[str, CellValue]]) -> tuple[str, ...]:
    return tuple(record["digest"] for message in messages for record in message.get("images", ()))


def place_images(messages: list[dict[str, CellValue]], images: Sequence[ImageFile], *, turn: int = 0) -> None:
    """Put images that came beside a conversation into its messages.

    They go to its image parts that have none yet, which are None under "images", or else to its "<image>" marks.
    Without either, they go before the text of the user's message with the index `turn`.
    """
    takers = [message for message in messages if message["role"] in ("user", "tool")]
    records_inside = [record for message in takers for record in message.get("images", ())]
    if None not in records_inside and (images or not records_inside):
        for message in takers:
            if "images" not in message and WRITTEN_MARK in message["content"]:
                content = WRITTEN_MARKS.sub(IMAGE_MARK, message["content"].replace(IMAGE_MARK, ""))
                message.update(content=content, images=[None] * content.count(IMAGE_MARK))
    marks = sum(message.get("images", []).count(None) for message in takers)
    if marks and marks != len(images):
        raise BadImage(f"the messages mark {counted(marks, 'place')} for an image, but come with {len(images)}")
    records = (image.to_record() for image in images)
    if marks:
        for message in takers:
            if "images" in message:
                message["images"] = [record or next(records) for record in message["images"]]
    elif images and not images_in(takers):
        questions = [message for message in takers if message["role"] == "user"] or takers
        if not questions:
            raise BadImage("the record has an image, but no user's message that it could stand in")
        words = questions[turn]["content"].replace(IMAGE_MARK, "")
        questions[turn].update(content=IMAGE_MARK * len(images) + words, images=list(records))
    elif {image.digest for image in images} - {image.digest for image in images_in(takers)}:
        raise BadImage("the record has images inside its messages, and others beside them that have no place there")


def without_paths(row: Mapping[str, CellValue]) -> Mapping[str, CellValue]:
    """A row as it is compared with others: with only the digest of each image. A row of text stays as it is."""
    return with_images_as(row, lambda image: image.digest)


def with_images_as(row: Mapping[str, CellValue], convert: Callable[[ImageFile], CellValue]) -> Mapping[str, CellValue]:
    """The row with `convert(image)` in place of each record. Its messages' keys get an order that reading keeps."""
    if not any("images" in message for message in row.get("messages", ())):
        return row
    messages = [
        dict(sorted(message.items())) | {"images": list(map(convert, images_in([message])))}
        if "images" in message
        else message
        for message in row["messages"]
    ]
    return {**row, "messages": messages}


def with_file_names(text: str, images: Iterable[ImageFile]) -> str:
    """A text with the name of each image's file in place of its mark, as in "[a.png] What is the total?"."""
    names = [f"[{shortened(os.path.basename(image.path))}] " for image in images]
    pieces = text.split(IMAGE_MARK, len(names)) if names else [text]
    return "".join(itertools.chain.from_iterable(itertools.zip_longest(pieces, names, fillvalue="")))


def source_in(value: object) -> object:
    """The image inside a part of a message, a record or a data set's cell. None if that holds no image."""
    for _ in range(_DEEPEST_SOURCE):
        if not isinstance(value, Mapping):
            return value
        fields = {str(key).lower().replace("_", ""): cell for key, cell in value.items()}
        value = next((fields[key] for key in _SOURCE_KEYS if is_filled(fields.get(key))), None)
    return value


def looks_like_image(cell: object) -> bool:
    """Whether a cell is an image, or is named as the file of one is."""
    return is_embedded(cell) or (
        isinstance(cell, str | os.PathLike) and str(cell).strip().lower().endswith(IMAGE_ENDINGS)
    )


def is_embedded(cell: object) -> bool:
    """Whether a cell is an image itself, and not only its path."""
    if isinstance(cell, Mapping):
        names_image = "bytes" in cell and as_text(cell.get("path")).lower().endswith(IMAGE_ENDINGS)
        return names_image or is_embedded(cell.get("bytes"))
    if isinstance(cell, bytes):
        return cell.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")) or cell[8:12] == b"WEBP"
    return isinstance(cell, Image.Image) or (isinstance(cell, str) and cell.startswith("data:image/"))


def path_of(name: str, folder: str | os.PathLike[str]) -> str:
    """The absolute path of a file, whose name may have been typed with spaces around it, or on Windows."""
    path = ""
    for spelling in (name, name.strip().removeprefix("file://").replace("\\", "/")):
        path = os.path.abspath(os.path.join(folder, os.path.expanduser(spelling)))
        if os.path.isfile(path):
            break
    return path


def _inspect(file: str | io.BytesIO, digest: str, name: str) -> tuple[tuple[int, int], str]:
    """An image's upright size and its file ending. They are remembered, since a prompt is read more than once."""
    known = _inspected.get(digest) or _decode(file, name)
    if len(_inspected) >= _MOST_REMEMBERED:
        _inspected.clear()
    _inspected[digest] = known
    return known


def _decode(file: str | io.BytesIO, name: str) -> tuple[tuple[int, int], str]:
    """What `_inspect` gives. Only decoding an image shows that it is whole."""
    too_large = BadImage(f"{name} has more than {MOST_PIXELS:,} pixels (scale it down)")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MOST_PIXELS:
                raise too_large
            if _has_pages(image):
                raise BadImage(f"{name} has several pages (save each as an image of its own)")
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
            if image.format == "TIFF":  # Loading has turned it.
                width, height = image.size
            return (height, width) if _orientation(image) >= 5 else (width, height), f".{image.format}".lower()
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"{name} is in none of the formats {', '.join(_FORMATS)} (save it as one of them)") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError) as error:
        raise BadImage(f"{name} cannot be read ({error})") from None


def _has_pages(image: Image.Image) -> bool:
    """Whether it is a TIFF file of several pages."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return False
    is_page = [_is_page(frame.getexif()) for frame in ImageSequence.Iterator(image)]
    image.seek(0)
    return sum(is_page) > 1


def _is_page(tags: Image.Exif) -> bool:
    """Whether a frame of a TIFF file is neither a smaller copy of the picture nor its mask."""
    is_copy_or_mask = tags.get(ExifTags.Base.NewSubfileType, 0) & 0b101
    return not is_copy_or_mask and tags.get(ExifTags.Base.SubfileType) != 2


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation of a loaded image. It is 1, which means upright, where that cannot be read."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        return range(1, 9).index(image.getexif().get(ExifTags.Base.Orientation, 1)) + 1
    return 1


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright and in RGB. Pillow's `convert` alone would clip 16 bits to white, and show what transparency hides."""
    image.load()
    if (orientation := _orientation(image)) > 1:  # `exif_transpose` rewrites all tags, and fails on a mistyped one.
        image = image.transpose(Image.Transpose[_TURNS[orientation - 2]])
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Modes of 32 bits do not say what white is.
        whites = [white for white in (1, 255) if ";16" not in image.mode and values.max() <= white]
        image = Image.fromarray(
            (values * np.float32(255 / min(whites, default=65535))).round().clip(0, 255).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # A processor would turn it again.
    return image


def _file_content(image: Image.Image) -> bytes:
    """The file of an image that was only opened, so that it has the same digest as by its path. Otherwise a PNG."""
    file = getattr(image, "fp", None)
    is_untouched = getattr(image, "tile", None) and image.tell() == 0 and image.format in (*_FORMATS, "MPO")
    if is_untouched and file and not file.closed and not _has_pages(image):
        file.seek(0)
        return bytes(file.read())
    if image.width * image.height > MOST_PIXELS:
        raise BadImage(f"the image has more than {MOST_PIXELS:,} pixels (scale it down)")
    content = io.BytesIO()
    try:
        _as_shown(image).save(content, "PNG", compress_level=1)
    except (OSError, ValueError, AttributeError, AssertionError) as error:  # The last two if its file was closed.
        raise BadImage(f"the image cannot be read ({error})") from None
    return content.getvalue()


def _is_base64(text: str) -> bool:
    """Whether a text is a data URL, or base64 alone, as Anthropic, Gemini, Bedrock and Ollama have it."""
    return text.startswith("data:") or _BASE64.fullmatch(text) is not None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==")
    except ValueError as error:
        raise BadImage(f"the image's data URL is not base64 ({error})") from None


def _digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX)
