"""CSV and its relatives, with any common separator. Every cell stays the text that was typed."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbtoolkit.data.readers.decoding import lines, open_text
from nbtoolkit.data.readers.tables import ROWS_INSPECTED, Line, find_header, is_blank, table_records
from nbtoolkit.data.records import MAX_RECORD_CHARACTERS, TOO_LARGE, BadRecord, Reading, Record

_SEPARATORS = ",;\t|"
_LINES_INSPECTED = 2000
_FENCE = re.compile(r"```\w*\s*")


def read_delimited(path: Path, reading: Reading) -> Iterator[Record]:
    with open_text(path, reading) as file:
        remaining = lines(file)
        head = list(itertools.islice(remaining, _LINES_INSPECTED))
        if head and head[0]:
            head[0] = head[0].lstrip("\ufeff")  # A program that overlooked the first byte-order mark adds a second.
        separators = "\t,;|" if ".tsv" in path.name.lower() else _SEPARATORS
        if head and _FENCE.fullmatch(head[0] or ""):  # Copied from a chat, code fence and all.
            *head, last = ["\n", *head[1:], *remaining]
            head += [] if _FENCE.fullmatch(last or "") else [last]
        if head and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t ]*\s*', head[0] or "", re.IGNORECASE)):
            separators, head[0] = declared[1].replace('"', ","), "\n"
        samples = {separator: _first_rows(head, separator) for separator in separators}
        headers = {separator: find_header(rows, reading) for separator, rows in samples.items()}
        separator = max(headers, key=lambda candidate: headers[candidate][0])
        header_line = headers[separator][1]
        table = [cells for number, cells in samples[separator] if number >= header_line and isinstance(cells, list)]
        # A space after the separator is part of it if the header and most rows have one.
        spaced = [cells[1].startswith(" ") for cells in table if len(cells) > 1]
        is_spaced = spaced[:1] == [True] and sum(spaced) > len(spaced) / 2
        width = len(table[0]) if table else 0
        rows = _rows(itertools.chain(head, remaining), separator, width, is_spaced=is_spaced)
        yield from table_records(rows, header_line, f"{path}, line", reading)


def has_header(line: str, reading: Reading) -> bool:
    """Whether a line names two or more columns to train on."""
    rows = (cells for separator in _SEPARATORS for _, cells in _first_rows([line], separator))
    return any(isinstance(cells, list) and len(cells) > 1 and reading.is_header(cells) for cells in rows)


def _first_rows(head: Iterable[str | None], separator: str) -> list[Line]:
    return list(itertools.islice((row for row in _rows(head, separator, 0) if not is_blank(row[1])), ROWS_INSPECTED))


@contextlib.contextmanager
def _large_cells() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)  # The limit belongs to the whole process.
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _rows(source: Iterable[str | None], separator: str, width: int, *, is_spaced: bool = False) -> Iterator[Line]:
    """Each row with its first line's number. A broken row costs one line: those that it swallowed are read again."""
    numbered = enumerate(source, 1)
    again: deque[tuple[int, str | None]] = deque()
    used: list[tuple[int, str | None]] = []

    def feed() -> Iterator[str]:
        while item := (again.popleft() if again else next(numbered, None)):
            used.append(item)
            if item[1] is None:
                raise csv.Error("field limit")
            yield item[1]

    while True:
        batch: list[Line] = []
        with _large_cells():
            try:
                for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=is_spaced):
                    batch.append((used[0][0], cells))
                    used.clear()
                    if len(batch) == ROWS_INSPECTED:
                        break
            except csv.Error as error:
                batch.append((used[0][0], _as_typed(used[0][1], separator, width, error)))
                again.extendleft(reversed(used[1:]))
                used.clear()
        if not batch:
            return
        yield from batch


def _as_typed(line: str | None, separator: str, width: int, error: csv.Error) -> list[str] | BadRecord:
    """A line whose quotes are part of its text, as in ``"Hello" in French,Bonjour``."""
    if line is None or "field l" in str(error):
        return BadRecord(f"{TOO_LARGE}, or a double quote is never closed")
    cells = line.rstrip("\r\n").split(separator)
    if len(cells) == width and all(cell.count('"') % 2 == 0 for cell in cells):
        return [match[1].replace('""', '"') if (match := re.fullmatch(r'"((?:[^"]|"")*)" *', c)) else c for c in cells]
    return BadRecord('a double quote is not closed where its cell ends; a quote inside a quoted cell is written ""')
