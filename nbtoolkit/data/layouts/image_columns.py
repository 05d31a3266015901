"""Finding the columns that hold images, from their names and from what their first cells are."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nbtoolkit.common.messages import setting
from nbtoolkit.data.columns import UnclearColumns, find_column, listed, media_type, normalize_name, quoted
from nbtoolkit.data.images import is_embedded, looks_like_image, path_of
from nbtoolkit.data.layouts.fields import LayoutOptions
from nbtoolkit.data.messages import image_sources
from nbtoolkit.data.records import Fields, Reading

# Tables of text have such columns too, so these count only if their cells are images.
_MAY_BE_IMAGES = re.compile(r"(\w+_)?(image|img|photo|pic|picture|screenshot|scan)s?(_?(path|file|file_?name|\d+)s?)?")
_IN_METADATA_FILES = re.compile(r"(\w+_)?file_names?")
_SAYS_WHERE_FROM = re.compile(r".*_(url|path|file|file_?name)s?")


def find_image_columns(
    options: LayoutOptions, columns: list[str], records: Sequence[Fields], reading: Reading
) -> tuple[str, ...]:
    """The columns of images: those that the user has named, or else those that the first `records` show to be."""
    if options.image and records and options.ignore.isdisjoint(("image", "images")):
        named = [_named_column(name, columns) for name in options.image]
        return tuple(column for column in named if normalize_name(column) not in options.ignore)
    if any(media_type(name) == "image" for name in options.ignore):
        return ()
    as_text = options.try_layout(columns)
    answers = as_text.response.columns if as_text and as_text.response else ()
    texts = (*as_text.prompt_columns, *answers) if as_text else ()
    embedded: list[str] = []
    in_files: list[str] = []
    doubtful: list[str] = []
    for column in columns:
        name = normalize_name(column)
        if name in options.ignore or (options.response and column in answers):
            continue
        sources = [source for record in records for source in image_sources(record.get(column))[:1]]
        is_sure = media_type(name) == "image" and bool(sources) and column not in texts
        if _IN_METADATA_FILES.fullmatch(name) and (reading.is_image_folder or not as_text):
            is_sure = any(map(looks_like_image, sources))
        is_likely = not as_text or _MAY_BE_IMAGES.fullmatch(name) or _IN_METADATA_FILES.fullmatch(name)
        # A data URL is text, and a column of text may hold one without being about it.
        if any(is_embedded(source) and (is_likely or not isinstance(source, str)) for source in sources):
            embedded.append(column)
        elif is_sure or any(_is_file(source, reading.folder) for source in sources):
            (in_files if is_sure or is_likely else doubtful).append(column)
    if doubtful and not (embedded or in_files) and doubtful[0] not in texts:
        way_in = setting(f"image={quoted(doubtful[0])}") + " includes them."
        reading.note(f"The column {doubtful[0]!r} names image files, which are not part of the rows; " + way_in)
    if embedded or any(normalize_name(column) in ("image", "images") for column in in_files):
        in_files = [column for column in in_files if not says_where_from(column)]
    return tuple(column for column in columns if column in embedded + in_files)


def columns_for_model(
    trained: Sequence[str], records: Sequence[Mapping[Any, object]], texts: Sequence[str] = ()
) -> list[str]:
    """The columns of images for a model that sees: those `trained` on, or else any but its `texts` that look so."""
    columns = list(dict.fromkeys(str(column) for record in records for column in record))
    if found := [column for name in trained if (column := find_column(name, columns))]:
        return found
    free = [column for column in columns if not find_column(column, texts)]
    named = [column for column in free if media_type(column) == "image" and not says_where_from(column)]
    cells = {column: [source for record in records for source in image_sources(record.get(column))] for column in free}
    return named or [column for column in free if any(map(looks_like_image, cells[column]))]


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
    return looks_like_image(source) and os.path.isfile(path_of(str(source), folder))
