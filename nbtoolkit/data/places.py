"""Where each row stands in the user's file, so that a message can send them there."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nbtoolkit.data.records import IN_MEMORY, counted

Indices = Sequence[int] | np.ndarray

ROWS_NAMED = 3
"""A warning names so many of its rows."""
_NUMBERED = re.compile(r"(.*), (line|row|record) (\d+)", re.DOTALL)


class Place(NamedTuple):
    """The place of one row. A record of several lines is at its first."""

    source: str
    """Such as "tickets.csv"."""
    unit: str = ""
    """What the source is counted in: "line", "row" or "record"."""
    number: int | None = None
    """None if the row is a whole file. For a list or a table in memory, it is the index there."""

    def __str__(self) -> str:
        return self.source if self.number is None else f"{self.source}, {self.short}"

    @property
    def short(self) -> str:
        """The place without its file, such as "line 7"."""
        return self.source if self.number is None else f"{self.unit} {self.number}"

    @property
    def is_in_file(self) -> bool:
        return self.source not in IN_MEMORY


class Places:
    """A `Place` for each row of a Data. `texts` has them as the readers wrote them: "tickets.csv, line 7"."""

    def __init__(self, texts: pa.ChunkedArray) -> None:
        self.texts = texts

    @classmethod
    def of(cls, texts: Sequence[str]) -> Places:
        return cls(pa.chunked_array([texts], pa.large_string()))

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Place:
        return _parsed(self.texts[int(index)].as_py())

    def __iter__(self) -> Iterator[Place]:
        return map(_parsed, self.texts.to_pylist())

    @functools.cached_property
    def sources(self) -> set[str]:
        """The files, or other sources, that the rows come from."""
        return {place.source for place in self}

    def named(self, indices: Indices) -> str:
        """These rows' places, as in "lines 5, 11". If the data has several files, each place has its file's name."""
        places = list(dict.fromkeys(self[index] for index in indices))
        if len(self.sources) > 1:
            return "; ".join(map(str, places))
        if len(places) == 1:
            return places[0].short
        return f"{places[0].unit}s " + ", ".join(str(place.number) for place in places)

    def pointed_to(self, indices: Indices) -> str:
        """These rows by their places if they come from files, and otherwise as in "data[1], data[5]"."""
        if all(self[index].is_in_file for index in indices):
            return self.named(indices)
        return ", ".join(f"data[{index}]" for index in indices)

    def some_rows(self, indices: Indices) -> str:
        """Count rows and point to the first ones, as in "4 rows of 90 (lines 2, 6, 7, …)"."""
        more = ", …" if len(indices) > ROWS_NAMED else ""
        return f"{counted(len(indices), 'row')} of {len(self):,} ({self.pointed_to(indices[:ROWS_NAMED])}{more})"


def _parsed(text: str) -> Place:
    match = _NUMBERED.fullmatch(text)
    return Place(match[1], match[2], int(match[3])) if match else Place(text)
