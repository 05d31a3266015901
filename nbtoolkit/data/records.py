"""Records, which are what a reader makes of a source, and the helpers for their cells.

A record is one line of JSON Lines, one row of a table or one item of a list. It has not been interpreted yet:
`layouts/` turns it into the rows that are trained on. The last helpers here word counts and excerpts for messages.
"""

from __future__ import annotations

import datetime
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nbtoolkit.common.errors import ToolkitError

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
IN_MEMORY = {
    "the list": "a Python list",
    "the dictionary": "a Python dictionary",
    "the DataFrame": "a DataFrame",
    "the Dataset": "a Dataset",
    "the table": "an Arrow table",
}
"""The names of the sources that are not files, and how each is introduced to someone who has not just passed it."""
# The types of pandas.NA and pandas.NaT, by name, so that pandas need not be imported.
_MISSING_IN_PANDAS = ("NAType", "NaTType")

CellValue = Any
"""A value of the user's data: free-form JSON, or what a table has in its place, such as a NumPy array or a date."""
Fields = Mapping[str, CellValue]
"""A record, or an object inside one."""


class BadRecord(ToolkitError):
    """One record cannot be used. The message is the cause alone, as a clause; `load_data` adds the place."""


class Record(NamedTuple):
    """One value of a source, with its place there."""

    place: str
    """Such as "tickets.csv, line 7"."""
    value: CellValue
    """A `BadRecord` if it could not be read. That is not raised here, so that reading can go on after it."""


@dataclass
class Reading:
    """The options and the state that the readers of one source share."""

    is_header: Callable[[Iterable[str]], bool]
    """Tells whether these column names say what to train on."""
    encoding: str | None = None
    """The encoding of text files, or None to have it guessed."""
    has_filled_in_nulls: bool = False
    """Whether the source is an Arrow table, which gives each object the keys of all the others, as None."""
    keeps_empty_rows: bool = False
    """Whether a row of empty cells, and a record without the others' prompt, are rows."""
    folder: str = ""
    """Where the relative paths of images start: beside the file that is being read."""
    is_image_folder: bool = False
    has_images: bool = False
    """Whether any row so far has had an image."""
    notes: list[str] = field(default_factory=list)
    """Warnings on each guess that was made, and on anything that was passed over."""

    def note(self, sentence: str) -> None:
        """Add a warning, unless it is there already."""
        if sentence not in self.notes:
            self.notes.append(sentence)


class PathToAnswer(str):
    """The path of a file whose answers must line up with its rows, so that it is read with `keeps_empty_rows`."""


class TypedNumber(float):
    """A number from JSON that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


# Cells


def as_text(value: object) -> str:
    """The text of a cell. A missing value is empty, and a list or an object is written as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, TypedNumber):
        return value.spelling
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or type(value).__name__ in _MISSING_IN_PANDAS:
        return ""
    if isinstance(value, bool | Mapping | list | tuple):
        return to_json(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord("a cell holds binary data, not text") from None
    return as_text(value.tolist()) if hasattr(value, "tolist") else str(value)


def is_filled(value: object) -> bool:
    """Whether a cell holds anything: it is not missing, blank or an empty list."""
    if isinstance(value, str | bytes):
        return bool(value.strip())
    is_numpy_scalar = getattr(value, "ndim", None) == 0
    if isinstance(value, Sized) and not is_numpy_scalar:
        return len(value) > 0
    return bool(as_text(value))


def without_nulls(value: CellValue) -> CellValue:
    """A copy in plain lists and dicts, without the keys whose value is None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value]
    return value


def check_nesting(value: object) -> None:
    """Refuse a structure that is too deep, that contains itself, or in which a reader has left a `BadRecord`."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, so that a container which occurs many times on one level is opened once.
        containers = {id(item): item for item in level if isinstance(item, (dict, list, tuple, BadRecord))}
        if not containers:
            return
        level = []
        for container in containers.values():
            if isinstance(container, BadRecord):
                raise container
            level += container.values() if isinstance(container, dict) else container
    raise BadRecord(TOO_DEEP)


def _serializable(value: object) -> object:
    """What to write for a value that the json module does not know."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else as_text(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=_serializable).encode
"""Write any cell as JSON, with its non-ASCII characters as they are."""
sorted_json = json.JSONEncoder(ensure_ascii=False, default=_serializable, sort_keys=True).encode
"""Like `to_json`, with sorted keys, for comparing objects."""


# Words for messages


def shortened(text: str, *, width: int = 60) -> str:
    """The text, cut to `width` characters with an ellipsis if it is longer."""
    return text if len(text) <= width else f"{text[: width - 1]}…"


def rows_of(count: int, source: str) -> str:
    """Count the rows of a source, as in "40 rows of tickets.csv" or "40 rows from a Python list"."""
    return counted(count, "row") + (f" from {IN_MEMORY[source]}" if source in IN_MEMORY else f" of {source}")


def counted(count: int, noun: str) -> str:
    """A number with its noun, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
