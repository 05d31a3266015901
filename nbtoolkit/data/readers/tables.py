"""What CSV files and spreadsheets share: finding the header, and naming each row's cells by it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from nbtoolkit.data.columns import normal
from nbtoolkit.data.records import BadRecord, Reading, Record, counted, shortened

ROWS_INSPECTED = 40
_FILE_ENDS = "\x1a\0"  # DOS ends a file with ^Z, and some programs pad it.
_AROUND_A_NAME = ' \t"\xa0\ufeff'

Cells = list[str]
Line = tuple[int, Cells | BadRecord]


def is_blank(cells: Cells | BadRecord) -> bool:
    return not isinstance(cells, BadRecord) and not "".join(cells).strip().strip(_FILE_ENDS)


def find_header(first: Sequence[Line], reading: Reading) -> tuple[tuple[bool, bool, float], int]:
    """How convincing the best header among a table's first rows is, and its line number."""
    rows = [(number, cells) for number, cells in first if not isinstance(cells, BadRecord) and not is_blank(cells)]
    if not rows:
        return (False, False, 0), 0
    width, agreeing = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0]
    regularity = agreeing / sum(not is_blank(cells) for _, cells in first)
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    stands_apart = [below[0] > row[0] + 1 for row, below in itertools.pairwise(rows)] + [False]
    for i, (number, cells) in enumerate(rows):
        # A title such as "Questions, answers" stands apart above the real header.
        if filled[i] > 1 and reading.is_header(cells):
            if stands_apart[i] and filled[i + 1] > 1 and reading.is_header(rows[i + 1][1]):
                continue
            return (True, True, sum(len(row[1]) == len(cells) for row in rows[i:]) / len(rows[i:])), number
    for number, cells in rows if usual == 1 else rows[:1]:
        if reading.is_header(cells):
            return (True, False, regularity), number
    # A title has fewer cells than the rows below it. A header may lack one name, above the index that pandas writes.
    enough = max(usual - 1, min(usual, 2))
    i = next(i for i, count in enumerate(filled) if count >= enough)
    is_title = stands_apart[i] and filled[i] < usual == filled[i + 1] and bool(rows[i][1][0].strip())
    return (False, width > 1, regularity), rows[i + is_title][0]


def table_records(rows: Iterable[Line], header_line: int, where: str, reading: Reading) -> Iterator[Record]:
    """`where` is a place without its number, such as "tickets.csv, line"."""
    header: Cells = []
    names: Cells = []
    above = []
    for number, cells in rows:
        if is_blank(cells):
            continue
        if number < header_line:
            above.append("" if isinstance(cells, BadRecord) else " ".join(cells).strip())
        elif isinstance(cells, BadRecord):
            yield Record(f"{where} {number}", cells)
        elif not header:
            header, names = cells, _names(cells, f"{where} {number}", reading)
            if above:
                passed = f"{counted(len(above), 'line')} above it, starting {shortened(above[0])!r}"
                reading.note(f"The header is at {where} {number}; not read as data: {passed}.")
        elif len(header) > 1 and _repeats(header, cells):
            reading.note(f"The header is repeated among the rows of {where.rpartition(',')[0]}; that is not data.")
        elif "".join(cells[len(names) :]).strip():
            cause = f"there are {len(cells)} cells under a header of {len(names)}"
            advice = "; a cell that contains the separator needs double quotes around it" * where.endswith("line")
            yield Record(f"{where} {number}", BadRecord(cause + advice))
        else:
            padded = cells + [""] * (len(names) - len(cells))
            yield Record(f"{where} {number}", dict(zip(names, padded, strict=False)))


def _repeats(header: Cells, cells: Cells) -> bool:
    """Files that were joined each bring their header, and perhaps a byte-order mark, which spoils its first quote."""
    pairs = zip(header, cells, strict=False)
    return len(cells) == len(header) and all(
        name.strip(_AROUND_A_NAME).casefold() == cell.strip(_AROUND_A_NAME).casefold() for name, cell in pairs
    )


def _names(header: Cells, place: str, reading: Reading) -> Cells:
    cells = [cell.strip(" \t\r\n\xa0\ufeff") for cell in header]
    while cells and not cells[-1]:
        cells.pop()
    names: dict[str, str] = {}
    for position, cell in enumerate(cells, 1):
        name = cell or f"column_{position}"
        if normal(name) in names:
            reading.note(f"Two columns are named {name!r} ({place}); the later one is read as '{name}_{position}'.")
            name = f"{name}_{position}"
        names[normal(name)] = name
    return list(names.values())
