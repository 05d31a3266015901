"""Finding the columns that hold images, from their names and from what their first cells are."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nbtoolkit.common.messages import setting
from nbtoolkit.data.columns import UnclearColumns, find_column, listed, media_type, normalize_name
from nbtoolkit.data.images import IMAGE_ENDINGS, is_embedded, path_of
from nbtoolkit.data.layouts.fields import LayoutOptions
from nbtoolkit.data.messages import image_sources
from nbtoolkit.data.records import Fields

# Tables of text have such columns too, so these count only if their cells are images.
_MAY_BE_IMAGES = re.compile(r"(\w+_)?(image|img|photo|pic|picture|screenshot|scan)s?(_?(path|file|file_?name|\d+)s?)?")
_SAYS_WHERE_FROM = re.compile(r".*_(url|path|file|file_?name)s?")


def find_image_columns(
    options: LayoutOptions, columns: list[str], records: Sequence[Fields], folder: str
) -> tuple[str, ...]:
    """The columns of images: those that the user has named, or else those that the first `records` show to be."""
    if options.image:
        return tuple(_named_column(name, columns) for name in options.image) if records else ()
    if any(media_type(name) == "image" for name in options.ignore):
        return ()
    as_text = options.try_layout(columns)
    answers = as_text.response.columns if as_text and as_text.response else ()
    texts = (*as_text.prompt_columns, *answers) if as_text else ()
    embedded, in_files = [], []
    for column in columns:
        name = normalize_name(column)
        if name in options.ignore or (options.response and column in answers):
            continue
        sources = [source for record in records for source in image_sources(record.get(column))[:1]]
        is_sure = media_type(name) == "image" and bool(sources) and column not in texts
        is_likely = not as_text or _MAY_BE_IMAGES.fullmatch(name)
        if any(map(is_embedded, sources)):
            embedded.append(column)
        elif is_sure or (is_likely and any(_is_file(source, folder) for source in sources)):
            in_files.append(column)
    if embedded or any(normalize_name(column) in ("image", "images") for column in in_files):
        in_files = [column for column in in_files if not says_where_from(column)]
    return tuple(column for column in columns if column in embedded + in_files)


def says_where_from(column: str) -> bool:
    """Whether a column, such as "image_url", may only say where the image in another column came from."""
    return _SAYS_WHERE_FROM.fullmatch(normalize_name(column)) is not None


def _named_column(name: str, columns: list[str]) -> str:
    if column := find_column(name, columns):
        return column
    problem = f"there is no column {name!r} for " + setting("image=")
    raise UnclearColumns(problem + f". The columns are {listed(columns)}.", columns)


def _is_file(source: object, folder: str) -> bool:
    """Whether a cell is the path of an image that exists."""
    has_ending = isinstance(source, str | Path) and str(source).strip().lower().endswith(IMAGE_ENDINGS)
    return has_ending and os.path.isfile(path_of(str(source), folder))
