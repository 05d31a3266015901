"""Showing a row's images: as thumbnails in HTML, as a word in plain text, and as data URLs."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Iterable

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data.images import IMAGE_MARK, WRITTEN_MARK, ImageFile
from nbtoolkit.data.messages import ChatMessage
from nbtoolkit.data.records import shortened

_THUMBNAIL_SIDE = 160


def in_words(message: ChatMessage) -> str:
    """A message's content, with a word where each of its images stands."""
    return message["content"].replace(IMAGE_MARK, WRITTEN_MARK) if message.get("images") else message["content"]


def data_url(image: ImageFile, longest: int, *, is_lossless: bool = False) -> str:
    """The picture as a model sees it, scaled down to `longest` pixels a side. The file's metadata is left out."""
    picture = image.open(draft=longest)
    picture.thumbnail((longest, longest))
    kind = "png" if is_lossless else "jpeg"
    content = io.BytesIO()
    picture.save(content, kind, quality=85, icc_profile=None, comment=b"")
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def thumbnails(images: Iterable[ImageFile], *, names_only: bool = False) -> markup.Html:
    """Small pictures side by side, each above its file's name. The HTML needs no file, and names no folder."""
    figures = []
    for image in images:
        name = "" if image.is_temporary else shortened(os.path.basename(image.path), width=24)
        try:
            source = "" if names_only else data_url(image, _THUMBNAIL_SIDE)
        except (ToolkitError, OSError):
            source = ""
            name = f"{name or 'The image'} is gone or has changed"
        picture = f'<img src="{source}" alt="Thumbnail" style="display:block;margin:0;border:{markup.RULE}">'
        figures.append(markup.tag("div", markup.Html(picture if source else ""), markup.muted(name)))
    return markup.tag("div", *figures, style="display:flex;flex-wrap:wrap;gap:6px") if figures else markup.Html("")
