"""Writing rows of results, as CSV for a spreadsheet or as JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nbtoolkit.common.errors import ToolkitError, switch
from nbtoolkit.common.files import PathLike, staged_output, user_path
from nbtoolkit.data.records import as_text

# What a spreadsheet takes for the start of a formula, in ordinary and in full-width characters.
_FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def write_rows(path: PathLike, columns: Mapping[str, Sequence[object]], *, overwrite: bool) -> Path:
    """Write `columns` as a table. Without `overwrite`, only an earlier table that nobody has changed is replaced."""
    target = checked_target(path)
    with staged_output(target, overwrite=switch("overwrite", overwrite)) as scratch, scratch.open("wb") as file:
        file.writelines(table_lines(target, columns))
    return target


def table_lines(target: Path, columns: Mapping[str, Sequence[object]], *, with_header: bool = True) -> Iterator[bytes]:
    """The lines of a table in the format that the name of `target` asks for."""
    names = list(columns)
    rows = zip(*columns.values(), strict=True)
    if target.suffix.lower() != ".csv":
        lines = (json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
    else:
        # Excel takes a file for UTF-8 only if it begins with the byte order mark.
        header = ["\ufeff" + _csv_line(names)] if with_header else []
        lines = (line for part in (header, map(_csv_line, rows)) for line in part)
    return (line.encode(errors="replace") for line in lines)


def _csv_line(values: Sequence[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_csv_cell, values))
    return line.getvalue()


def checked_target(path: PathLike) -> Path:
    """The path of a file of rows. Raises unless its name says which of the two formats to write."""
    target = user_path(path, "a .csv or .jsonl file")
    if target.suffix.lower() not in (".csv", ".jsonl") or os.path.isdir(target):
        raise ToolkitError(
            f"Rows are saved as CSV or JSON Lines, so give a file that ends in .csv or .jsonl, not {target}."
        )
    return target


def _csv_cell(value: object) -> str:
    """A value's text, behind an apostrophe if a spreadsheet would otherwise run it as a formula."""
    text = as_text(value)
    looks_like_formula = _FORMULA_START.match(text) and not _NEGATIVE_NUMBER.fullmatch(text)
    return f"'{text}" if looks_like_formula else text
