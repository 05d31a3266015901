"""Finding the columns that hold images, from their names and from what their first cells are."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.data.columns import UnclearColumns, find_column, listed, media_type, normalize_name, quoted
from nbtoolkit.data.images import is_embedded, looks_like_image, path_of
from nbtoolkit.data.layouts.fields import LayoutOptions
from nbtoolkit.data.messages import image_sources
from nbtoolkit.data.prompt_template import PromptTemplate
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
    prompts = as_text.prompt_columns if as_text else ()
    embedded: list[str] = []
    in_files: list[str] = []
    doubtful: list[str] = []
    for column in columns:
        name = normalize_name(column)
        if name in options.ignore or (options.response and column in answers):
            continue
        sources = [source for record in records for source in image_sources(record.get(column))[:1]]
        is_sure = media_type(name) == "image" and bool(sources) and column not in (*prompts, *answers)
        if _IN_METADATA_FILES.fullmatch(name) and (reading.is_image_folder or not as_text):
            is_sure = any(map(looks_like_image, sources))
        fills_prompt = column in prompts and 2 * sum(map(looks_like_image, sources)) > len(sources)
        is_named_so = _MAY_BE_IMAGES.fullmatch(name) or _IN_METADATA_FILES.fullmatch(name)
        is_likely = not as_text or is_named_so or (fills_prompt and not options.prompt)
        # A data URL is text, and a column of text may hold one without being about it.
        if any(is_embedded(source) and (is_likely or not isinstance(source, str)) for source in sources):
            embedded.append(column)
        elif is_sure or (is_likely and _has_file(sources, reading.folder)):
            in_files.append(column)
        elif fills_prompt:
            _note_left_out(column, reading)
        elif column not in (*prompts, *answers) and _has_file(sources, reading.folder):
            doubtful.append(column)
    if doubtful and not (embedded or in_files):
        _note_left_out(doubtful[0], reading)
    if embedded or any(normalize_name(column) in ("image", "images") for column in in_files):
        in_files = [column for column in in_files if not says_where_from(column)]
    return tuple(column for column in columns if column in embedded + in_files)


def columns_for_model(
    template: PromptTemplate | None, records: Sequence[Fields], columns: Sequence[str] = ()
) -> tuple[str, ...]:
    """The columns of images for a trained model: those of training in their order, or else any that hold images.

    `columns` are needed only where the `records` do not show them all.
    """
    shown = list(dict.fromkeys(column for record in records for column in record))
    trained = {name: find_column(name, columns or shown) for name in (template.images if template else ())}
    if template and any(trained.values()):
        missing = [name for name, column in trained.items() if not column]
        if missing and not template.images_vary:
            raise ToolkitError(
                f"The prompt has {listed(columns or shown)}, but the model was trained on images from "
                f"{listed(template.images)}. Add {listed(missing)}, which may be empty."
            )
        return tuple(filter(None, trained.values()))

    def is_image(source: object, column: str) -> bool:
        """Unless training had columns of images, a string counts only under a name such as "photo", and no URL does."""
        is_likely = trained or not isinstance(source, str)
        is_local = is_named_for_images(column) and "://" not in str(source)
        return looks_like_image(source) and bool(is_likely or is_local)

    texts = (*template.columns, *template.context) if template else ()
    free = [column for column in shown if not find_column(column, (*texts, "messages"))]
    named = [column for column in free if media_type(column) == "image" and not says_where_from(column)]
    if named and (trained or not template):
        return tuple(named)
    cells = ((source, column) for column in free for record in records for source in image_sources(record.get(column)))
    return tuple(dict.fromkeys(column for source, column in cells if is_image(source, column)))


def is_named_for_images(column: str) -> bool:
    return bool(_MAY_BE_IMAGES.fullmatch(normalize_name(column))) or media_type(column) == "image"


def says_where_from(column: str) -> bool:
    """Whether a column, such as "image_url", may only say where the image in another column came from."""
    return _SAYS_WHERE_FROM.fullmatch(normalize_name(column)) is not None


def _named_column(name: str, columns: list[str]) -> str:
    if column := find_column(name, columns):
        return column
    problem = f"there is no column {name!r} for " + setting("image=")
    raise UnclearColumns(problem + f". The columns are {listed(columns)}.", columns)


def _note_left_out(column: str, reading: Reading) -> None:
    way_in = setting(f"image={quoted(column)}") + " includes them."
    reading.note(f"The column {column!r} names image files, whose pictures are not part of the rows; " + way_in)


def _has_file(sources: Sequence[object], folder: str) -> bool:
    """Whether one of these cells is the path of an image that exists."""
    return any(looks_like_image(source) and os.path.isfile(path_of(str(source), folder)) for source in sources)
